"""Fake tensors, which have a shape but no values, and the graphs that are recorded on them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeGuard

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode: TypeAlias = TorchDispatchMode
FakeMode: TypeAlias = FakeTensorMode
Op: TypeAlias = torch._ops.OpOverload
"""One overload of one of torch's ops, such as `aten.add.Tensor`."""
Decompositions: TypeAlias = Mapping[Op, Callable[..., object]]
"""For some ops, a function that computes the op from others, or returns `NotImplemented`."""


class TensorLayout(NamedTuple):
    """All that compiled code assumes of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> TensorLayout:
        """Return the layout of `tensor`."""
        return cls(
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
            dtype=tensor.dtype,
            device=tensor.device,
        )


def stand_ins(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return a distinct, contiguous fake tensor for each of `tensors`, all in one new mode."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        return [
            torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            for tensor in tensors
        ]


def strided_stand_ins(
    layouts: Iterable[TensorLayout], mode: FakeMode | None = None
) -> list[Tensor]:
    """Return a fake tensor for each of `layouts`, in `mode` or else in one new mode."""
    if mode is None:
        mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        return [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype, device in layouts
        ]


def fake_mode_of(fakes: Sequence[Tensor]) -> FakeMode:
    """Return the mode in which `fakes` live, and in which new tensors are fake too."""
    if fakes and isinstance(fakes[0], FakeTensor):
        return fakes[0].fake_mode
    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(tensor: Tensor) -> bool:
    """Return whether `tensor` is a trace's stand-in."""
    return isinstance(tensor, FakeTensor)


def pose_as(fake: Tensor, cls: type) -> bool:
    """Have `isinstance` take `fake` for a parameter if `cls` is `nn.Parameter`, and say if it is.

    Raises:
        RuntimeError: If `cls` is a subclass of that, since a fake tensor's class is fixed.
    """
    if cls is nn.Parameter:
        fake._is_param = True
        return True
    if issubclass(cls, nn.Parameter):
        raise RuntimeError(f"it reads a {cls.__name__}, whose methods a trace would not run.")
    return False


def is_literal(tensor: Tensor) -> bool:
    """Return whether a trace knows the value, because it was computed from Python numbers."""
    return isinstance(tensor, FakeTensor) and tensor.constant is not None


def without_value(result: object) -> object:
    """Return an op's `result`, for which `is_literal` no longer holds."""
    if isinstance(result, FakeTensor):
        result.constant = None
    return result


def record_graph(
    function: Callable[..., object],
    fakes: Sequence[Tensor],
    decompositions: Decompositions | None = None,
) -> fx.GraphModule:
    """Return the graph of the ATen ops that `function` runs on `fakes`."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    with contextlib.ExitStack() as stack:
        stack.enter_context(fake_mode_of(fakes))
        if decompositions:
            stack.enter_context(enable_python_dispatcher())
        return make_fx(function, decomposition_table=decompositions)(*fakes)


def fake_value(node: fx.Node) -> object:
    """Return what `node` produced in `record_graph`, or None if it was added afterwards."""
    return node.meta.get("val")


def fake_tensor(node: fx.Node) -> Tensor:
    """Return the `fake_value` of a node that is known to produce one tensor."""
    return node.meta["val"]


def node_of(tensor: Tensor) -> fx.Node:
    """Return the node that produced `tensor`, while `record_graph` runs."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    assert mode is not None
    return get_proxy_slot(tensor, mode.tracer).proxy.node


def is_op(target: object) -> TypeGuard[Op]:
    """Return whether a node's target is one of torch's ops, and not a name or a function."""
    return isinstance(target, torch._ops.OpOverload)


def has_tag(target: object, tag: torch.Tag) -> bool:
    """Return whether `target` is an op with this tag."""
    return is_op(target) and tag in target.tags


def is_view(target: object) -> bool:
    """Return whether `target` is an op that returns a view of its first argument."""
    return is_op(target) and target.is_view


def is_reshaping_view(target: object) -> bool:
    """Return whether `target` is a `reshape` that holds only for some layouts of its input."""
    return target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def is_lazy_zeros(target: object) -> bool:
    """Return whether `target` makes the zeros of forward mode, which have no memory."""
    return target is torch.ops.aten._efficientzerotensor.default


def only_raises(target: object) -> bool:
    """Return whether `target` is a check of its first argument, which has no result."""
    return str(target).startswith(("aten._linalg_check_errors.", "aten._assert_async."))


def written_arguments(op: Op) -> tuple[tuple[int, str], ...]:
    """Return the position and the name of each argument that `op` may write to."""
    written = []
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written.append((position, argument.name))
    return tuple(written)


def is_mutating(op: Op) -> bool:
    """Return whether `op` writes to an argument."""
    return op._schema.is_mutable
