"""Take single samples out of the tensors that `vmap` maps over."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch._C import _functorch


def sample_at(tensor: Tensor, index: int) -> Tensor:
    """Return the value at `index` of every enclosing `vmap`, or at the last of a shorter one.

    The result is detached. Call this outside the transforms, as in `functorch.aside()`.
    """
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor.detach()
    inner = sample_at(_functorch.get_unwrapped(tensor), index)
    if not _functorch.is_batchedtensor(tensor):
        return inner
    axis = _functorch.maybe_get_bdim(tensor)
    return inner.select(axis, min(index, inner.shape[axis] - 1))


def sample_count() -> int:
    """Return how many samples the enclosing `vmap`s map over together, which is 1 outside them."""
    levels = torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters()
    vmap_level = torch._functorch.pyfunctorch.VmapInterpreter
    return math.prod(level.batch_size() for level in levels if isinstance(level, vmap_level))
