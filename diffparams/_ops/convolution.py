"""Convolutions whose higher derivatives launch a fixed number of kernels on an accelerator.

torch's double backward loops over the groups, and `vmap` makes a group of each task. On a CPU that
loop is as fast as anything here, so it stays.

`sum(y * conv(x, w))` is linear in each of `y`, `x` and `w`. Its partial by `y` is the convolution,
and the other two are the backward pass. A derivative of any partial is again such partials, with
one of the three replaced by a cotangent or a tangent.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffparams._ops import batching, derivatives
from diffparams._ops.autocast import lowered
from diffparams._ops.batching import Axes, VmapInfo
from diffparams._ops.derivatives import Grads
from diffparams._ops.mode import Rewrites, rewrites
from diffparams._ops.op_recorder import OpRecorder
from diffparams._ops.uses.use import Convolution, convolution_arguments, convolution_parameters
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import engine, functorch, kernels, mode_stack
from diffparams._torch.engine import FunctionContext
from diffparams._utils.numerics import added

_DEVICES_LEFT_TO_TORCH: tuple[str, ...] = ("cpu",)
_LEAST_GROUPS = 32
"""With fewer groups in a layer, torch's loop takes less time than the Python of a Function."""

_RANKS: dict[TorchFunction, int] = {
    F.conv1d: 1,
    F.conv2d: 2,
    F.conv3d: 3,
    F.conv_transpose1d: 1,
    F.conv_transpose2d: 2,
    F.conv_transpose3d: 3,
}
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


@dataclasses.dataclass(frozen=True)
class _Partials:
    """Computes some partials of `sum(y * conv(x, w))`. The one by `y` can do without `y`."""

    geometry: Convolution
    by_y: bool = False
    by_x: bool = False
    by_w: bool = False

    @property
    def chosen(self) -> tuple[bool, bool, bool]:
        return self.by_y, self.by_x, self.by_w

    def __call__(self, *y_x_w: Any) -> Sequence[Any]:
        is_followed = torch.is_grad_enabled() or functorch.transforms_active()
        if not is_followed or derivatives.functions_fail():
            return self.compute(*y_x_w)
        return _PartialsFunction.apply(self, *y_x_w)

    def compute(self, y: Tensor | None, x: Tensor, w: Tensor) -> Grads:
        """Run the kernels."""
        output = None
        x_grad = None
        w_grad = None
        with engine.without_autocast():
            if self.by_y:
                output = torch.convolution(x, w, None, *self.geometry)
            if self.by_x or self.by_w:
                assert y is not None
                x_grad, w_grad = kernels.convolution_backward(
                    y, x, w, self.geometry, by_input=self.by_x, by_weight=self.by_w
                )
        return [output, x_grad, w_grad]


def _change_of_partials(
    geometry: Convolution,
    y_x_w: Sequence[Tensor | None],
    changes: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> Grads:
    """Return how the `wanted` partials move with `changes` of `y`, `x` and `w`."""
    totals: Grads = [None, None, None]
    for index, change in enumerate(changes):
        # The partial by a tensor does not depend on that tensor.
        chosen = list(wanted)
        chosen[index] = False
        if change is not None and any(chosen):
            arguments = list(y_x_w)
            arguments[index] = change
            terms = _Partials(geometry, *chosen)(*arguments)
            totals = list(map(added, totals, terms))
    return totals


class _PartialsFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        partials: _Partials, y: Tensor | None, x: Tensor, w: Tensor
    ) -> tuple[Tensor | None, ...]:
        # Autograd forbids writes to a Function's result that is a view, as some kernels' are.
        return tuple(derivatives.detached(partials.compute(y, x, w)))

    @staticmethod
    def setup_context(
        ctx: FunctionContext, inputs: tuple[object, ...], output: tuple[Tensor | None, ...]
    ) -> None:
        ctx.partials, *y_x_w = inputs
        ctx.save_for_backward(*y_x_w)
        ctx.save_for_forward(*y_x_w)
        ctx.set_materialize_grads(False)
        ctx.shapes = [None if result is None else result.shape for result in output]

    @staticmethod
    def backward(ctx: FunctionContext, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        y_x_w = ctx.saved_tensors
        wanted = derivatives.wanted(ctx, y_x_w)
        return None, *_change_of_partials(ctx.partials.geometry, y_x_w, cotangents, wanted)

    @staticmethod
    def jvp(ctx: FunctionContext, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        y, x, w = ctx.saved_tensors
        partials = ctx.partials
        changes = _change_of_partials(partials.geometry, (y, x, w), tangents, partials.chosen)
        for index, shape in enumerate(ctx.shapes):
            if changes[index] is None and shape is not None:
                changes[index] = w.new_zeros(shape)
        return tuple(changes)

    @staticmethod
    def vmap(
        info: VmapInfo, axes: Axes, partials: _Partials, y: Tensor | None, x: Tensor, w: Tensor
    ) -> tuple[tuple[Tensor | None, ...], Axes]:
        _, y_axis, x_axis, w_axis = axes
        size = info.batch_size
        if y is not None:
            y = batching.batch_first(y, y_axis, size)
        x = batching.batch_first(x, x_axis, size)

        results: Grads = [None, None, None]
        if w_axis is None and (partials.by_y or partials.by_x):
            # Tasks that share the weight are one longer batch, except for the weight's gradient.
            shared = dataclasses.replace(partials, by_w=False)
            results = _with_tasks_joined(shared, y, x, w, axis=0)
            partials = _Partials(partials.geometry, by_w=partials.by_w)
            data_axis = 0
        else:
            data_axis = 1
        if any(partials.chosen):
            geometry = partials.geometry._replace(groups=partials.geometry.groups * size)
            grouped = dataclasses.replace(partials, geometry=geometry)
            weights = batching.batch_first(w, w_axis, size).flatten(0, 1)
            results = list(map(added, results, _with_tasks_joined(grouped, y, x, weights, axis=1)))
        return tuple(results), (data_axis, data_axis, 0)


def _with_tasks_joined(
    partials: _Partials, y: Tensor | None, x: Tensor, w: Tensor, *, axis: int
) -> Grads:
    """Return the partials, with the task axis 0 of `y` and `x` joined to their `axis` meanwhile.

    The results have the task axis at `axis`, but the one by `w` has it at 0.
    """
    task_count = len(x)
    x = x.movedim(0, axis).flatten(axis, axis + 1)
    if y is not None:
        y = y.movedim(0, axis).flatten(axis, axis + 1)
    return [
        None if result is None else result.unflatten(task_axis, (task_count, -1))
        for result, task_axis in zip(partials(y, x, w), (axis, axis, 0), strict=True)
    ]


@derivatives.one_op
def _convolve(x: Tensor, w: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]) -> Tensor:
    output, _, _ = _Partials(Convolution(*geometry), by_y=True)(None, x, w)
    if bias is None:
        return output
    return output + bias.view(-1, *[1] * (w.ndim - 2))


class _ConvolutionCall(NamedTuple):
    """The arguments of `torch.convolution`, but that `input` may lack its batch axis."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Convolution


def _parse(func: TorchFunction, args: Arguments, kwargs: Keywords) -> _ConvolutionCall | None:
    """Return a convolution's arguments. None leaves another op, or an odd call, to torch."""
    if func is torch.convolution and len(args) == 3 + len(Convolution._fields):
        input, weight, bias, *options = args
        if not _are_usual(input, weight, bias):
            return None
        return _ConvolutionCall(
            input=input, weight=weight, bias=bias, geometry=Convolution(*options)
        )
    if func not in _RANKS:
        return None

    transposed = func in _TRANSPOSED
    arguments = convolution_arguments(args, kwargs, transposed=transposed)
    known_names = convolution_parameters(transposed=transposed)
    if len(arguments) != len(args) + len(kwargs) or arguments.keys() - known_names:
        return None
    input, weight, bias = map(arguments.get, ("input", "weight", "bias"))
    if input is None or weight is None or not _are_usual(input, weight, bias):
        return None
    rank = _RANKS[func]
    geometry = Convolution.from_arguments(arguments, rank, transposed=transposed)
    lengths = {len(geometry.stride), len(geometry.dilation), len(geometry.padding)}
    if weight.ndim != rank + 2 or lengths != {rank}:
        return None
    call = _ConvolutionCall(input=input, weight=weight, bias=bias, geometry=geometry)
    if isinstance(geometry.padding[0], str):
        return _with_numeric_padding(call, geometry.padding[0])
    return call


def _with_numeric_padding(call: _ConvolutionCall, padding: str) -> _ConvolutionCall | None:
    geometry = call.geometry
    if geometry.transposed:
        return None
    if padding == "valid":
        return call._replace(geometry=geometry._replace(padding=(0,) * len(geometry.stride)))
    if padding != "same" or set(geometry.stride) != {1}:
        return None

    pairs = zip(call.weight.shape[2:], geometry.dilation, strict=True)
    totals = [(size - 1) * dilation for size, dilation in pairs]
    input = call.input
    if any(total % 2 for total in totals):
        input = F.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
    halves = tuple(total // 2 for total in totals)
    return call._replace(input=input, geometry=geometry._replace(padding=halves))


def _are_usual(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = [tensor for tensor in (input, weight, bias) if tensor is not None]
    for tensor in tensors:
        if not (isinstance(tensor, Tensor) and derivatives.is_dense(tensor) and tensor.numel()):
            return False
    return (
        len({tensor.dtype for tensor in tensors}) == 1
        and weight.is_floating_point()
        and input.ndim in (weight.ndim - 1, weight.ndim)
    )


def _has_valid_bias(call: _ConvolutionCall) -> bool:
    if call.bias is None:
        return True
    if call.geometry.transposed:
        return call.bias.shape == (call.weight.shape[1] * call.geometry.groups,)
    return call.bias.shape == (len(call.weight),)


class _ReplaceConvolutions(TorchFunctionMode):
    """Replaces convolutions, from beneath the modes that follow the uses of a weight."""

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        call = _parse(func, args, kwargs)
        if call is None or not _has_valid_bias(call):
            return func(*args, **kwargs)
        # An `OpRecorder` accepts only plain tuples.
        geometry = tuple(call.geometry)
        if call.input.ndim < call.weight.ndim:
            return _convolve(call.input[None], call.weight, call.bias, geometry)[0]
        return _convolve(call.input, call.weight, call.bias, geometry)


def _is_worth_replacing(mode: Rewrites, arguments: Keywords) -> bool:
    """Return whether torch's double backward would run, and loop over tasks or many groups."""
    weight = arguments.get("weight")
    groups = arguments.get("groups", 1)
    if not (isinstance(weight, Tensor) and weight.numel() and isinstance(groups, int)):
        return False
    if weight.device.type in _DEVICES_LEFT_TO_TORCH:
        return False
    if mode.passes + functorch.transforms().grad < 2:
        return False
    # Tasks that share their weights are one batch, and no groups.
    has_weight_per_task = functorch.unwrapped(weight).numel() > weight.numel()
    return has_weight_per_task or groups >= _LEAST_GROUPS


def _register(op: TorchFunction) -> None:
    @rewrites(op)
    def rule(mode: Rewrites, *args: Any, **kwargs: Any) -> Tensor:
        arguments = convolution_arguments(args, kwargs, transposed=op in _TRANSPOSED)
        replaces = _is_worth_replacing(mode, arguments)
        if engine.any_autocast() and (replaces or mode.batched):
            args = tuple(map(lowered, args))
            kwargs = {name: lowered(value) for name, value in kwargs.items()}
        if not replaces:
            return op(*args, **kwargs)
        with mode_stack.beneath(_ReplaceConvolutions(), OpRecorder):
            return op(*args, **kwargs)


for _op in _RANKS:
    _register(_op)
