"""Fake tensors, and the graphs that are recorded on them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode


def is_fake(tensor: Tensor) -> bool:
    """Whether the tensor is a trace's stand-in, with a shape but no values."""
    return isinstance(tensor, FakeTensor)


def pose_as(fake: Tensor, cls: type) -> bool:
    """Have `isinstance` take a stand-in for a parameter, if `cls` is one's. Its class is fixed."""
    if cls is not torch.nn.Parameter and issubclass(cls, torch.nn.Parameter):
        raise RuntimeError(f"it reads a {cls.__name__}, whose methods a trace would not run.")
    if cls is torch.nn.Parameter:
        fake._is_param = True
    return cls is torch.nn.Parameter


def is_literal(tensor: Tensor) -> bool:
    """Whether a trace knows the value, because it was computed from Python numbers alone."""
    return isinstance(tensor, FakeTensor) and tensor.constant is not None


def without_value(result: Any) -> Any:
    """An op's result, no longer `is_literal`."""
    if isinstance(result, FakeTensor):
        result.constant = None
    return result


def stand_ins(tensors: Sequence[Tensor], *, keep_strides: bool = False) -> list[Tensor]:
    """Distinct fake tensors like `tensors`, in one new fake mode."""
    return stand_ins_in(tensors, FakeTensorMode(allow_non_fake_inputs=True), keep_strides)


def stand_ins_in(
    tensors: Sequence[Tensor], mode: FakeTensorMode, keep_strides: bool
) -> list[Tensor]:
    with mode:
        return [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
            if keep_strides
            else torch.empty(t.shape, dtype=t.dtype, device=t.device)
            for t in tensors
        ]


def fake_mode_of(inputs: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """The mode in which these `stand_ins` live, and in which new tensors are fake too."""
    return inputs[0].fake_mode if inputs else FakeTensorMode(allow_non_fake_inputs=True)


def digest(tensor: Tensor) -> int:
    """A hash of a real tensor's values, taken without a trace noticing."""
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        return hash(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())


def record_graph(
    function: Callable[..., Any], inputs: Sequence[Tensor], decompositions: Any = None
) -> fx.GraphModule:
    """The ATen ops that `function` runs on `stand_ins`; `fake_value` gives each node's shape."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    dispatcher = enable_python_dispatcher() if decompositions else contextlib.nullcontext()
    with fake_mode_of(inputs), dispatcher:
        return make_fx(function, decomposition_table=decompositions)(*inputs)


def fake_value(node: fx.Node) -> Any:
    """The stand-in that a node of `record_graph` produced."""
    return node.meta.get("val")


def node_of(tensor: Tensor) -> fx.Node:
    """During `record_graph`, the node that produced `tensor`."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    return get_proxy_slot(tensor, get_proxy_mode().tracer).proxy.node  # type: ignore[union-attr]


def is_op(target: Any) -> bool:
    """Whether a node's target is one of torch's ops, and not a name or a Python function."""
    return isinstance(target, torch._ops.OpOverload)


def has_tag(target: Any, tag: torch.Tag) -> bool:
    return is_op(target) and tag in target.tags


def is_view(op: Any) -> bool:
    """Whether an ATen op returns a view of its first argument."""
    return is_op(op) and op.is_view


def is_reshaping_view(op: Any) -> bool:
    """Whether it is a `reshape` that holds only for some layouts of its input."""
    return op in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def first_argument(op: Any) -> str:
    """Its name in the op's schema."""
    return op._schema.arguments[0].name


def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """The position and the name of each argument that an op may write to."""
    arguments = enumerate(op._schema.arguments)
    return tuple((at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write)


def is_mutating(op: Any) -> bool:
    """Whether an ATen op writes to an argument."""
    return op._schema.is_mutable
