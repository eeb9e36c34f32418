"""`grid_sample` from `gather`: it has no `jvp` and, before torch 2.13, no second derivative."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from types import NotImplementedType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._utils.numerics import widen

_MODES_BY_RANK = {2: ("bilinear", "nearest", "bicubic"), 3: ("bilinear", "nearest")}
_PADDING_MODES = ("zeros", "border", "reflection")


class _Neighbour(NamedTuple):
    """For each point, a pixel that contributes to it, and with which weight."""

    pixel: Tensor
    weight: Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ImageAxis:
    """One spatial axis of the image, with `grid_sample`'s options."""

    size: int
    mode: str
    padding_mode: str
    align_corners: bool

    def neighbours(self, coordinates: Tensor) -> list[_Neighbour]:
        """Return the pixels that contribute to points whose `coordinates` run from -1 to 1."""
        if self.align_corners:
            positions = (coordinates + 1) / 2 * (self.size - 1)
        else:
            positions = ((coordinates + 1) * self.size - 1) / 2
        if self.mode != "bicubic":
            positions = self._padded(positions)
        floor = positions.detach().floor()
        fraction = positions - floor

        if self.mode == "nearest":
            # The weight stays in the graph, so that the grid gets a gradient of zero.
            return [self._neighbour(positions.detach().round(), fraction * 0 + 1)]
        if self.mode == "bilinear":
            return [self._neighbour(floor, 1 - fraction), self._neighbour(floor + 1, fraction)]
        return [
            self._neighbour(self._padded(floor - 1), _far_cubic(fraction + 1)),
            self._neighbour(self._padded(floor), _near_cubic(fraction)),
            self._neighbour(self._padded(floor + 1), _near_cubic(1 - fraction)),
            self._neighbour(self._padded(floor + 2), _far_cubic(2 - fraction)),
        ]

    def _neighbour(self, pixel: Tensor, weight: Tensor) -> _Neighbour:
        is_inside = (pixel >= 0) & (pixel < self.size)
        return _Neighbour(pixel=pixel.long().clamp(0, self.size - 1), weight=weight * is_inside)

    def _padded(self, positions: Tensor) -> Tensor:
        """Bring positions into the image as the padding mode says."""
        if self.padding_mode == "zeros":
            return positions
        if self.padding_mode == "reflection":
            positions = self._reflected(positions)
        # The kernel's gradient is zero on the border itself, where `clamp`'s is one.
        is_interior = (positions > 0) & (positions < self.size - 1)
        return torch.where(is_interior, positions, positions.detach().clamp(0, self.size - 1))

    def _reflected(self, positions: Tensor) -> Tensor:
        if self.align_corners:
            low = 0.0
            span = self.size - 1
        else:
            low = -0.5
            span = self.size
        if span == 0:
            return positions * 0
        within_period = (positions - low).abs() % (2 * span)
        return low + span - (within_period - span).abs()


def _near_cubic(distance: Tensor) -> Tensor:
    """Return Keys' kernel with a = -3/4, for a distance below one."""
    return (1.25 * distance - 2.25) * distance * distance + 1


def _far_cubic(distance: Tensor) -> Tensor:
    """Return Keys' kernel with a = -3/4, for a distance between one and two."""
    return ((-0.75 * distance + 3.75) * distance - 6) * distance + 3


@rewrites(F.grid_sample)
def _grid_sample(
    rewrite_mode: Rewrites,
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor | NotImplementedType:
    sizes = input.shape[2:]
    is_known = mode in _MODES_BY_RANK.get(len(sizes), ()) and padding_mode in _PADDING_MODES
    if not (rewrite_mode.beyond_one_backward and is_known):
        return NotImplemented
    if grid.ndim != input.ndim or grid.shape[-1] != len(sizes) or len(grid) != len(input):
        return NotImplemented

    points = widen(grid.flatten(1, -2))
    neighbours_by_axis = []
    # The grid names the axes from the last to the first.
    for coordinates, size in zip(reversed(points.unbind(-1)), sizes, strict=True):
        axis = _ImageAxis(
            size=size, mode=mode, padding_mode=padding_mode, align_corners=bool(align_corners)
        )
        neighbours_by_axis.append(axis.neighbours(coordinates))

    pixels = input.flatten(2)
    first, *others = itertools.product(*neighbours_by_axis)
    total = _contribution(pixels, sizes, first)
    for corner in others:
        total = total + _contribution(pixels, sizes, corner)
    return total.reshape(*input.shape[:2], *grid.shape[1:-1]).to(input.dtype)


def _contribution(pixels: Tensor, sizes: Sequence[int], corner: Sequence[_Neighbour]) -> Tensor:
    """Return what one choice of a neighbour along each axis adds to each point."""
    index, weight = corner[0]
    for neighbour, size in zip(corner[1:], sizes[1:], strict=True):
        index = index * size + neighbour.pixel
        weight = weight * neighbour.weight
    values = pixels.gather(2, index[:, None].expand(-1, pixels.shape[1], -1))
    return values * weight[:, None]
