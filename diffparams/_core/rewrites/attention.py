"""Attention from primitives: its kernels have no batching rule, second derivative or `jvp`."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._core import private
from diffparams._core.rewrites.autocast import lowered
from diffparams._core.rewrites.mode import Rewrites, rewrites


@rewrites(F.scaled_dot_product_attention)
def _attention(
    mode: Rewrites,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if mode.ordinary:
        return NotImplemented
    query, key, value = map(lowered, (query, key, value))
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = (query * scale) @ key.transpose(-2, -1)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        allowed = attn_mask.dtype == torch.bool
        scores = torch.where(attn_mask, scores, -math.inf) if allowed else scores + attn_mask
        # Like the kernels, give zeros for a query that may attend to nothing.
        empty = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    if dropout_p:
        weights = F.dropout(weights, dropout_p)
    return weights.to(value.dtype) @ value


@rewrites(F.multi_head_attention_forward)
def _multi_head_attention(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
    """A mode is off inside the function that it intercepts, and would miss the attention there."""
    if mode.ordinary:
        return NotImplemented
    with mode:
        return private.see_through(F.multi_head_attention_forward)(*args, **kwargs)


@rewrites(private.MASK_FITS_NESTED_TENSOR)
def _no_nested_tensor(mode: Rewrites, *_: Any) -> bool:
    """In eval mode, `TransformerEncoder` asks this for a path that it then does not take."""
    return False
