"""Memory for a result of clients times parameters."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from diffparams._torch import functorch
from diffparams._utils import scope
from diffparams._utils.memory import HUGE, on_huge_pages, total


def check_fits(count: int, templates: Sequence[Tensor], what: str, way_out: str) -> None:
    """Refuse `count` copies of `likes`, if the device could never hold them."""
    needed, device = count * sum(like.nbytes for like in templates), templates[0].device
    if needed > total(device):
        numbers = sum(like.numel() for like in templates)
        raise MemoryError(
            f"The {what} of {count:,} clients x {numbers:,} parameters would take "
            f"{needed / 1e9:,.1f} GB, but {device} has {total(device) / 1e9:,.1f} GB. {way_out}"
        )


def check_room(needed: int, device: torch.device, what: str) -> None:
    """Refuse a job whose bookkeeping alone the device could never hold."""
    if needed > total(device):
        raise MemoryError(
            f"It would take at least {needed / 1e9:,.1f} GB to hold the results of {what}, but "
            f"{device} has {total(device) / 1e9:,.1f} GB. Split the job into several calls."
        )


def allocate(count: int, templates: Sequence[Tensor]) -> list[Tensor]:
    """An empty `[count, *like.shape]` for each of `likes`: views of one matrix, if one dtype."""
    first = templates[0]
    if any(like.dtype != first.dtype for like in templates):
        return [like.new_empty(count, *like.shape) for like in templates]
    width, shapes = sum(like.numel() for like in templates), [like.shape for like in templates]
    if first.is_cpu and count * width * first.itemsize >= HUGE:
        return columns(on_huge_pages((count, width), (width, 1), first.dtype), shapes)
    return columns(first.new_empty(count, width), shapes)


def columns(flat: Tensor, shapes: Iterable[torch.Size]) -> list[Tensor]:
    """Views of a contiguous matrix with a row per client; the inverse of `joined`."""
    views, start, (count, width) = [], flat.storage_offset(), flat.shape
    for shape in shapes:
        views.append(flat.as_strided((count, *shape), (width, *_strides(shape)), start))
        start += shape.numel()
    return views


@functools.lru_cache(maxsize=1024)
def _strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(shape[axis + 1 :].numel() for axis in range(len(shape)))


def joined(grads: Sequence[Tensor]) -> Tensor | None:
    """The matrix whose `columns` are `grads`, if there is one and it needs no graph."""
    first = grads[0]
    if not scope.is_eager() or any(grad.requires_grad for grad in grads):
        return None
    sizes = [math.prod(grad.shape[1:]) for grad in grads]
    width, at, storage = sum(sizes), first.storage_offset(), functorch.storage_id(first)
    for grad, size in zip(grads, sizes, strict=True):
        in_place = (functorch.storage_id(grad), grad.storage_offset()) == (storage, at)
        strided = len(grad) == 1 or grad.stride(0) == width
        if not (in_place and strided and grad.dtype == first.dtype and grad[:1].is_contiguous()):
            return None
        at += size
    return first.as_strided((len(first), width), (width, 1))
