"""Unit tangents for some input tensors, and the Jacobians that the outputs' tangents then are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from diffparams._loops.forward_mode.tangents import Tangents


class TangentBasis:
    """One direction for each element of the `tensors` at `indices`.

    Args:
        mapped: Whether the tangents have an axis for the directions. One direction needs none.

    Attributes:
        count: The number of directions.
    """

    def __init__(self, tensors: Sequence[Tensor], indices: Iterable[int], *, mapped: bool) -> None:
        self._tensors = tensors
        self._starts: dict[int, int] = {}
        self.mapped = mapped
        self.count = 0
        for index in indices:
            self._starts[index] = self.count
            self.count += tensors[index].numel()

    @property
    def nbytes(self) -> int:
        """The size of the tensors that have directions."""
        tensors = [self._tensors[index] for index in self._starts]
        return sum(tensor.numel() * tensor.itemsize for tensor in tensors)

    def unit_tangents(self) -> Tangents:
        """Return the rows of the identity matrix, cut into the shapes of the tensors."""
        tangents: Tangents = [None] * len(self._tensors)
        for index, start in self._starts.items():
            tensor = self._tensors[index]
            if self.mapped:
                shape = (self.count, tensor.numel())
                rows = torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)
                rows.diagonal(-start).fill_(1)
                tangents[index] = rows.view(self.count, *tensor.shape)
            else:
                tangents[index] = torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return tangents

    def jacobians(self, output: Tensor, tangent: Tensor | None) -> list[Tensor | None]:
        """Return the derivatives of `output` by each tensor, from its `tangent` in this basis.

        Each has the shape `output.shape + tensor.shape`, or is None if the tensor has no direction.
        """
        blocks: list[Tensor | None] = [None] * len(self._tensors)
        for index, start in self._starts.items():
            tensor = self._tensors[index]
            shape = output.shape + tensor.shape
            if tangent is None or tensor.numel() == 0:
                block = output.new_zeros(shape)
            elif self.mapped:
                block = tangent.narrow(0, start, tensor.numel()).movedim(0, -1).reshape(shape)
            else:
                block = tangent.reshape(shape)
            blocks[index] = block.contiguous()
        return blocks
