"""Attention's scores in tiles: some heads, some queries, and the keys that those may see."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor


class Axes(enum.Enum):
    """What a tensor's last two axes run over. Those before are the query's, or have length 1."""

    QUERIES = enum.auto()
    KEYS = enum.auto()
    SCORES = enum.auto()


class Tile(NamedTuple):
    leading: tuple[slice, ...]
    queries: slice
    keys: slice

    def of(self, tensor: Any, axes: Axes) -> Any:
        """The tile's part of a tensor, or None for None."""
        if tensor is None:
            return None
        last = self[1:] if axes is Axes.SCORES else [self[1 if axes is Axes.QUERIES else 2]]
        cuts = zip((*self.leading, *last), tensor.shape, strict=False)
        return tensor[tuple(slice(None) if size == 1 else cut for cut, size in cuts)]


def tiles(query: Tensor, key: Tensor, causal: bool, queries: int, scores: int) -> Iterator[Tile]:
    """Tiles of about so many queries and scores, which hold once each score that counts."""
    *leading, length, _ = query.shape
    for start in range(0, length, queries):
        stop = min(start + queries, length)
        keys = min(stop, key.shape[-2]) if causal else key.shape[-2]
        room, cuts = scores // ((stop - start) * keys), []
        for size in reversed(leading):
            width = max(1, min(size, room))
            cuts.append([slice(at, at + width) for at in range(0, size, width)])
            room //= size
        for cut in itertools.product(*reversed(cuts)):
            yield Tile(cut, slice(start, stop), slice(0, keys))
