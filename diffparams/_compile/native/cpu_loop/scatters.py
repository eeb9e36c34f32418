"""The gradient of picking one entry per row, as a cross-entropy does, without a call into torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _scatter_add(base: Tensor, dim: int, index: Tensor, values: Tensor) -> Any:
    dim, shape = dim % max(base.ndim, 1), list(base.shape)
    one_each = base.ndim and list(index.shape) == [*shape[:dim], 1, *shape[dim + 1 :]]
    if not (one_each and values.shape == index.shape and base.is_floating_point()):
        return NotImplemented
    places = torch.arange(shape[dim], device=base.device).view(-1, *[1] * (base.ndim - dim - 1))
    return torch.where(places == index, base + values, base)


BACKWARD_DECOMPOSITIONS = {torch.ops.aten.scatter_add.default: _scatter_add}
"""They check no index, which the forward pass has done."""
