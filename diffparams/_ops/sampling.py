"""`grid_sample` from `gather`: it has no `jvp` and, before torch 2.13, no second derivative."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites


def _padded(at: Tensor, size: int, padding: str, align_corners: bool) -> Tensor:
    """Bring pixel coordinates into the image as `padding` says."""
    if padding == "reflection":
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        at = low + span - ((at - low).abs() % (2 * span) - span).abs() if span else at * 0
    if padding == "zeros":
        return at
    # The kernel's gradient is zero on the border itself, where `clamp`'s is one.
    return torch.where((at > 0) & (at < size - 1), at, at.detach().clamp(0, size - 1))


def _cubic(distance: Tensor, near: bool) -> Tensor:
    """Keys' kernel with a = -3/4, for a distance below one or between one and two."""
    if near:
        return (1.25 * distance - 2.25) * distance * distance + 1
    return ((-0.75 * distance + 3.75) * distance - 6) * distance + 3


def _neighbours(
    where: Tensor, size: int, kind: str, padding: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the index and the weight of each pixel that contributes."""
    at = (where + 1) / 2 * (size - 1) if align_corners else ((where + 1) * size - 1) / 2
    if kind != "bicubic":
        at = _padded(at, size, padding, align_corners)
    floor = at.detach().floor()
    past = at - floor
    if kind == "nearest":
        pixels = [(at.detach().round(), past * 0 + 1)]
    elif kind == "bilinear":
        pixels = [(floor, 1 - past), (floor + 1, past)]
    else:
        distances = {-1: past + 1, 0: past, 1: 1 - past, 2: 2 - past}
        pixels = [
            (_padded(floor + k, size, padding, align_corners), _cubic(distance, k in (0, 1)))
            for k, distance in distances.items()
        ]
    return [(i.long().clamp(0, size - 1), w * ((i >= 0) & (i < size))) for i, w in pixels]


@rewrites(F.grid_sample)
def _grid_sample(
    rewriter: Rewrites,
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Any:
    sizes = input.shape[2:]
    fits = len(sizes) in (2, 3) and grid.ndim == input.ndim and grid.shape[-1] == len(sizes)
    known = mode in ("bilinear", "nearest", "bicubic")[: 5 - len(sizes)]
    known &= padding_mode in ("zeros", "border", "reflection")
    if not (rewriter.exact and fits and known and len(grid) == len(input)):
        return NotImplemented
    points = grid.flatten(1, -2).to(torch.promote_types(grid.dtype, torch.float32))
    axes = [
        _neighbours(where, size, mode, padding_mode, bool(align_corners))
        for where, size in zip(points.unbind(-1)[::-1], sizes, strict=True)
    ]
    pixels, total = input.flatten(2), 0
    for corner in itertools.product(*axes):
        index: Any = sum(i * math.prod(sizes[axis + 1 :]) for axis, (i, _) in enumerate(corner))
        weight: Any = math.prod(weight for _, weight in corner)
        values = pixels.gather(2, index[:, None].expand(-1, input.shape[1], -1))
        total = total + values * weight[:, None]
    return total.reshape(*input.shape[:2], *grid.shape[1:-1]).to(input.dtype)  # type: ignore[attr-defined]
