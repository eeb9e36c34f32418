"""Convolutions whose higher derivatives take a fixed number of kernels.

torch's own double backward loops over the groups, and `vmap` makes a group of each task.

`sum(y * conv(x, w))` is linear in each of `y`, `x` and `w`. Its partial by `y` is the convolution,
and the other two are the backward pass. A derivative of any partial is again such partials, with
one of the three replaced by a cotangent or a tangent.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffparams._ops import batching, derivatives
from diffparams._ops.autocast import lowered
from diffparams._ops.mode import Rewrites, rewrites
from diffparams._ops.tape import Tape
from diffparams._torch import engine, functorch, kernels, mode_stack
from diffparams._utils.numerics import added

_LEAST_GROUPS = 32
"""Of a layer's own. With fewer, torch's loop takes less time than the Python of a Function."""
_RANKS = {
    getattr(F, f"conv{kind}{rank}d"): (rank, bool(kind))
    for kind in ("", "_transpose")
    for rank in (1, 2, 3)
}


@dataclasses.dataclass(frozen=True)
class _Partials:
    """The `chosen` partials by `(y, x, w)`. Only the convolution itself can do without `y`."""

    options: tuple[Any, ...]
    """Those of `torch.convolution`, which end with the number of groups."""
    chosen: tuple[bool, ...]

    def __call__(self, *tensors: Any) -> Sequence[Any]:
        idle = not (torch.is_grad_enabled() or functorch.transforms_active())
        if idle or derivatives.functions_fail():
            return self.compute(*tensors)
        return _Differentiable.apply(self, *tensors)

    def compute(self, y: Any, x: Tensor, w: Tensor) -> tuple[Any, ...]:
        with engine.without_autocast():
            by_y = torch.convolution(x, w, None, *self.options) if self.chosen[0] else None
            if not any(self.chosen[1:]):
                return by_y, None, None
            return by_y, *kernels.convolution_backward(y, x, w, self.options, *self.chosen[1:])

    def derivative(self, tensors: Any, changes: Any, wanted: Sequence[bool]) -> list[Any]:
        """How the `wanted` partials move with `changes` of the three."""
        totals: list[Any] = [None] * 3
        for index, change in enumerate(changes):
            chosen = tuple(own and other != index for other, own in enumerate(wanted))
            if change is not None and any(chosen):
                found = _Partials(self.options, chosen)(
                    *tensors[:index], change, *tensors[index + 1 :]
                )
                totals = list(map(added, totals, found))
        return totals


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(partials: _Partials, y: Any, x: Tensor, w: Tensor) -> tuple[Any, ...]:
        # Autograd forbids writes to a Function's result that is a view, as some kernels' are.
        return tuple(t if t is None else t.detach() for t in partials.compute(y, x, w))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.partials, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.shapes = [None if t is None else t.shape for t in output]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        return None, *ctx.partials.derivative(tensors, cotangents, derivatives.wanted(ctx, tensors))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        found = ctx.partials.derivative(tensors, tangents, ctx.partials.chosen)
        return tuple(
            tensors[2].new_zeros(shape) if own is None and shape is not None else own
            for own, shape in zip(found, ctx.shapes, strict=True)
        )

    @staticmethod
    def vmap(info: Any, axes: Any, partials: _Partials, *tensors: Any) -> tuple[Any, Any]:
        size, chosen = info.batch_size, partials.chosen
        pairs = zip(tensors, axes[1:], strict=True)
        y, x, w = (None if pair[0] is None else batching.batch_first(*pair, size) for pair in pairs)
        found: list[Any] = [None] * 3
        places: list[Any] = [None] * 3

        def run(options: Any, chosen: Any, axis: int, w: Tensor) -> None:
            """Join the mapped axis of `y` and `x` to their `axis`."""
            joined = [
                t if t is None else t.movedim(0, axis).flatten(axis, axis + 1) for t in (y, x)
            ]
            for index, own in enumerate(_Partials(options, chosen)(*joined, w)):
                if own is not None:
                    places[index] = axis if index < 2 else 0
                    found[index] = own.unflatten(places[index], (size, -1))

        if axes[3] is None and any(chosen[:2]):
            run(partials.options, (*chosen[:2], False), 0, tensors[2])
            chosen = False, False, chosen[2]
        if any(chosen):
            run((*partials.options[:-1], partials.options[-1] * size), chosen, 1, w.flatten(0, 1))
        return tuple(found), tuple(places)


@derivatives.one_op
def _convolve(x: Tensor, w: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor:
    out = _Partials(options, (True, False, False))(None, x, w)[0]
    return out if bias is None else out + bias.view(-1, *[1] * (w.ndim - 2))


_NAMES = (
    ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"),
)


def named(transposed: bool, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of one of `F`'s convolutions."""
    return dict(zip(_NAMES[transposed], args, strict=False), **kwargs)


def sizes(given: dict[str, Any], rank: int) -> list[tuple[Any, ...]]:
    """The stride, padding, dilation and output padding, each with an entry for every axis."""
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    values = (given.get(name, default) for name, default in defaults.items())
    found = (tuple(v) if isinstance(v, (tuple, list)) else (v,) for v in values)
    return [own * rank if len(own) == 1 else own for own in found]


def _standard(function: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    """A call's input, weight, bias and options, or None for one that the kernel should judge."""
    if function is torch.convolution and len(args) == 9:
        return (*args[:3], args[3:]) if _is_usual(*args[:3]) else None
    if function not in _RANKS:
        return None
    rank, transposed = _RANKS[function]
    given: Any = named(transposed, args, kwargs)
    x, w, bias = (given.get(name) for name in ("input", "weight", "bias"))
    if (
        len(given) != len(args) + len(kwargs)
        or given.keys() - _NAMES[transposed]
        or not _is_usual(x, w, bias)
    ):
        return None
    stride, padding, dilation, extra = sizes(given, rank)
    if w.ndim != rank + 2 or not len(stride) == len(dilation) == len(padding) == rank:
        return None
    if isinstance(padding[0], str):
        same = padding[0] == "same" and set(stride) == {1}
        if transposed or not (same or padding[0] == "valid"):
            return None
        spans = [(n - 1) * gap * same for n, gap in zip(w.shape[2:], dilation, strict=True)]
        padding = tuple(span // 2 for span in spans)
        if any(span % 2 for span in spans):
            x = F.pad(x, [side for span in reversed(spans) for side in (0, span % 2)])
    options = stride, padding, dilation, transposed, extra
    return x, w, bias, (*options, given.get("groups", 1))


def _is_usual(x: Any, w: Any, bias: Any) -> bool:
    tensors = [x, w] if bias is None else [x, w, bias]
    return (
        all(isinstance(t, Tensor) and derivatives.is_dense(t) and t.numel() for t in tensors)
        and len({t.dtype for t in tensors}) == 1
        and w.is_floating_point()
        and x.ndim in (w.ndim - 1, w.ndim)
    )


class _Last(TorchFunctionMode):
    """Replaces convolutions beneath the modes that follow the uses of a weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = _standard(func, args, kwargs or {})
        if call is None:
            return func(*args, **kwargs or {})
        x, w, bias, options = call
        channels = w.shape[1] * options[-1] if options[3] else len(w)
        if bias is not None and bias.shape != (channels,):
            return func(*args, **kwargs or {})
        if x.ndim < w.ndim:
            return _convolve(x[None], w, bias, options)[0]
        return _convolve(x, w, bias, options)


def _register(op: Any) -> None:
    @rewrites(op)
    def rule(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
        pays = _pays(mode, args, kwargs)
        if engine.any_autocast() and (pays or mode.batched):
            args = tuple(map(lowered, args))
            kwargs = {name: lowered(value) for name, value in kwargs.items()}
        if not pays:
            return op(*args, **kwargs)
        with mode_stack.beneath(_Last(), Tape):
            return op(*args, **kwargs)


def _pays(mode: Rewrites, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether torch's double backward would run, and loop over the tasks or over many groups."""
    if mode.passes + functorch.transforms().grad < 2:
        return False
    groups = kwargs.get("groups", args[6] if len(args) > 6 else 1)
    weight = kwargs.get("weight", args[1] if len(args) > 1 else None)
    if not (isinstance(groups, int) and isinstance(weight, Tensor) and weight.numel()):
        return False
    # Tasks that share their weights are one batch, and no groups.
    return groups >= _LEAST_GROUPS or functorch.unwrapped(weight).numel() > weight.numel()


for _op in _RANKS:
    _register(_op)
