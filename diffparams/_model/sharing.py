"""Which tensors share memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from diffparams._torch import functorch


def overlapping(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The pairs of indices at which a write to one tensor would change the other."""
    if functorch.transforms_active():
        return []
    groups: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta:
            groups.setdefault(functorch.storage_id(tensor), []).append(index)
    pairs = (pair for group in groups.values() for pair in itertools.combinations(group, 2))
    return [(a, b) for a, b in pairs if _overlap(tensors[a], tensors[b])]


def apart(tensors: Iterable[Tensor], others: Iterable[Tensor]) -> list[Tensor]:
    """The tensors, with a copy in place of each that has the storage of one of the `others`."""
    held = set(map(functorch.storage_id, others))
    return [t.clone() if functorch.storage_id(t) in held else t for t in tensors]


def _span(tensor: Tensor) -> tuple[int, int]:
    """Its first byte, and the one after its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset())
    return start * tensor.itemsize, (start + last + 1) * tensor.itemsize


def _overlap(a: Tensor, b: Tensor) -> bool:
    starts, stops = zip(_span(a), _span(b), strict=True)
    if max(starts) >= min(stops) or not (a.numel() and b.numel()):
        return False
    if a.itemsize != b.itemsize or (a.is_contiguous() and b.is_contiguous()):
        return True
    # Columns of one matrix interleave, and do not meet.
    taken = torch.zeros(max(stops) // a.itemsize, dtype=torch.bool, device="cpu")
    taken.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(taken.as_strided(b.shape, b.stride(), b.storage_offset()).any())
