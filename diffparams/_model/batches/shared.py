"""Mark a value that stands in for one with a client axis, and is the same for every client."""

from __future__ import annotations

import torch
from torch import Tensor

from diffparams._utils import call_context, pytrees
from diffparams._utils.cells.shown import Shown
from diffparams._utils.pytrees import PyTree, record


@record
class Shared(Shown):
    """The result of `shared`."""

    value: PyTree


def shared(tree: PyTree) -> Shared:
    """Give every client, task or member the same value, where one with a client axis is expected.

    Nothing is copied, and the clients' gradients by the value add up. Something else in the call
    must say how many clients there are, such as a stack of models.

    Args:
        tree: What one client gets. It may be, or stand inside, `per_step` or `steps`.

    Returns:
        A wrapper to pass in place of a pytree with a client axis, or of any part of one.

    Example:
        >>> ensemble = dp.stack([nn.Linear(4, 3) for _ in range(5)])
        >>> dp.evaluate(lambda net, x: net(x), ensemble, dp.shared(torch.randn(8, 4))).shape
        torch.Size([5, 8, 3])
    """
    if isinstance(tree, Shared):
        return tree
    return Shared(tree)


def holds_shared(tree: PyTree) -> bool:
    """Return whether `tree`, or any part of it, is `shared(...)`."""
    return bool(pytrees.nodes_of_type(tree, Shared))


def unmarked(tree: PyTree) -> PyTree:
    """Return `tree` as one client gets it, with the value of each `shared(...)` in its place."""
    return pytrees.map_nodes(lambda node: unmarked(node.value), tree, Shared)


def unshared_part(tree: PyTree) -> PyTree:
    """Return `tree` with None in place of each `shared(...)`."""
    return pytrees.map_nodes(lambda node: None, tree, Shared)


class _Sealed:
    """Holds a shared value as one leaf of a pytree."""

    def __init__(self, node: Shared) -> None:
        self._value = unmarked(node)

    def opened(self) -> PyTree:
        return self._value


def sealed(tree: PyTree) -> PyTree:
    """Return `tree` with each `shared(...)` as one leaf, which `vmap` or a loop passes on."""
    return pytrees.map_nodes(_Sealed, tree, Shared)


def unsealed(tree: PyTree) -> PyTree:
    """Return one client's part of a `sealed` tree, with the shared values in their places."""
    return pytrees.map_nodes(_Sealed.opened, tree, _Sealed)


def is_repeated(tensor: Tensor) -> bool:
    """Return whether axis 0 only repeats one constant, as it does where `shared` was expanded."""
    if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return tensor.stride()[:1] == (0,) and len(tensor) > 1 and call_context.is_eager()


def marked(tree: PyTree) -> PyTree:
    """Return a stacked pytree with `shared` of one row in place of each tensor that repeats it."""

    def mark(tensor: Tensor) -> Tensor | Shared:
        return Shared(tensor[0]) if is_repeated(tensor) else tensor

    if not any(map(is_repeated, pytrees.nodes_of_type(tree, Tensor))):
        return tree
    return pytrees.map_nodes(mark, tree, Tensor)
