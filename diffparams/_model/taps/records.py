"""What a tap records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._utils import objects, pytrees
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import record


@record
class Call:
    """One call of something that is watched. Its tensors are copies, made at the time.

    Attributes:
        inputs: The positional arguments of the module, or the op's tensors that are not parameters.
        value: The result: a tensor, or a pytree of them.
        grad: The gradient by `value`, with the same structure.
        kwargs: The keyword arguments of the module.
    """

    inputs: tuple[Any, ...]
    value: Any
    grad: Any
    kwargs: dict[str, Any]


def copies(leaves: Sequence[Any], copy: Callable[[Tensor], Tensor]) -> list[Any]:
    """The leaves with copies of the tensors. Other objects may hide a graph, and become None."""
    return [copy(x) if isinstance(x, Tensor) else x if objects.is_atom(x) else None for x in leaves]


def copied(tree: Any, copy: Callable[[Tensor], Tensor]) -> Any:
    """`copies`, for a pytree."""
    if isinstance(tree, Tensor):
        return copy(tree)
    leaves, spec = pytrees.flatten(tree)
    return spec.unflatten(copies(leaves, copy))


def grad_tree(spec: pytrees.PyTreeSpec, leaves: Sequence[Any], grads: Sequence[Any]) -> Any:
    """The tree of `grads`, which has a tensor or None for each of a value's `leaves`."""
    try:
        return spec.unflatten(grads)
    except (AssertionError, AttributeError, TypeError, ValueError):
        # A container such as `PackedSequence` insists on its tensors.
        pairs = zip(leaves, grads, strict=True)
        return spec.unflatten([_stand_in(leaf) if grad is None else grad for leaf, grad in pairs])


def _stand_in(leaf: Any) -> Any:
    return torch.zeros_like(leaf) if is_differentiable(leaf) else leaf
