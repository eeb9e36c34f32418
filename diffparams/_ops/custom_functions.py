"""Refuse the second derivatives that a custom backward pass would silently get wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from diffparams._ops import backward, probing
from diffparams._ops.mode import Rewrites, innermost, rewrites
from diffparams._torch import calls, engine, functorch, graphs
from diffparams._utils import pytrees

_FAULT = "diffparams.fault"
"""In a node's notes: why it has no second derivative, or None if it has one."""
_NATIVE: set[type] = set()
"""The classes of node that have been met, and are torch's own formulas."""
_ONCE: Any = once_differentiable(lambda ctx: None)


def is_once_differentiable(function: Any) -> bool:
    """Whether the backward pass of an `autograd.Function` is marked `once_differentiable`."""
    backward = function.backward
    while backward is not None and getattr(backward, "__code__", None) is not _ONCE.__code__:
        backward = getattr(backward, "__wrapped__", None)
    return backward is not None


def _is_trusted(function: Any) -> bool:
    """torch tests its own, and marks them. One made for a custom op is probed as that op."""
    return function.__module__.partition(".")[0] in ("torch", "diffparams")


def _marked(function: Any) -> str | None:
    once = is_once_differentiable(function)
    return f"{function.__name__}.backward is marked once_differentiable" if once else None


def _fault(function: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if (marked := _marked(function)) or _is_trusted(function):
        return marked
    found = probing.fault(function, function.apply, args, kwargs)
    return found and f"{function.__name__} {found}"


def refuse_second_order(fault: str) -> NoReturn:
    raise RuntimeError(
        f"{fault}, so its second derivative would silently be wrong. Write the backward pass in "
        "differentiable ops on the inputs and outputs, or pass first_order=True."
    )


def _notes(node: Any) -> dict[str, Any]:
    return vars(node) if engine.custom_function_of(node) else node.metadata


def _noted(result: Any, fault: str | None) -> Any:
    for out in pytrees.flatten(result)[0]:
        if isinstance(out, Tensor) and engine.is_foreign(out.grad_fn):
            _notes(out.grad_fn).setdefault(_FAULT, fault)
    return result


def _started(function: Any, node: Any) -> Callable[..., None] | None:
    mode = innermost()
    if mode is None or _is_trusted(function) or not torch.is_grad_enabled():
        return None
    backward.expect_functions()

    def probe(args: Any, kwargs: dict[str, Any]) -> None:
        _notes(node)[_FAULT] = _fault(function, args, kwargs)

    return probe if mode.exact and not functorch.transforms_active() else None


calls.watch_functions(_started)


@rewrites(functorch.CUSTOM_FUNCTION_CALL)
def _under_transforms(mode: Rewrites, function: Any, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == "_NoopSaveInputs" and function.__module__ == "torch.utils.checkpoint":
        # Before torch 2.13, `checkpoint` starts with this. Without a graph it runs the block as is.
        return torch.empty(0)
    if functorch.transforms().jvp > 1:
        raise RuntimeError(
            f"Nested jvp through the autograd.Function {function.__name__} silently gives zero. "
            "Use torch.func.jvp of torch.func.grad instead."
        )
    if mode.orders > 1 and (fault := _fault(function, args, kwargs)):
        refuse_second_order(fault)
    return NotImplemented


def custom_op(mode: Rewrites, op: Any, *args: Any, **kwargs: Any) -> Any:
    """The rule for the ops that are not torch's own."""
    if mode.orders < 2 or not torch.is_grad_enabled():
        return NotImplemented
    fault = probing.fault(op, op, args, kwargs)
    fault = fault and f"The op {op} {fault}"
    if fault and functorch.transforms_active():
        refuse_second_order(fault)
    return _noted(op(*args, **kwargs), fault)


def fault_behind(tensors: Iterable[Tensor], *, since: int = 0) -> str | None:
    """Why the graph of `tensors` has no second derivative, if so."""
    nodes = list(graphs.nodes(tensors, since=since))
    if _NATIVE.issuperset(map(type, nodes)):
        return None
    _NATIVE.update(type(node) for node in nodes if not engine.is_foreign(node))
    for node in filter(engine.is_foreign, nodes):
        function = engine.custom_function_of(node)
        if fault := _notes(node).get(_FAULT) or (function and _marked(function)):
            return fault
        if function and _FAULT not in _notes(node) and not _is_trusted(function):
            return f"{function.__name__} ran where its backward pass could not be tested"
    return None


class _Tripwire(torch.autograd.Function):
    """The identity on a gradient that is right, but whose own derivative would not be."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, loss: Tensor, fault: str) -> Tensor:
        ctx.fault = fault
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        refuse_second_order(ctx.fault)

    jvp = backward


def guard_second_order(loss: Tensor, grads: list[Any], fault: str | None, since: int) -> list[Any]:
    """`grads`, set to raise when differentiated if the loss's own graph cannot give that.

    `fault` is one that the backward pass has met. Under a transform, a rule has refused the rest.
    """
    if functorch.transforms_active():
        return refuse_second_order(fault) if fault else grads
    if (fault := fault_behind([loss], since=since) or fault) is None:
        return grads
    return [None if grad is None else _Tripwire.apply(grad, loss, fault) for grad in grads]
