"""The gradient of picking one entry per row, as a cross-entropy does, without a call into torch."""

from __future__ import annotations

from types import NotImplementedType

import torch
from torch import Tensor


def _scatter_add(
    base: Tensor, dim: int, index: Tensor, values: Tensor
) -> Tensor | NotImplementedType:
    if base.ndim == 0 or not base.is_floating_point():
        return NotImplemented
    dim %= base.ndim
    one_per_row = (*base.shape[:dim], 1, *base.shape[dim + 1 :])
    if index.shape != one_per_row or values.shape != one_per_row:
        return NotImplemented

    later_axes = [1] * (base.ndim - dim - 1)
    positions = torch.arange(base.shape[dim], device=base.device).view(-1, *later_axes)
    return torch.where(positions == index, base + values, base)


BACKWARD_DECOMPOSITIONS = {torch.ops.aten.scatter_add.default: _scatter_add}
"""These check no index, because the forward pass has done that."""
