"""Which entries of the parameters make up each Kronecker-factored block of a Fisher matrix.

A block is `A (x) G`. For a weight that maps inputs `a` to outputs with the gradients `g`, `A` is
the mean of `a a'` and `G` that of `g g'`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class KroneckerFactors(NamedTuple):
    """`A` and `G`, each of shape `[groups, n, n]`, or `[groups, n]` if it is kept diagonal."""

    inputs: Tensor
    grads: Tensor


def diagonal(factor: Tensor) -> Tensor:
    """Return the diagonal of a factor, of shape `[groups, n]`."""
    if factor.ndim == 2:
        return factor
    return factor.diagonal(dim1=1, dim2=2)


class BlockLayout(NamedTuple):
    """How the rows `start:stop` of a parameter make `groups` matrices from inputs to outputs.

    The names of its fields are keys of `KFAC.state_dict()`.

    Attributes:
        weight: The name of the parameter.
        transposed: Whether the rows stand for inputs.
        lookup: Whether the inputs are one-hot, so that `A` is diagonal.
        bias: The name of a parameter that is one more column of the matrices, for an input of 1.
        bias_start: The first entry of `bias` that belongs to this block.
    """

    weight: str
    start: int
    stop: int
    groups: int
    transposed: bool
    lookup: bool
    bias: str | None = None
    bias_start: int = 0

    def without_bias(self) -> BlockLayout:
        """Return the layout of the weight's rows only."""
        return self._replace(bias=None, bias_start=0)

    def overlaps(self, other: BlockLayout) -> bool:
        """Return whether the two have a row of a weight in common."""
        return self.weight == other.weight and self.start < other.stop and other.start < self.stop

    def shares_bias(self, other: BlockLayout) -> bool:
        """Return whether the two may have an entry of a bias in common."""
        if self.bias is None or self.bias != other.bias:
            return False
        return self.weight != other.weight or self.bias_start == other.bias_start

    def factor_shapes(self, weight_shape: torch.Size, max_size: int) -> list[tuple[int, ...]]:
        """Return the shapes of `A` and `G`. A factor of an order above `max_size` is diagonal."""
        rows = (self.stop - self.start) // self.groups
        columns = weight_shape[1:].numel()
        if self.transposed:
            inputs = rows
            outputs = columns
        else:
            inputs = columns
            outputs = rows
        if self.bias is not None:
            inputs += 1

        def shape(size: int, *, is_diagonal: bool) -> tuple[int, ...]:
            if is_diagonal or size > max_size:
                return self.groups, size
            return self.groups, size, size

        return [shape(inputs, is_diagonal=self.lookup), shape(outputs, is_diagonal=False)]

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the block's entries of `weight` and `bias`, as `[groups, outputs, inputs]`."""
        rows = weight[self.start : self.stop]
        matrix = rows.reshape(self.groups, -1, weight.shape[1:].numel())
        if self.transposed:
            matrix = matrix.mT
        if bias is None:
            return matrix
        column = self._bias_entries(bias, matrix).reshape(self.groups, -1, 1)
        return torch.cat([matrix, column], dim=2)

    def write(self, matrix: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """Copy `matrix` into the block's entries of `weight` and `bias`."""
        if bias is not None:
            self._bias_entries(bias, matrix).copy_(matrix[..., -1].flatten())
            matrix = matrix[..., :-1]
        if self.transposed:
            matrix = matrix.mT
        rows = weight[self.start : self.stop]
        rows.copy_(matrix.reshape(rows.shape))

    def _bias_entries(self, bias: Tensor, matrix: Tensor) -> Tensor:
        outputs = self.groups * matrix.shape[1]
        return bias[self.bias_start : self.bias_start + outputs]


class BlockPartition:
    """The blocks of the uses so far. They never overlap: the first use decides."""

    def __init__(self, layouts: Iterable[BlockLayout] = ()) -> None:
        self._by_weight: dict[str, list[BlockLayout]] = {}
        for layout in layouts:
            self._by_weight.setdefault(layout.weight, []).append(layout)

    def block_for(self, layout: BlockLayout) -> BlockLayout | None:
        """Return the block to which a use of this `layout` adds, and make it if it is new.

        The result is None if the use's rows already belong to another kind of map.
        """
        for block in self._by_weight.get(layout.weight, ()):
            if block.overlaps(layout):
                if block.without_bias() != layout.without_bias():
                    return None
                return block

        known = (block for blocks in self._by_weight.values() for block in blocks)
        if any(map(layout.shares_bias, known)):
            layout = layout.without_bias()
        self._by_weight.setdefault(layout.weight, []).append(layout)
        return layout

    def covered_rows(self, weight: str) -> int:
        """Return how many rows of the parameter named `weight` are in blocks."""
        return sum(block.stop - block.start for block in self._by_weight.get(weight, ()))
