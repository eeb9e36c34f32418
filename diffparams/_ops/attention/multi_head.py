"""`nn.MultiheadAttention` and the transformer layers that are built on it."""

from __future__ import annotations

import inspect
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.attention.rules import attention, in_training_loop
from diffparams._ops.autocast import linear
from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import internals
from diffparams._utils.numerics import added

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


@rewrites(F.multi_head_attention_forward)
def _multi_head_attention(mode: Rewrites, *args: Any, **kwargs: Any) -> object:
    if mode.ordinary:
        return in_training_loop(mode, F.multi_head_attention_forward, *args, **kwargs)
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    if _is_plain_self_attention(call):
        return _self_attention(mode, call), None
    # A mode is off inside the function that it intercepts, and would miss the attention there.
    with mode:
        return internals.see_through(F.multi_head_attention_forward)(*args, **kwargs)


def _is_plain_self_attention(call: SimpleNamespace) -> bool:
    """Return whether the call is of the kind that `TransformerEncoderLayer` makes, and valid."""
    x = call.query
    if not (x is call.key is call.value and x.ndim == 3):
        return False
    length, batch_size, width = x.shape
    extras = (call.bias_k, call.bias_v, call.static_k, call.static_v)
    return (
        width % call.num_heads == 0
        and _is_absent_or_additive(call.attn_mask, (length, length))
        and _is_absent_or_additive(call.key_padding_mask, (batch_size, length))
        and all(extra is None for extra in extras)
        and not (call.need_weights or call.add_zero_attn or call.use_separate_proj_weight)
        and not (call.is_causal and call.attn_mask is None)
        and call.in_proj_weight.shape == (3 * width, width)
    )


def _is_absent_or_additive(mask: Tensor | None, shape: tuple[int, int]) -> bool:
    return mask is None or (mask.is_floating_point() and mask.shape == shape)


def _self_attention(mode: Rewrites, call: SimpleNamespace) -> Tensor:
    """Attend without torch's two copies of the projections, and its zero-padded gradients."""
    is_causal = call.is_causal and call.key_padding_mask is None
    mask = None if is_causal else call.attn_mask
    if call.key_padding_mask is not None:
        padding = call.key_padding_mask[:, None, None]
        mask = added(mask, padding)

    packed = linear(call.query.transpose(0, 1), call.in_proj_weight, call.in_proj_bias)
    parts = packed.unflatten(-1, (3, call.num_heads, -1)).unbind(2)
    query, key, value = (part.transpose(1, 2) for part in parts)
    dropout_p = call.dropout_p if call.training else 0.0
    heads = attention(mode, query, key, value, mask, dropout_p=dropout_p, is_causal=is_causal)
    output = linear(heads.transpose(1, 2).flatten(2), call.out_proj_weight, call.out_proj_bias)
    return output.transpose(0, 1)


@rewrites(internals.MASK_FITS_NESTED_TENSOR)
def _no_nested_tensor(mode: Rewrites, *_: object) -> bool:
    """Say no: in eval mode, `TransformerEncoder` asks this for a path that it then avoids."""
    return False
