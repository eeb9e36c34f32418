"""Embeddings, whose options live only in the kernel's backward pass, or write to the weight."""

from __future__ import annotations

from types import NotImplementedType

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._ops.uses import rows_of
from diffparams._utils import call_context


def _look_up(
    ids: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """Return `F.embedding` from ops that every transform gets right."""
    flat_ids = ids.reshape(-1)
    rows = rows_of(weight, flat_ids).reshape(*ids.shape, weight.shape[1])
    if max_norm is not None:
        # The kernel shortens the rows in the weight itself, outside autograd.
        norms = torch.linalg.vector_norm(rows.detach(), norm_type, -1, keepdim=True)
        shrinkage = torch.where(norms > max_norm, max_norm / (norms + 1e-7) - 1, 0)
        rows = rows + rows.detach() * shrinkage
    if scale_grad_by_freq:
        counts = _count(flat_ids.long(), len(weight))
        rows = rows.detach() + (rows - rows.detach()) / counts[ids].unsqueeze(-1)
    if padding_idx is not None:
        # The result takes its layout from the mask, and the kernel's is contiguous.
        is_padding = ids.contiguous() == padding_idx % len(weight)
        rows = torch.where(is_padding[..., None], rows.detach(), rows)
    return rows


def _check_not_trained(mode: Rewrites, weight: Tensor) -> None:
    """Refuse `max_norm` in training steps, each of which torch would start from shortened rows."""
    context = call_context.running()
    if context is not None and context.trains and id(weight) in mode.protection.trainable_ids:
        raise RuntimeError(
            f"max_norm shortens the rows of {mode.protection.name_of(weight)!r} in place, and the "
            "training steps would not carry that change. Leave max_norm out and shorten the rows "
            "that forward() has looked up, or freeze the table."
        )


def _count(numbers: Tensor, bound: int) -> Tensor:
    """Return how often each number below `bound` occurs."""
    return numbers.new_zeros(bound).scatter_add(0, numbers, torch.ones_like(numbers))


@rewrites(F.embedding)
def _embedding(
    mode: Rewrites,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | NotImplementedType:
    if mode.ordinary and max_norm is None:
        return NotImplemented
    if max_norm is not None:
        _check_not_trained(mode, weight)
    return _look_up(
        input,
        weight,
        padding_idx=padding_idx,
        max_norm=max_norm,
        norm_type=norm_type,
        scale_grad_by_freq=scale_grad_by_freq,
    )


@rewrites(torch.embedding)
def _native_embedding(
    mode: Rewrites,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | NotImplementedType:
    if mode.ordinary:
        return NotImplemented
    padding = None if padding_idx < 0 else padding_idx
    return _look_up(indices, weight, padding_idx=padding, scale_grad_by_freq=scale_grad_by_freq)


@rewrites(F.embedding_bag)
def _embedding_bag(
    rewrite_mode: Rewrites,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor | NotImplementedType:
    if rewrite_mode.ordinary and max_norm is None:
        return NotImplemented
    valid_ndim = 2 if offsets is None else 1
    if input.ndim != valid_ndim or mode not in ("sum", "mean", "max"):
        return NotImplemented
    if per_sample_weights is not None and mode != "sum":
        return NotImplemented

    if max_norm is not None:
        _check_not_trained(rewrite_mode, weight)

    ids = input.reshape(-1)
    rows = _look_up(
        ids, weight, max_norm=max_norm, norm_type=norm_type, scale_grad_by_freq=scale_grad_by_freq
    )
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    positions = torch.arange(len(ids), device=ids.device)
    if offsets is None:
        bag_count = len(input)
        bags = positions // input.shape[1]
    else:
        bag_count = len(offsets)
        if include_last_offset:
            bag_count -= 1
        bags = (positions[:, None] >= offsets).sum(1) - 1
    if padding_idx is not None:
        bags = bags.masked_fill(ids == padding_idx % len(weight), bag_count)
    return _reduce_bags(rows, bags, bag_count, mode)


def _reduce_bags(rows: Tensor, bags: Tensor, bag_count: int, reduction: str) -> Tensor:
    """Reduce the rows of each bag. The further bag number `bag_count` holds those of none."""
    sizes = _count(bags, bag_count + 1)[:bag_count, None]
    if reduction == "max":
        is_member = bags[:, None, None] == torch.arange(bag_count, device=bags.device)[:, None]
        largest = torch.where(is_member, rows[:, None], -torch.inf).max(0).values
        return torch.where(sizes > 0, largest, 0)
    zeros = rows.new_zeros(bag_count + 1, rows.shape[1])
    sums = zeros.scatter_add(0, bags[:, None].expand_as(rows), rows)[:bag_count]
    if reduction == "mean":
        return sums / sizes.clamp(min=1)
    return sums
