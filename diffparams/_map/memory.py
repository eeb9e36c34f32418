"""Memory for a result of clients times parameters."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from diffparams._torch import functorch
from diffparams._utils import call_context
from diffparams._utils.memory import HUGE, on_huge_pages, total


def check_fits(count: int, templates: Sequence[Tensor], what: str, way_out: str) -> None:
    """Refuse `count` copies of `templates` if the device could never hold them.

    Args:
        what: What the message calls the copies, such as "gradients".
        way_out: The sentence with which the message ends.
    """
    needed = count * sum(template.nbytes for template in templates)
    device = templates[0].device
    if needed > total(device):
        numbers = sum(template.numel() for template in templates)
        raise MemoryError(
            f"The {what} of {count:,} clients x {numbers:,} parameters would take "
            f"{needed / 1e9:,.1f} GB, but {device} has {total(device) / 1e9:,.1f} GB. {way_out}"
        )


def check_room(needed: int, device: torch.device, what: str) -> None:
    """Refuse a job whose bookkeeping takes more bytes than the device could ever hold."""
    if needed > total(device):
        raise MemoryError(
            f"It would take at least {needed / 1e9:,.1f} GB to hold the results of {what}, but "
            f"{device} has {total(device) / 1e9:,.1f} GB. Split the job into several calls."
        )


def allocate(count: int, templates: Sequence[Tensor]) -> list[Tensor]:
    """Return an empty `[count, *template.shape]` for each template.

    If the templates have one dtype, the tensors are the `columns` of one matrix.
    """
    first = templates[0]
    if any(template.dtype != first.dtype for template in templates):
        return [template.new_empty(count, *template.shape) for template in templates]
    width = sum(template.numel() for template in templates)
    if first.is_cpu and count * width * first.itemsize >= HUGE:
        matrix = on_huge_pages((count, width), (width, 1), first.dtype)
    else:
        matrix = first.new_empty(count, width)
    return columns(matrix, [template.shape for template in templates])


def columns(matrix: Tensor, shapes: Iterable[torch.Size]) -> list[Tensor]:
    """Return a view `[clients, *shape]` of the next columns of a contiguous matrix, per shape."""
    count, width = matrix.shape
    offset = matrix.storage_offset()
    views = []
    for shape in shapes:
        strides = (width, *_contiguous_strides(shape))
        views.append(matrix.as_strided((count, *shape), strides, offset))
        offset += shape.numel()
    return views


def joined(grads: Sequence[Tensor]) -> Tensor | None:
    """Return the matrix whose `columns` are `grads`, if there is one and it needs no graph."""
    if not call_context.is_eager() or any(grad.requires_grad for grad in grads):
        return None
    first = grads[0]
    storage = functorch.storage_id(first)
    offset = first.storage_offset()
    width = sum(grad.shape[1:].numel() for grad in grads)
    for grad in grads:
        if functorch.storage_id(grad) != storage or grad.storage_offset() != offset:
            return None
        if grad.dtype != first.dtype or not grad[:1].is_contiguous():
            return None
        if len(grad) != 1 and grad.stride(0) != width:
            return None
        offset += grad.shape[1:].numel()
    return first.as_strided((len(first), width), (width, 1))


@functools.lru_cache(maxsize=1024)
def _contiguous_strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(shape[axis + 1 :].numel() for axis in range(len(shape)))
