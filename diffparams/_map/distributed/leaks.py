"""Refuse the paths on which a gradient would miss the sum over the ranks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from diffparams._map.distributed import crossing
from diffparams._torch import engine


def check_nothing_captured(
    results: Sequence[Tensor], declared: Sequence[Tensor], start: int
) -> None:
    """The graph of `results` since the node numbered `start` begins at `declared` tensors alone."""
    ends = set(map(_node, declared))
    for node in _walk(results, ends.__contains__):
        if _is_held(node) if hasattr(node, "variable") else engine.node_number(node) < start:
            raise RuntimeError(
                "The loss or the updater uses a tensor that requires grad but is not among the "
                "arguments. With group=, it would get only this rank's part of its gradient. "
                "Pass it, or its module, in args; or detach it."
            )


def check_apart(own: Sequence[Tensor], replicated: Sequence[Tensor]) -> None:
    """No replicated tensor also reaches the work through a rank's own data.

    A path through an earlier call is safe: its backward pass checks what it is given.
    """
    if own and not set(_walk(own, crossing.is_combine)).isdisjoint(
        _walk(replicated, crossing.is_combine)
    ):
        raise RuntimeError(
            "This rank's data or weights depend on the model, the updater or args. With group=, "
            "that path would give only this rank's part of the gradient. Compute them inside the "
            "loss, or detach them."
        )


def _node(tensor: Tensor) -> Any:
    return tensor.grad_fn or get_gradient_edge(tensor).node


def _walk(tensors: Sequence[Tensor], ends: Callable[[Any], bool]) -> Iterator[Any]:
    """The nodes behind `tensors`, short of those at which the walk `ends`."""
    seen = set(map(_node, tensors))
    pending = list(seen)
    while pending:
        if not ends(node := pending.pop()):
            yield node
            parents = {parent for parent, _ in node.next_functions if parent is not None} - seen
            seen |= parents
            pending += parents


def _is_held(node: Any) -> bool:
    """Whether anything but the graph refers to a leaf.

    Nobody can read the gradient of one that a loss made for itself, as for a gradient penalty.
    """
    product: Any = -torch.zeros((), device="cpu", requires_grad=True)
    unheld = product.grad_fn.next_functions[0][0]
    return sys.getrefcount(node.variable) > sys.getrefcount(unheld.variable)
