"""Embeddings whose options live in the kernel's backward pass alone, or write to the weight."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites


def _is_padding(ids: Tensor, weight: Tensor, padding_idx: int) -> Tensor:
    return ids == padding_idx % len(weight)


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
) -> Any:
    if mode.ordinary and max_norm is None:
        return NotImplemented
    # Not `F.embedding`: with stacked weights, it takes an id past the end from the next client's.
    rows = weight.index_select(0, input.reshape(-1)).reshape(*input.shape, weight.shape[1])
    if max_norm is not None:
        # The kernel shortens the rows in the weight itself, outside autograd.
        norms = torch.linalg.vector_norm(rows.detach(), norm_type, -1, keepdim=True)
        rows = rows + rows.detach() * torch.where(
            norms > max_norm, max_norm / (norms + 1e-7) - 1, 0
        )
    if scale_grad_by_freq:
        ids = input.reshape(-1).long()
        counts = ids.new_zeros(len(weight)).scatter_add(0, ids, torch.ones_like(ids))
        rows = rows.detach() + (rows - rows.detach()) / counts[input].unsqueeze(-1)
    if padding_idx is not None:
        # The result takes its layout from the mask, and the kernel's is contiguous.
        padding = _is_padding(input.contiguous(), weight, padding_idx)
        rows = torch.where(padding[..., None], rows.detach(), rows)
    return rows


@rewrites(torch.embedding)
def _raw_embedding(
    mode: Rewrites,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    padding = None if padding_idx < 0 else padding_idx
    return _embedding(mode, indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq)


@rewrites(F.embedding_bag)
def _embedding_bag(
    rewriter: Rewrites,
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
) -> Any:
    valid = input.ndim == (2 if offsets is None else 1)
    valid &= mode in (("sum", "mean", "max") if per_sample_weights is None else ("sum",))
    if (rewriter.ordinary and max_norm is None) or not valid:
        return NotImplemented
    ids = input.reshape(-1)
    rows = _embedding(rewriter, ids, weight, None, max_norm, norm_type, scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    places = torch.arange(len(ids), device=ids.device)
    if offsets is None:
        count, bags = len(input), places // input.shape[1]
    else:
        count = len(offsets) - include_last_offset
        bags = (places[:, None] >= offsets).sum(1) - 1
    if padding_idx is not None:
        bags = bags.masked_fill(_is_padding(ids, weight, padding_idx), count)

    # Bag number `count` collects what belongs to none.
    sizes = bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags))[:, None]
    empty, index = rows.new_zeros(count + 1, rows.shape[1]), bags[:, None].expand_as(rows)
    if mode == "max":
        members = bags[:, None, None] == torch.arange(count, device=ids.device)[:, None]
        largest = torch.where(members, rows[:, None], -torch.inf).max(0).values
        return torch.where(sizes[:count] > 0, largest, 0)
    total = empty.scatter_add(0, index, rows)
    return (total / sizes.clamp(min=1) if mode == "mean" else total)[:count]
