"""Find the tensors that share memory."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from diffparams._torch import engine, functorch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_checksums = WeakIdKeyDictionary()
"""For each tensor, its count of writes when it was last summed, and that checksum."""


def overlapping(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Return the pairs of indices at which a write to one tensor would change the other."""
    if functorch.transforms_active():
        return []
    indices_by_storage = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        if _has_plain_memory(tensor):
            indices_by_storage[functorch.storage_id(tensor)].append(index)

    pairs = []
    for indices in indices_by_storage.values():
        for first, second in itertools.combinations(indices, 2):
            if _overlap(tensors[first], tensors[second]):
                pairs.append((first, second))
    return pairs


def copy_if_shared(tensors: Iterable[Tensor], others: Iterable[Tensor]) -> list[Tensor]:
    """Return `tensors`, with a copy in place of each that has the storage of one of `others`."""
    storages = set(map(functorch.storage_id, others))
    separate = []
    for tensor in tensors:
        if functorch.storage_id(tensor) in storages:
            tensor = tensor.clone()
        separate.append(tensor)
    return separate


def compact(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy of it if its storage holds more than its own entries."""
    if functorch.transforms_active() or not _has_plain_memory(tensor):
        return tensor
    if tensor.untyped_storage().nbytes() > tensor.numel() * tensor.itemsize:
        return tensor.detach().clone()
    return tensor


def writable(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy of it if it is expanded, and so cannot be written to."""
    if tensor.layout == torch.strided and 0 in tensor.stride():
        return tensor.contiguous()
    return tensor


def are_aliases(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have the same entries in memory, as `detach` gives them."""
    if first is second:
        return True
    same_storage = functorch.storage_id(first) == functorch.storage_id(second)
    return same_storage and first.shape == second.shape


def checksum(tensor: Tensor) -> Tensor | None:
    """Return the sum of the entries' bits, if they can be read. It is kept until the next write."""
    if not _has_plain_memory(tensor) or tensor.itemsize not in _INTEGERS:
        return None
    version, total = _checksums.get(tensor, (None, None))
    if version != engine.version(tensor):
        with functorch.aside():
            total = tensor.detach().view(_INTEGERS[tensor.itemsize]).sum()
        _checksums[tensor] = engine.version(tensor), total
    return total


def has_checksum(tensor: Tensor, expected: Tensor) -> bool:
    """Return whether the entries of `tensor` still have the `expected` checksum."""
    total = checksum(tensor)
    with functorch.aside():
        return total is not None and torch.equal(total, expected.to(total.device))


def _has_plain_memory(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter)
    return is_plain and tensor.layout == torch.strided and not tensor.is_meta


def _byte_range(tensor: Tensor) -> range:
    """Return the bytes of its storage from a tensor's first entry to its last."""
    first = int(tensor.storage_offset())
    last = first
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors of one storage have an entry in common."""
    if first.numel() == 0 or second.numel() == 0:
        return False
    first_bytes = _byte_range(first)
    second_bytes = _byte_range(second)
    if first_bytes.start >= second_bytes.stop or second_bytes.start >= first_bytes.stop:
        return False
    if first.itemsize != second.itemsize or (first.is_contiguous() and second.is_contiguous()):
        return True

    # The columns of one matrix interleave and yet do not meet, so mark the entries one by one.
    length = max(first_bytes.stop, second_bytes.stop) // first.itemsize
    in_first = torch.zeros(length, dtype=torch.bool, device="cpu")
    in_first.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    in_both = in_first.as_strided(second.shape, second.stride(), second.storage_offset())
    return bool(in_both.any())
