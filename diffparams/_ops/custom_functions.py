"""Refuse the second derivatives that a custom backward pass would silently get wrong.

Under a transform, the Function or the op is refused when it is called. In plain autograd the first
gradient is right and may be all that is wanted, so its node gets a note of the fault, and only
differentiating that gradient raises.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import NotImplementedType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.autograd.graph import Node

from diffparams._ops import backward, probing
from diffparams._ops.derivatives import Grads
from diffparams._ops.mode import Rewrites, innermost, rewrites
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import calls, engine, functorch, graphs
from diffparams._torch.engine import FunctionContext
from diffparams._torch.hollow import HollowTensor
from diffparams._utils import pytrees

_FAULT = "diffparams.fault"
"""The key, in a node's notes, of why it has no second derivative, or of None if it has one."""
_ONCE_DIFFERENTIABLE_CODE = once_differentiable(lambda ctx: None).__code__


def refuse_second_order(fault: str) -> NoReturn:
    """Raise the error for a second derivative that `fault` would make wrong."""
    raise RuntimeError(
        f"{fault}, so its second derivative would silently be wrong. Write the backward pass in "
        "differentiable ops on the inputs and outputs, or pass first_order=True."
    )


def is_once_differentiable(function: type[Function]) -> bool:
    """Return whether the backward pass of `function` is marked `once_differentiable`."""
    wrapper: object = function.backward
    while wrapper is not None:
        if getattr(wrapper, "__code__", None) is _ONCE_DIFFERENTIABLE_CODE:
            return True
        wrapper = getattr(wrapper, "__wrapped__", None)
    return False


def _is_trusted(function: type[Function]) -> bool:
    # torch tests and marks its Functions. One that it makes for a custom op is probed as that op.
    package, _, _ = function.__module__.partition(".")
    return package in ("torch", "diffparams")


def _marked_fault(function: type[Function]) -> str | None:
    if is_once_differentiable(function):
        return f"{function.__name__}.backward is marked once_differentiable"
    return None


def _function_fault(function: type[Function], args: Arguments, kwargs: Keywords) -> str | None:
    """Return why a call of `function` has no second derivative, or None if it has one."""
    marked = _marked_fault(function)
    if marked is not None or _is_trusted(function):
        return marked
    fault = probing.fault(function, function.apply, args, kwargs)
    if fault is None:
        return None
    return f"{function.__name__} {fault}"


def _notes(node: Any) -> dict[str, Any]:
    if engine.custom_function_of(node):
        return vars(node)
    return node.metadata


def _on_apply(function: type[Function], node: Node) -> Callable[..., None] | None:
    """See a Function start in plain autograd. Return a probe for its arguments, if one is due."""
    mode = innermost()
    if mode is None:
        return None
    if mode.has_factored_weights and not functorch.transforms_active():
        # Autograd knows nothing of a weight's factors, and would give them no gradient from here.
        if _is_trusted(function):
            return functools.partial(_form_if_given_weight, mode)
        mode.want(formed_weights=True)
        return None
    if _is_trusted(function) or not torch.is_grad_enabled():
        return None
    backward.expect_functions()
    if not mode.beyond_one_backward or functorch.transforms_active():
        return None

    def probe(args: Arguments, kwargs: Keywords) -> None:
        _notes(node)[_FAULT] = _function_fault(function, args, kwargs)

    return probe


def _form_if_given_weight(mode: Rewrites, args: Arguments, kwargs: Keywords) -> None:
    if any(isinstance(value, HollowTensor) for value in (*args, *kwargs.values())):
        mode.want(formed_weights=True)


calls.watch_functions(_on_apply)


@rewrites(functorch.CUSTOM_FUNCTION_CALL)
def _apply_under_transforms(
    mode: Rewrites, function: type[Function], *args: object, **kwargs: object
) -> Tensor | NotImplementedType:
    if function.__name__ == "_NoopSaveInputs" and function.__module__ == "torch.utils.checkpoint":
        # Before torch 2.13, `checkpoint` starts with this. Without a graph it runs the block as is.
        return torch.empty(0)
    if functorch.transforms().jvp > 1:
        raise RuntimeError(
            f"Nested jvp through the autograd.Function {function.__name__} silently gives zero. "
            "Use torch.func.jvp of torch.func.grad instead."
        )
    if mode.orders > 1:
        fault = _function_fault(function, args, kwargs)
        if fault is not None:
            refuse_second_order(fault)
    return NotImplemented


def custom_op(op: TorchFunction, mode: Rewrites, /, *args: object, **kwargs: object) -> object:
    """Apply the rule for an `op` that is not one of torch's."""
    if mode.orders < 2 or not torch.is_grad_enabled():
        return NotImplemented
    fault = probing.fault(op, op, args, kwargs)
    if fault is not None:
        fault = f"The op {op} {fault}"
        if functorch.transforms_active():
            refuse_second_order(fault)

    result = op(*args, **kwargs)
    outputs, _ = pytrees.flatten(result)
    for output in outputs:
        if not isinstance(output, Tensor) or output.grad_fn is None:
            continue
        if engine.is_foreign(output.grad_fn):
            _notes(output.grad_fn).setdefault(_FAULT, fault)
    return result


def fault_behind(tensors: Iterable[Tensor], *, since: int = 0) -> str | None:
    """Return why the graph of `tensors` has no second derivative, or None if it has one.

    Args:
        since: Leave out the nodes with a lower number than this.
    """
    nodes = list(graphs.nodes(tensors, since=since))
    # The class decides whether a node is foreign, and a large graph has few classes.
    one_of_each_class = dict(zip(map(type, nodes), nodes, strict=True))
    if not any(map(engine.is_foreign, one_of_each_class.values())):
        return None
    for node in filter(engine.is_foreign, nodes):
        fault = _node_fault(node)
        if fault is not None:
            return fault
    return None


def _node_fault(node: Node) -> str | None:
    notes = _notes(node)
    function = engine.custom_function_of(node)
    if notes.get(_FAULT) is not None or function is None:
        return notes.get(_FAULT)
    marked = _marked_fault(function)
    if marked is None and _FAULT not in notes and not _is_trusted(function):
        return f"{function.__name__} ran where its backward pass could not be tested"
    return marked


def guard_second_order(loss: Tensor, grads: Grads, fault: str | None, since: int) -> Grads:
    """Return `grads`, set to raise when they are differentiated if that would be wrong.

    Args:
        fault: A fault that the backward pass has met, if there was one.
        since: The number of the first autograd node of `loss`.
    """
    if functorch.transforms_active():
        # The rules have already refused every fault of the forward pass.
        if fault is not None:
            refuse_second_order(fault)
        return grads
    fault = fault_behind([loss], since=since) or fault
    if fault is None:
        return grads
    return [None if grad is None else _RefuseDerivative.apply(grad, loss, fault) for grad in grads]


class _RefuseDerivative(torch.autograd.Function):
    """The identity on a gradient that is right, but whose derivative would not be."""

    @staticmethod
    def forward(ctx: FunctionContext, grad: Tensor, loss: Tensor, fault: str) -> Tensor:
        ctx.fault = fault
        return grad.clone()

    @staticmethod
    def backward(ctx: FunctionContext, *_: Tensor) -> NoReturn:
        refuse_second_order(ctx.fault)

    jvp = backward
