"""The sums of `a a'` and `g g'` over the rows of a block's uses."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._curvature.layout import BlockLayout, KroneckerFactors
from diffparams._ops.uses import Convolution, Linear, Lookup, Op
from diffparams._utils.numerics import widen

_PATCH_ENTRIES = 2**24
"""A convolution's patches are many times its input, so they are made this many at a time."""


class Moments:
    """Adds up the uses of one block, in memory that does not grow.

    Args:
        weight_shape: The shape of the block's whole parameter.
        max_size: A factor of a higher order is kept diagonal.

    Attributes:
        row_count: How many rows have been added. With a mask it is a tensor, so that nothing
            waits for the device.
    """

    def __init__(self, layout: BlockLayout, weight_shape: torch.Size, max_size: int) -> None:
        self._layout = layout
        self._weight_shape = weight_shape
        self._max_size = max_size
        self._sums: KroneckerFactors | None = None
        self.row_count: int | Tensor = 0

    @property
    def sums(self) -> KroneckerFactors:
        """The sums over all rows so far, of which there must be some."""
        assert self._sums is not None
        return self._sums

    def add(
        self, op: Op, input: Tensor, grad: Tensor, *, adds_bias: bool, mask: Tensor | None = None
    ) -> None:
        """Take in one use.

        Args:
            grad: The gradient of the use's output.
            adds_bias: Whether this use added the block's bias, if the block has one.
            mask: Which rows count. By default all do.
        """
        grad = widen(grad)
        if isinstance(op, Lookup):
            self._add_lookup(op, input.flatten().long(), grad, mask)
            return

        for inputs, grads in self._rows(op, input.to(grad.dtype), grad):
            if self._layout.bias is not None:
                inputs = F.pad(inputs, (0, 1), value=1.0 if adds_bias else 0.0)
            if mask is None:
                self.row_count += inputs.shape[1]
            else:
                self.row_count += mask.sum()
                inputs = inputs.masked_fill(~mask[:, None], 0)
                grads = grads.masked_fill(~mask[:, None], 0)
            self._accumulate(self._outer_sum(inputs), self._outer_sum(grads))

    def _add_lookup(self, op: Lookup, ids: Tensor, grad: Tensor, mask: Tensor | None) -> None:
        """A lookup is a linear map of one-hot inputs, so its `A` is exactly diagonal."""
        height = self._layout.stop - self._layout.start
        if mask is None:
            self.row_count += len(ids)
            counts = grad.new_ones(len(ids))
        else:
            self.row_count += mask.sum()
            counts = mask.to(grad.dtype)
        if op.padding_idx is not None:
            counts = counts.masked_fill(ids == op.padding_idx % height, 0)

        inputs = grad.new_zeros(height).index_add_(0, ids, counts)
        grads = grad.reshape(1, -1, self._weight_shape[1]) * counts[:, None]
        self._accumulate(inputs[None], self._outer_sum(grads))

    def _rows(
        self, op: Linear | Convolution, input: Tensor, grad: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield inputs and output gradients, each of shape `[groups, rows, features]`."""
        if isinstance(op, Linear):
            yield input.reshape(1, -1, input.shape[-1]), grad.reshape(1, -1, grad.shape[-1])
        elif op.transposed:
            # It is a convolution's backward pass, so the two sides change roles.
            for patches, pixels in self._patches_and_pixels(op, images=grad, outputs=input):
                yield pixels, patches
        else:
            yield from self._patches_and_pixels(op, images=input, outputs=grad)

    def _patches_and_pixels(
        self, op: Convolution, *, images: Tensor, outputs: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each patch of `images` beside the pixel of `outputs` that it makes."""
        places = outputs.shape[2:]
        entries_per_image = places.numel() * self._weight_shape[1:].numel() * op.groups
        step = max(1, _PATCH_ENTRIES // entries_per_image)
        for some_images, some_outputs in zip(images.split(step), outputs.split(step), strict=True):
            patches = _patches(some_images, op, self._weight_shape[2:], places)
            pixels = some_outputs.movedim(1, -1)
            yield _by_group(patches, op.groups), _by_group(pixels, op.groups)

    def _outer_sum(self, rows: Tensor) -> Tensor:
        if rows.shape[2] > self._max_size:
            return rows.square().sum(1)
        return rows.mT @ rows

    def _accumulate(self, inputs: Tensor, grads: Tensor) -> None:
        if self._sums is not None:
            inputs.add_(self._sums.inputs)
            grads.add_(self._sums.grads)
        self._sums = KroneckerFactors(inputs=inputs, grads=grads)


def _patches(images: Tensor, op: Convolution, kernel: torch.Size, places: torch.Size) -> Tensor:
    """Return `[batch, *places, channels * kernel entries]`. `F.unfold` takes only two axes."""
    padding = [side for width in reversed(op.padding) for side in (width, width)]
    windows = F.pad(images, padding)
    for index, size in enumerate(kernel):
        axis = 2 + index
        gap = op.dilation[index]
        windows = windows.unfold(axis, (size - 1) * gap + 1, op.stride[index])
        windows = windows.narrow(axis, 0, places[index])[..., ::gap]
    channel_axis = 1 + len(kernel)
    return windows.movedim(1, channel_axis).flatten(channel_axis)


def _by_group(rows: Tensor, groups: int) -> Tensor:
    """Turn `[..., groups * features]` into `[groups, rows, features]`."""
    return rows.reshape(-1, groups, rows.shape[-1] // groups).transpose(0, 1)
