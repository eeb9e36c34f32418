"""Derivatives of a function of flat tensors, as functions of the same kind.

The Functions that run such a function without a graph use these to be differentiable to any order.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from diffparams._torch import engine, faking, functorch

Flat = Callable[..., Sequence[Any]]
"""Takes tensors or Nones, and returns a sequence of those."""
F = TypeVar("F", bound=Callable[..., Any])


def one_op(function: F) -> F:
    """Have function modes see a call, whose first argument is a tensor, and nothing inside it."""

    @functools.wraps(function)
    def op(*args: Any) -> Any:
        if has_torch_function(args[:1]):
            return handle_torch_function(op, args[:1], *args)
        return function(*args)

    return cast(F, op)


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor, or what a trace has in its place, is just strided memory."""
    plain = functorch.unwrapped(tensor)
    usual = type(plain) in (Tensor, torch.nn.Parameter) or faking.is_fake(plain)
    return usual and plain.layout == torch.strided and not plain.is_nested


def functions_fail() -> bool:
    """Whether an `autograd.Function` would silently lose a derivative here."""
    return functorch.transforms().jvp > 1 or functorch.in_legacy_vmap()


def wanted(ctx: Any, tensors: Sequence[Tensor | None]) -> list[bool]:
    """Which of a Function's tensor arguments the running backward pass has a use for.

    `ctx.needs_input_grad` also names those that `torch.autograd.grad` was not asked about.
    """
    nodes = (node for node, _ in ctx.next_functions)
    own = [None if tensor is None else next(nodes) for tensor in tensors]
    return [node is not None and engine.will_run(node) for node in own]


def pullback(function: Flat, chosen: Sequence[bool]) -> Flat:
    """From the arguments, then the results' cotangents, to a gradient or None per argument."""

    def pulled(*tensors: Any) -> list[Any]:
        arguments, cotangents = tensors[: len(chosen)], tensors[len(chosen) :]
        again = torch.is_grad_enabled() or functorch.forward_mode_active()
        if not any(chosen):
            return [None] * len(chosen)

        def by(variables: list[Tensor]) -> list[Any]:
            rest = iter(variables)
            inputs = [
                next(rest) if own else t if again or t is None else t.detach()
                for t, own in zip(arguments, chosen, strict=True)
            ]
            pairs = zip(function(*inputs), cotangents, strict=True)
            used = [(y, c) for y, c in pairs if c is not None and y is not None and y.requires_grad]
            if not used:
                return [None] * len(chosen)
            roots, seeds = zip(*used, strict=True)
            options: Any = {"create_graph": again, "allow_unused": True}
            found = iter(torch.autograd.grad(roots, variables, seeds, **options))
            return [next(found) if own else None for own in chosen]

        given = list(itertools.compress(arguments, chosen))
        if not (functorch.transforms_active() or functorch.forward_mode_active()):
            with torch.enable_grad():
                return by(list(map(_alias if again else leaf, given)))
        if not functorch.has_grad_levels():
            return functorch.through_vjp(by, given, _each)
        with functorch.grad_level() as level:
            return _each(level.unwrap, by(list(map(level.variable, given))))

    return pulled


def pushforward(function: Flat, chosen: Sequence[bool]) -> Flat:
    """From the arguments, their tangents, then zeros like the results, to the results' tangents.

    It transposes the pullback, since torch cannot enter forward mode from inside a `jvp` rule.
    """
    count = len(chosen)

    def pushed(*tensors: Any) -> Sequence[Any]:
        arguments, tangents, zeros = (
            tensors[:count],
            tensors[count : 2 * count],
            tensors[2 * count :],
        )
        by_cotangents = [False] * count + [zero is not None for zero in zeros]
        transposed = pullback(pullback(function, chosen), by_cotangents)
        return transposed(*arguments, *zeros, *tangents)[count:]

    return pushed


def _each(function: Callable[[Tensor], Tensor], tensors: list[Any]) -> list[Any]:
    return [t if t is None else function(t) for t in tensors]


def leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _alias(tensor: Tensor) -> Tensor:
    """A variable of its own, even if the tensor is given twice or is computed from another."""
    alias = tensor.view_as(tensor)
    return alias if alias.requires_grad else leaf(tensor)


def mapped_first(tensor: Any, axis: int | None, size: int) -> Any:
    """A `vmap` rule's argument, with the mapped axis at the front whether or not it had one."""
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
