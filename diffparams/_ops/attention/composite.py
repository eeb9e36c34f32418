"""Attention from plain ops, which is right under every transform and keeps all the scores."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.attention.arguments import AttentionArguments
from diffparams._utils.numerics import widen


def composite_attention(call: AttentionArguments) -> Tensor:
    """Return `F.scaled_dot_product_attention(*call)`."""
    query, key, value = call.prepared_operands()
    # Copied before it is transposed, `key` is read in order, and `bmm` takes the transpose as is.
    scores = (query.contiguous() * call.score_scale) @ key.contiguous().transpose(-2, -1)
    scores = widen(scores)

    bias = _bias(call, scores)
    sees_nothing = None
    if bias is not None:
        if call.attn_mask is not None:
            sees_nothing = (bias == -math.inf).all(-1, keepdim=True)
            bias = bias.masked_fill(sees_nothing, 0)
        scores = scores + bias

    weights = scores.softmax(-1)
    if call.dropout_p:
        weights = F.dropout(weights, call.dropout_p)
    output = weights.to(value.dtype) @ value
    if sees_nothing is None:
        return output
    # The kernels give zeros for a query that may attend to nothing.
    return output.masked_fill(sees_nothing, 0)


def _bias(call: AttentionArguments, scores: Tensor) -> Tensor | None:
    """Return what the mask and `is_causal` add to the scores."""
    bias = call.attn_mask
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, -math.inf).to(scores.dtype)
    if not call.is_causal:
        return bias
    forbidden = torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=scores.device)
    future = forbidden.triu(1)
    if bias is None:
        return future
    return bias + future
