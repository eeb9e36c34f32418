"""Where a sketch puts each entry of a parameter. The map is a stored format, and never changes.

A parameter is a matrix whose rows are its axis 0; a vector or a scalar is one row. The entry `i, j`
is added to the place `(rows[i] + columns[j]) % size`, with the product of their signs. That is the
tensor sketch of Pham and Pagh (2013), in which an outer product is a circular convolution.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ENTRIES = 2**20
"""The places of so many entries exist at a time."""


class Axis(NamedTuple):
    """A place and a sign for each index."""

    places: Tensor
    signs: Tensor

    def hashed(self, vectors: Tensor, size: int) -> Tensor:
        """The count sketch of the last axis."""
        zeros = vectors.new_zeros(*vectors.shape[:-1], size)
        return zeros.scatter_add(-1, self.places.expand_as(vectors), vectors * self.signs)


class Hashes(NamedTuple):
    """One parameter's part of the map."""

    rows: Axis
    columns: Axis
    size: int

    def of_rows(self, values: Tensor, ids: Tensor | slice, *, signed: bool = False) -> Tensor:
        """`[count, size]`, for the rows `ids` with the `values`, `[count, rows, columns]`.

        If they are `signed`, the values have their signs already.
        """
        rows, columns, size = self
        places = (rows.places[ids][..., None] + columns.places).flatten(-2)
        values = values if signed else values * (rows.signs[ids][..., None] * columns.signs)
        # Twice the room spares a remainder for each entry.
        zeros = values.new_zeros(count := len(values), 2 * size)
        found = zeros.scatter_add(1, places.expand(count, -1), values.flatten(1))
        return found.view(count, 2, size).sum(1)

    def bands(self, count: int) -> Iterator[slice]:
        """The rows, of which so many gradients are to be held a few at a time."""
        step = max(1, _ENTRIES // max(1, count * len(self.columns.places)))
        return (slice(at, at + step) for at in range(0, max(1, len(self.rows.places)), step))

    def of_whole(self, values: Tensor) -> Tensor:
        """`[count, size]`, from `[count, *shape]`."""
        values = values.reshape(len(values), len(self.rows.places), len(self.columns.places))
        parts = (self.of_rows(values[:, band], band) for band in self.bands(len(values)))
        return functools.reduce(torch.add, parts)


def hashes(size: int, seed: int, name: str, shape: torch.Size, device: torch.device) -> Hashes:
    """They come from SHAKE-128, which no release of torch or NumPy can change."""

    def axis(label: str, length: int) -> Axis:
        stream = hashlib.shake_128(f"{seed} {label} {name}".encode()).digest(8 * length)
        words = np.frombuffer(stream, "<u8")
        places = ((words >> np.uint64(1)) % np.uint64(size)).astype(np.int64)
        signs = 1 - 2 * (words & np.uint64(1)).astype(np.float32)
        return Axis(*(torch.from_numpy(table).to(device) for table in (places, signs)))

    height, width = (shape[0], shape[1:].numel()) if len(shape) > 1 else (1, shape.numel())
    return Hashes(axis("rows", height), axis("columns", width), size)
