"""Refuse the graphs in which a gradient would miss the sum over the ranks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from diffparams._map.distributed import differentiable
from diffparams._torch import engine, graphs


def check_nothing_captured(
    results: Sequence[Tensor], inputs: Sequence[Tensor], first_node: int
) -> None:
    """Raise if the graph of `results` reaches anything from before the call but its `inputs`.

    Args:
        first_node: The sequence number of the first autograd node that the call could have made.
    """
    input_nodes = {_node_of(tensor) for tensor in inputs}
    for node in _ancestors(results, stop_at=input_nodes.__contains__):
        if _is_from_outside(node, first_node):
            raise RuntimeError(
                "The loss or the updater uses a tensor that requires grad but is not among the "
                "arguments. With group=, it would get only this rank's part of its gradient. "
                "Pass it, or its module, in args; or detach it."
            )


def check_independent(local: Sequence[Tensor], replicated: Sequence[Tensor]) -> None:
    """Raise if this rank's `local` inputs share a part of their graph with the `replicated` ones.

    A path through an earlier call is safe, because its backward pass checks what it is given.
    """
    if not local:
        return
    behind_local = set(_ancestors(local, stop_at=differentiable.is_all_reduce))
    behind_replicated = _ancestors(replicated, stop_at=differentiable.is_all_reduce)
    if not behind_local.isdisjoint(behind_replicated):
        raise RuntimeError(
            "This rank's data or weights depend on the model, the updater or args. With group=, "
            "that path would give only this rank's part of the gradient. Compute them inside the "
            "loss, or detach them."
        )


def _node_of(tensor: Tensor) -> Node:
    return tensor.grad_fn or get_gradient_edge(tensor).node


def _ancestors(tensors: Sequence[Tensor], stop_at: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield the nodes behind `tensors`, without those to `stop_at` and what only they lead to."""
    return graphs.behind(map(_node_of, tensors), stop_at=stop_at)


def _is_from_outside(node: Node, first_node: int) -> bool:
    if not hasattr(node, "variable"):
        return engine.node_number(node) < first_node
    # A loss may make a leaf for itself, as for a gradient penalty. If only the graph refers to
    # that leaf, its gradient can never be read. A new one shows how many references that means.
    negated = -torch.zeros((), device="cpu", requires_grad=True)
    unreferenced, _ = _node_of(negated).next_functions[0]
    return _count_references(node) > _count_references(unreferenced)


def _count_references(leaf_node: Node | None) -> int:
    return sys.getrefcount(getattr(leaf_node, "variable", None))
