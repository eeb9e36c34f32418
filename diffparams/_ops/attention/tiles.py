"""Cut attention's scores into tiles: some heads, some queries, and the keys that those may see."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor


class Layout(enum.Enum):
    """What a tensor's last two axes run over. Those before are the query's, or have length 1."""

    PER_QUERY = enum.auto()
    """A row for each query, as in the query and the output."""
    PER_KEY = enum.auto()
    """A row for each key, as in the key and the value."""
    PER_SCORE = enum.auto()
    """A row for each query and a column for each key, as in the mask."""


class TileSize(NamedTuple):
    """About how many queries, and how many scores over all its heads, a tile has."""

    queries: int
    scores: int


class Tile(NamedTuple):
    """A block of the scores. `batch` has a slice for each axis before the last two."""

    batch: tuple[slice, ...]
    queries: slice
    keys: slice

    def view(self, tensor: Tensor, layout: Layout) -> Tensor:
        """Return the part of `tensor` that belongs to the tile."""
        if layout is Layout.PER_QUERY:
            slices = [*self.batch, self.queries]
        elif layout is Layout.PER_KEY:
            slices = [*self.batch, self.keys]
        else:
            slices = [*self.batch, self.queries, self.keys]
        pairs = zip(slices, tensor.shape, strict=False)
        return tensor[tuple(slice(None) if size == 1 else part for part, size in pairs)]


def tiles(query: Tensor, key: Tensor, size: TileSize, *, is_causal: bool) -> Iterator[Tile]:
    """Yield tiles that together hold each score once, apart from some that `is_causal` hides."""
    *batch_shape, length, _ = query.shape
    for start in range(0, length, size.queries):
        stop = min(start + size.queries, length)
        key_count = key.shape[-2]
        if is_causal:
            key_count = min(stop, key_count)
        head_count = size.scores // ((stop - start) * key_count)
        for batch in _blocks(batch_shape, head_count):
            yield Tile(batch=batch, queries=slice(start, stop), keys=slice(0, key_count))


def _blocks(shape: Sequence[int], capacity: int) -> Iterator[tuple[slice, ...]]:
    """Cut `shape` into blocks of at most `capacity` entries, but at least one."""
    slices_by_axis: list[list[slice]] = []
    for size in reversed(shape):
        width = max(1, min(size, capacity))
        slices_by_axis.insert(0, [slice(start, start + width) for start in range(0, size, width)])
        capacity //= size
    return itertools.product(*slices_by_axis)
