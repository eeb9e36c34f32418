"""The sums of `a a^T` and `g g^T` over the rows of a weight's uses."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.uses import Convolution, Linear, Lookup

_PATCH_ELEMENTS = 2**24
"""A convolution's patches are many times its input, so they are made this many at a time."""


class Moments:
    """Adds up the uses of one block between two steps, in memory that does not grow.

    Args:
        shape: That of the weight, or of its rows in this block.
        joined: Whether the inputs get one more column, for the bias.
        largest: A factor of a higher order is kept diagonal.
    """

    def __init__(self, shape: torch.Size, joined: bool, largest: int) -> None:
        self._shape, self._joined, self._largest = shape, joined, largest
        self.sums: list[Tensor] = []
        self.rows: Any = 0
        self.token = object()
        """Stands for these moments without keeping them alive."""
        self.terms = 0
        """How many terms the loss is the mean of."""

    def add(
        self,
        op: Linear | Convolution | Lookup,
        input: Tensor,
        grad: Tensor,
        biased: bool,
        real: Tensor | None = None,
    ) -> None:
        """Take in a use, with the gradient by its output. Only the `real` rows count."""
        grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
        if isinstance(op, Lookup):
            self._add_lookup(input.flatten().long(), grad.reshape(1, -1, self._shape[1]), op, real)
            return
        for a, g in self._matrices(op, input.to(grad.dtype), grad):
            if self._joined:
                a = F.pad(a, (0, 1), value=float(biased))
            if real is not None:
                a, g = (rows.masked_fill(~real[:, None], 0) for rows in (a, g))
            self._accumulate(
                self._square(a), self._square(g), a.shape[1] if real is None else real.sum()
            )

    def factors(self, sampled: bool) -> tuple[Tensor, Tensor]:
        """`(A, G)`. The gradients of a mean are those of its terms, divided by their number."""
        a, g = self.sums
        return a / self.rows, g / self.terms if sampled else g * self.terms

    def _add_lookup(self, ids: Tensor, grad: Tensor, op: Lookup, real: Tensor | None) -> None:
        """A lookup is a linear map of one-hot inputs, so its `A` is exactly diagonal."""
        present = grad.new_ones(len(ids)) if real is None else real.to(grad.dtype)
        rows = len(ids) if real is None else real.sum()
        if op.padding_idx is not None:
            present = present * (ids != op.padding_idx % self._shape[0])
        counts = grad.new_zeros(self._shape[0]).index_add_(0, ids, present)
        self._accumulate(counts[None], self._square(grad * present[:, None]), rows)

    def _matrices(
        self, op: Linear | Convolution, input: Tensor, grad: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and output gradients, each of shape `[groups, rows, features]`."""
        if isinstance(op, Linear):
            yield input.reshape(1, -1, input.shape[-1]), grad.reshape(1, -1, grad.shape[-1])
            return
        grad = grad if grad.ndim == input.ndim else grad[None]
        # A transposed convolution is a convolution's backward pass: the two sides change roles.
        image, pixels = (grad, input) if op.transposed else (input, grad)
        each = pixels.shape[2:].numel() * self._shape[1:].numel() * op.groups
        size = max(1, _PATCH_ELEMENTS // each)
        for images, targets in zip(image.split(size), pixels.split(size), strict=True):
            patches = _patches(images, op, self._shape[2:], targets.shape[2:])
            pair = _grouped(patches, op.groups), _grouped(targets.movedim(1, -1), op.groups)
            yield (pair[1], pair[0]) if op.transposed else pair

    def _square(self, rows: Tensor) -> Tensor:
        return rows.square().sum(1) if rows.shape[2] > self._largest else rows.mT @ rows

    def _accumulate(self, a: Tensor, g: Tensor, rows: int | Tensor) -> None:
        self.sums = [a.add_(self.sums[0]), g.add_(self.sums[1])] if self.sums else [a, g]
        self.rows += rows


def _patches(images: Tensor, op: Convolution, kernel: torch.Size, places: torch.Size) -> Tensor:
    """Shape `[batch, *places, channels * kernel elements]`; `F.unfold` takes only two axes."""
    windows = F.pad(images, [side for width in reversed(op.padding) for side in (width, width)])
    for axis, (size, stride, gap, count) in enumerate(
        zip(kernel, op.stride, op.dilation, places, strict=True), 2
    ):
        windows = windows.unfold(axis, (size - 1) * gap + 1, stride).narrow(axis, 0, count)
        windows = windows[..., ::gap]
    return windows.movedim(1, 1 + len(kernel)).flatten(1 + len(kernel))


def _grouped(rows: Tensor, groups: int) -> Tensor:
    return rows.reshape(-1, groups, rows.shape[-1] // groups).transpose(0, 1)
