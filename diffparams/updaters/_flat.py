"""Small parameters as one vector, so that an accelerator launches a formula's kernels just once.

Unlike torch's `_foreach` ops, this works under `vmap` and with hyperparameters that are tensors.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from diffparams._utils import call_context
from diffparams._utils.numerics import records_derivatives
from diffparams.updaters import _lean

_MOST_ENTRIES = 2**20
"""The kernels of a larger parameter take longer to run than to launch."""
_MOST_JOINED_ENTRIES = 2**23
"""This bounds the formula's temporaries."""


def is_worth_joining(param: Tensor) -> bool:
    """Return whether copying `param` into a vector is cheaper than kernels of its own."""
    if param.is_cpu or param.layout != torch.strided or call_context.is_tracing():
        return False
    # In half precision, a vector of coefficients would promote the formula, as a scalar does not.
    if param.dtype not in (torch.float32, torch.float64):
        return False
    if records_derivatives():
        # The graph would hold the copies.
        return not _lean.is_worth_recomputing(param)
    return param.numel() <= _MOST_ENTRIES


def in_groups(names: Sequence[str], sizes: Sequence[int]) -> list[list[str]]:
    """Cut parameters of these sizes into groups of two or more that each fit in one vector."""
    groups: list[list[str]] = [[]]
    total = 0
    for name, size in zip(names, sizes, strict=True):
        total += size
        if total > _MOST_JOINED_ENTRIES:
            groups.append([])
            total = size
        groups[-1].append(name)
    return [group for group in groups if len(group) > 1]


class Layout:
    """Where tensors of these shapes lie in a vector."""

    def __init__(self, shapes: Sequence[torch.Size]) -> None:
        self._shapes = shapes
        self._sizes = [shape.numel() for shape in shapes]

    def join(self, tensors: Iterable[Tensor]) -> Tensor:
        """Return the vector that holds `tensors`."""
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def spread(self, numbers: Tensor) -> Tensor:
        """Return the vector that has `numbers[i]` at each entry of tensor `i`."""
        pairs = zip(numbers.unbind(), self._sizes, strict=True)
        return torch.cat([number.expand(size) for number, size in pairs])

    def split(self, vector: Tensor) -> list[Tensor]:
        """Return the tensors that `vector` holds, as views."""
        pairs = zip(vector.split(self._sizes), self._shapes, strict=True)
        return [piece.view(shape) for piece, shape in pairs]
