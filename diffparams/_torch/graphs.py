"""Questions about autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node


def nodes(tensors: Iterable[Tensor], *, since: int = 0) -> Iterator[Any]:
    """Return the autograd nodes behind `tensors`, down to those numbered `since`."""
    start = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    if since == 0:
        return behind(start)
    return behind(start, stop_at=lambda node: node._sequence_nr() < since)


def behind(
    start: Iterable[Node], *, stop_at: Callable[[Node], bool] | None = None
) -> Iterator[Any]:
    """Yield these nodes and those behind them, without those to `stop_at` and beyond."""
    pending = list(dict.fromkeys(start))
    seen = set(pending)
    while pending:
        node = pending.pop()
        if stop_at is not None and stop_at(node):
            continue
        yield node
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)


def leaves(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Return the tensors whose `.grad` a backward pass from `tensors` would fill."""
    tensors = list(tensors)
    yield from (t for t in tensors if t.requires_grad and t.is_leaf)
    yield from (node.variable for node in nodes(tensors) if not node.next_functions)
