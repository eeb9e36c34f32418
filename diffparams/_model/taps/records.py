"""What a tap records."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from diffparams._utils import objects, pytrees
from diffparams._utils.cells.shown import Shown
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import PyTree, record


@record
class Call(Shown):
    """One call of something that is watched. Its tensors are copies, made at the time.

    Attributes:
        inputs: The positional arguments of the module, or the op's tensors that are not parameters.
        value: The result: a tensor, or a pytree of them.
        grad: The gradient by `value`, with the same structure.
        kwargs: The keyword arguments of the module.
    """

    inputs: tuple[PyTree, ...]
    value: PyTree
    grad: PyTree
    kwargs: dict[str, PyTree]


def copy_leaves(leaves: Sequence[object], copy: Callable[[Tensor], Tensor]) -> list[object]:
    """Copy the tensors among the leaves. Mutable objects may hide a graph, and become None."""
    copies: list[object] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            copies.append(copy(leaf))
        elif objects.is_atom(leaf):
            copies.append(leaf)
        else:
            copies.append(None)
    return copies


def copy_tree(tree: PyTree, copy: Callable[[Tensor], Tensor]) -> PyTree:
    """Apply `copy_leaves` to the leaves of a pytree."""
    if isinstance(tree, Tensor):
        return copy(tree)
    leaves, spec = pytrees.flatten(tree)
    return spec.unflatten(copy_leaves(leaves, copy))


def grad_tree(
    spec: pytrees.PyTreeSpec, leaves: Sequence[object], grads: Sequence[Tensor | None]
) -> PyTree:
    """Arrange `grads`, one for each of a value's `leaves`, in the structure of that value."""
    # A container such as `PackedSequence` insists on its tensors, and refuses None.
    with contextlib.suppress(AssertionError, AttributeError, TypeError, ValueError):
        return spec.unflatten(grads)
    filled: list[object] = []
    for leaf, grad in zip(leaves, grads, strict=True):
        if grad is not None:
            filled.append(grad)
        elif isinstance(leaf, Tensor) and is_differentiable(leaf):
            filled.append(torch.zeros_like(leaf))
        else:
            filled.append(leaf)
    return spec.unflatten(filled)
