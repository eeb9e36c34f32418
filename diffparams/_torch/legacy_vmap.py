"""The older `vmap`, by which `is_grads_batched` and `vectorize` map a backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from diffparams._torch import functorch

_LEVELS = 64


def _is_mapped(tensor: Tensor | None) -> bool:
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)


def level_of(tensors: Sequence[Tensor | None]) -> int | None:
    """Return the one level that maps some of these, or None if there is none or several."""
    if not functorch.in_legacy_vmap() or not any(map(_is_mapped, tensors)):
        return None
    # The count of levels is per thread, and a device's backward thread does not have it.
    for level in range(1, _LEVELS):
        plain, _ = unwrapped(tensors, level)
        if not any(map(_is_mapped, plain)):
            return level
    return None


def unwrapped(
    tensors: Sequence[Tensor | None], level: int
) -> tuple[list[Tensor | None], list[int | None]]:
    """Return the tensors with their mapped axis first, and for each that axis: 0 or None."""
    plain: list[Tensor | None] = []
    axes: list[int | None] = []
    for tensor in tensors:
        if tensor is not None and _is_mapped(tensor):
            plain.append(torch._remove_batch_dim(tensor, level, 1, 0))
            axes.append(0)
        else:
            plain.append(tensor)
            axes.append(None)
    return plain, axes


def wrapped(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Leave its mode, which refuses every random op."""
    key = functorch.legacy_vmap_key()
    torch._C._dispatch_tls_set_dispatch_key_included(key, False)
    try:
        yield
    finally:
        torch._C._dispatch_tls_set_dispatch_key_included(key, True)
