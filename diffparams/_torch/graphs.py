"""Questions about autograd's graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from diffparams._torch import engine


def nodes(tensors: Iterable[Tensor], *, since: int = 0) -> Iterator[Any]:
    """Return the autograd nodes behind `tensors`, down to those numbered `since`."""
    return behind([t.grad_fn for t in tensors if t.grad_fn is not None], since=since)


def behind(start: Iterable[Node], *, since: int = 0) -> Iterator[Any]:
    """Yield these nodes and those behind them, down to those numbered `since`."""
    pending = list(start)
    seen = set(pending)
    while pending:
        node = pending.pop()
        if engine.node_number(node) < since:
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
