"""Where a sketch puts each entry of a parameter. The map is a stored format, and never changes.

A parameter is a matrix whose rows are its axis 0; a vector or a scalar is one row. The entry `i, j`
is added to the place `(rows[i] + columns[j]) % size`, with the product of their signs. That is the
tensor sketch of Pham and Pagh (2013), in which an outer product is a circular convolution.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffparams._ops import terms
from diffparams._utils import memory


class AxisHashes(NamedTuple):
    """A place and a sign for each index along one axis."""

    places: Tensor
    signs: Tensor

    def hashed(self, vectors: Tensor, size: int) -> Tensor:
        """Return the count sketch of the last axis of `vectors`, which then has this `size`."""
        zeros = vectors.new_zeros(*vectors.shape[:-1], size)
        return zeros.scatter_add(-1, self.places.expand_as(vectors), vectors * self.signs)


class Hashes(NamedTuple):
    """One parameter's part of the map into `size` places."""

    rows: AxisHashes
    columns: AxisHashes
    size: int

    def of_whole(self, values: Tensor) -> Tensor:
        """Return the sketches, `[count, size]`, of `values` of shape `[count, *shape]`."""
        count = len(values)
        matrices = values.reshape(count, len(self.rows.places), len(self.columns.places))
        first, *others = self.bands(count)
        total = self.of_rows(matrices[:, first], first)
        for band in others:
            total = total + self.of_rows(matrices[:, band], band)
        return total

    def of_rows(self, values: Tensor, ids: Tensor | slice, *, signed: bool = False) -> Tensor:
        """Return the sketches, `[count, size]`, of matrices that are zero but for some rows.

        Args:
            values: Those rows, `[count, rows, columns]`.
            ids: Their indices.
            signed: Whether `values` have been multiplied by their signs already.
        """
        count = len(values)
        if not signed:
            values = values * (self.rows.signs[ids][..., None] * self.columns.signs)
        places = (self.rows.places[ids][..., None] + self.columns.places).flatten(-2)
        # Twice the room spares a remainder for each entry.
        zeros = values.new_zeros(count, 2 * self.size)
        sums = zeros.scatter_add(1, places.expand(count, -1), values.flatten(1))
        return sums.view(count, 2, self.size).sum(1)

    def bands(self, count: int) -> list[slice]:
        """Cut the rows into at least one band, of a size that suits `count` gradients at once."""
        entries_per_row = max(1, count * len(self.columns.places))
        step = max(1, terms.block_entries(self.rows.places) // entries_per_row)
        height = max(1, len(self.rows.places))
        return [slice(start, start + step) for start in range(0, height, step)]


def hashes(size: int, seed: int, name: str, shape: torch.Size, device: torch.device) -> Hashes:
    """Return the map of the real parameter `name` of this `shape`."""
    if len(shape) > 1:
        height = shape[0]
        width = shape[1:].numel()
    else:
        height = 1
        width = shape.numel()
    return Hashes(
        rows=_hash_axis(f"{seed} rows {name}", height, size, device),
        columns=_hash_axis(f"{seed} columns {name}", width, size, device),
        size=size,
    )


def _hash_axis(label: str, length: int, size: int, device: torch.device) -> AxisHashes:
    """Draw the numbers from SHAKE-128, which no release of torch or NumPy can change."""
    stream = hashlib.shake_128(label.encode()).digest(8 * length)
    words = np.frombuffer(stream, "<u8")
    places = (words >> np.uint64(1)) % np.uint64(size)
    lowest_bits = words & np.uint64(1)
    signs = 1 - 2 * lowest_bits.astype(np.float32)
    return AxisHashes(
        places=memory.sent(torch.from_numpy(places.astype(np.int64)), device),
        signs=memory.sent(torch.from_numpy(signs), device),
    )
