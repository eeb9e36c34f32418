"""Autograd's graph, its saved tensors, and autocast."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from diffparams._torch import private

FunctionContext: TypeAlias = Any
"""The `ctx` of an `autograd.Function`. torch's own type for it lacks most of its attributes."""

AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu", "hpu", "xla", "mtia", "privateuseone")
SET_GRAD_ENABLED = torch._C._set_grad_enabled
"""What a function mode sees when `torch.no_grad()` and its kin begin and end."""


def version(tensor: Tensor) -> int:
    """Return how often the tensor has been written in place."""
    return tensor._version


def next_node_number() -> int:
    """Autograd nodes that this thread makes from now on are numbered from here."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    """Return the number of an autograd node; those of leaves are the largest."""
    return node._sequence_nr()


def running_node() -> Any:
    """Return the node whose backward pass this thread is running, or None."""
    return torch._C._current_autograd_node()


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def will_run(node: Node) -> bool:
    """Return whether the running backward pass gives a gradient to the leaf of `node`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        # It declines to answer just when `torch.autograd.grad` was asked for this leaf.
        return True


def backward(tensors: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    """Run `torch.autograd.backward`, without its Python check of each gradient's shape.

    The engine checks them too.
    """
    name = "autograd.graph._engine_run_backward"
    if torch.overrides.has_torch_function(tensors) or not private.trusted(name):
        torch.autograd.backward(tensors, grads)
        return
    torch.autograd.graph._engine_run_backward(
        tuple(tensors), tuple(grads), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor of which autograd takes this one for a view."""
    return tensor._base


def custom_function_of(node: object) -> Any:
    """Return the `autograd.Function` subclass behind an autograd node, or None."""
    if isinstance(node, BackwardCFunction):
        return getattr(node, "_forward_cls")  # noqa: B009  (torch's stubs lack it)
    return None


def is_foreign(node: Node) -> bool:
    """Return whether a node's backward pass is a Function in Python or C++."""
    return isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"


def graph_is_retained() -> bool:
    """Return whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_freed(node: Node) -> bool:
    """Return whether a backward pass has freed what a node of torch's own had saved."""
    for name in dir(node):
        try:
            # To read a saved tensor that is still there could recompute a checkpointed block.
            if name.startswith("_raw_saved_") and getattr(getattr(node, name), "data", 0) is None:
                getattr(node, name.removeprefix("_raw"))
        except RuntimeError:
            return True
    return False


def has_saved_tensor_hooks() -> bool:
    """Return whether hooks, such as a checkpoint's, get the tensors that ops save."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def checkpointing() -> bool:
    """Return whether `torch.utils.checkpoint` is discarding the tensors that ops save."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def without_checkpointing() -> contextlib.AbstractContextManager[None]:
    """Let ops save their tensors in spite of the enclosing blocks of `torch.utils.checkpoint`."""
    if has_saved_tensor_hooks():
        return _checkpoint_hooks_lifted()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _checkpoint_hooks_lifted() -> Iterator[None]:
    lifted = []
    while has_saved_tensor_hooks():
        pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True)
        if not (checkpointing() or unpack is _unpack_as_saved):
            break
        lifted.append((pack, unpack))
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pack, unpack in reversed(lifted):
            torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def cancel_checkpoint() -> None:
    """Make the rest of the innermost checkpointed block save its tensors. Not under transforms."""
    torch._C._autograd._pop_saved_tensors_default_hooks()
    torch._C._autograd._push_saved_tensors_default_hooks(Tensor.detach, _unpack_as_saved)


def _unpack_as_saved(tensor: Tensor) -> Tensor:
    return tensor


def allowing_checkpoints() -> contextlib.AbstractContextManager[None]:
    """Lift, for this thread, the ban of `torch.func.grad` on saved-tensor hooks."""
    ban = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    if ban is None:
        return contextlib.nullcontext()
    return _ban_lifted(ban)


@contextlib.contextmanager
def _ban_lifted(ban: str) -> Iterator[None]:
    torch._C._autograd._saved_tensors_hooks_enable()
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_disable(ban)


def any_autocast() -> bool:
    if private.trusted("_C._is_any_autocast_enabled"):
        return torch._C._is_any_autocast_enabled()
    return any(map(torch.is_autocast_enabled, AUTOCAST_DEVICES))


def without_autocast() -> contextlib.AbstractContextManager[None]:
    """Turn autocast off on every device type."""
    if any_autocast():
        return _autocast_off()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _autocast_off() -> Iterator[None]:
    kinds = list(filter(torch.is_autocast_enabled, AUTOCAST_DEVICES))
    for kind in kinds:
        torch.set_autocast_enabled(kind, False)
    try:
        yield
    finally:
        for kind in kinds:
            torch.set_autocast_enabled(kind, True)
