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
    """The one level that maps some of these; None if there is none, or several."""
    if not functorch.in_legacy_vmap() or not (mapped := list(filter(_is_mapped, tensors))):
        return None
    # The count of levels is per thread, and a device's backward thread does not have it.
    levels = (n for n in range(1, _LEVELS) if not any(map(_is_mapped, unwrapped(mapped, n)[0])))
    return next(levels, None)


def unwrapped(
    tensors: Sequence[Tensor | None], level: int
) -> tuple[list[Tensor | None], list[int | None]]:
    """With the mapped axis first where there is one; and for each tensor, 0 or None."""
    axes = [0 if _is_mapped(tensor) else None for tensor in tensors]
    pairs = zip(tensors, axes, strict=True)
    return [
        t if t is None or a is None else torch._remove_batch_dim(t, level, 1, 0) for t, a in pairs
    ], axes


def wrapped(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Leave its mode, which refuses every random op."""
    key = functorch.vmap_mode()
    torch._C._dispatch_tls_set_dispatch_key_included(key, False)
    try:
        yield
    finally:
        torch._C._dispatch_tls_set_dispatch_key_included(key, True)
