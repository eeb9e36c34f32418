"""Who holds a tensor."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._torch import engine, graphs


def any_held_elsewhere(tensors: dict[Any, Any]) -> bool:
    """Return whether Python code refers to one of them, other than through this dict.

    A graph that has saved a tensor does not count. If the two cannot be told apart, it says yes.
    """
    unheld = _count_when_unheld()
    return unheld is None or any(count != unheld for count in _counts(tensors))


def reach_outside(tensors: Sequence[Tensor], known: Sequence[Tensor], since: int) -> bool:
    """Return whether the graph leads to a tensor outside `known` whose gradient could be read.

    That is any whose node is numbered before `since`, and a leaf that more than the graph holds.
    """
    ids = set(map(id, known))
    leaves = {}
    if any(t.requires_grad and t.is_leaf and id(t) not in ids for t in tensors):
        return True
    for node in graphs.nodes(tensors):
        if engine.node_number(node) < since:
            return True
        if hasattr(node, "variable") and id(node.variable) not in ids:
            leaves[node] = node.variable
    return bool(leaves) and any_held_elsewhere(leaves)


def _counts(tensors: dict[Any, Any]) -> list[int]:
    # All the holders in C++ share one reference to the Python object.
    return [sys.getrefcount(tensor) - int(tensor._use_count() > 1) for tensor in tensors.values()]


@functools.cache
def _count_when_unheld() -> int | None:
    """Return what `_counts` gives for a tensor that no Python code holds, if that can be told."""
    samples = {index: torch.empty(1, device="cpu") for index in range(3)}
    _holders = samples[1].view(1), samples[2]
    unheld, in_native_code, in_python = _counts(samples)
    if unheld == in_native_code == in_python - 1:
        return unheld
    return None
