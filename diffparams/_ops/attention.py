"""Attention, whose kernels have no batching rule, second derivative or `jvp`.

A large problem runs in tiles, and any other is built from plain ops.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffparams._ops import derivatives, tile_formulas
from diffparams._ops.autocast import linear, lowered
from diffparams._ops.mode import Rewrites, rewrites
from diffparams._ops.sweeps import Sweep
from diffparams._torch import engine, internals

_LEAST_SCORES, _LEAST_ELSEWHERE = 2**15, 2**20
"""Of one head, on a CPU and on an accelerator. With fewer, the tiles' ops are not worth it."""


class _Call(NamedTuple):
    """The arguments of `F.scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def standard(self) -> _Call:
        """The same call after autocast, with a scale, and a key and a value for each head."""
        query, key, value = map(lowered, self[:3])
        if self.enable_gqa:
            heads = query.shape[-3]
            key, value = (t.repeat_interleave(heads // t.shape[-3], -3) for t in (key, value))
        scale = 1 / math.sqrt(query.shape[-1]) if self.scale is None else self.scale
        return _Call(query, key, value, *self[3:6], scale)


@rewrites(F.scaled_dot_product_attention)
def _attention(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
    if mode.ordinary:
        return in_training_loop(mode, F.scaled_dot_product_attention, *args, **kwargs)
    call = _Call(*args, **kwargs)
    return _tiled(call) if _suits_tiles(call) else _composite(*call.standard()[:7])


def in_training_loop(mode: TorchFunctionMode, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Attention for one backward pass, which allows more. `NotImplemented` for any other op."""
    if func is F.multi_head_attention_forward:
        with mode:
            return internals.see_through(func)(*args, **kwargs)
    if func is not F.scaled_dot_product_attention:
        return NotImplemented
    call = _Call(*args, **kwargs)
    recorded = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in call[:4])
    # Dropout's masks must not depend on whether there is a graph.
    if (recorded or call.dropout_p) and call.query.is_cpu and _suits_tiles(call):
        return _tiled(call)
    if call.dropout_p or not recorded or not all(map(derivatives.is_dense, call[:3])):
        return NotImplemented
    return _twice(func(*args, **kwargs), *call)


def _suits_tiles(call: _Call) -> bool:
    """Whether the call is large and valid: the kernels check nothing."""
    query, key, value, mask = call[:4]
    least = _LEAST_SCORES if query.is_cpu else _LEAST_ELSEWHERE
    if min(t.ndim for t in call[:3]) < 2 or query.shape[-2] * key.shape[-2] < least:
        return False
    tensors = [t for t in call[:4] if t is not None]
    if not all(t.device == query.device and derivatives.is_dense(t) and t.numel() for t in tensors):
        return False
    if call.enable_gqa and not all(
        t.ndim > 2 and query.shape[-3] % t.shape[-3] == 0 for t in call[:3]
    ):
        return False
    edge, scores = -3 if call.enable_gqa else -2, (*query.shape[:-1], key.shape[-2])
    dtypes = {lowered(t[..., :0]).dtype for t in call[:3]}
    return (
        len(dtypes) == 1
        and query.is_floating_point()
        and 0 <= call.dropout_p < 1
        and not isinstance(call.scale, Tensor)
        and (query.shape[-1], key.shape[-2]) == (key.shape[-1], value.shape[-2])
        and all(_expands(t.shape[:edge], query.shape[:edge]) for t in (key, value))
        and (mask is None or _expands(mask.shape, scores))
        and (mask is None or mask.dtype == torch.bool or mask.is_floating_point())
    )


def _expands(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def _tiled(call: _Call) -> Tensor:
    query, key, value, mask, dropout, causal, scale, _ = call.standard()
    shape, width = (*query.shape[:-1], value.shape[-1]), max(query.shape[-1], value.shape[-1])
    leading = (1,) * (4 - query.ndim) + query.shape[:-2]
    query, key, value = (
        (t if t.shape[-1] == width else F.pad(t, (0, width - t.shape[-1]))).expand(*leading, -1, -1)
        for t in (query, key, value)
    )
    if mask is not None:
        mask = mask[(None,) * (query.ndim - mask.ndim)]
    seeds = tile_formulas.dropout_seeds(query, key) if dropout else (None, None)
    out = _swept(query, key, value, mask, *seeds, float(scale), bool(causal), float(dropout))  # type: ignore[arg-type]
    return (out if width == shape[-1] else out[..., : shape[-1]]).view(shape)


@derivatives.one_op
def _swept(*arguments: Any) -> Tensor:
    return Sweep(*arguments[6:])(*arguments[:6])[0]


@derivatives.one_op
def _twice(out: Tensor, *call: Any) -> Tensor:
    return _Twice.apply(out, *call)


class _Twice(torch.autograd.Function):
    """The kernel's result. A backward pass that builds a graph goes around the kernel's own."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *call: Any) -> Tensor:
        ctx.save_for_backward(*call[:4])
        ctx.options, ctx.dtype = call[4:], out.dtype
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return grad, *[None] * 8

        def attend(*tensors: Any) -> list[Tensor]:
            operands = [tensor.to(ctx.dtype) for tensor in tensors[:3]]
            return [_composite(*_Call._make((*operands, tensors[3], *ctx.options)).standard()[:7])]

        with engine.without_autocast():
            pullback = derivatives.pullback(attend, ctx.needs_input_grad[1:5])
            return None, *pullback(*ctx.saved_tensors, grad), *[None] * 4


def _composite(*call: Any) -> Tensor:
    """Attention from plain ops, which keep all the scores."""
    query, key, value, attn_mask, dropout_p, is_causal, scale = call
    # Copied before it is transposed, `key` is read in order, and `bmm` takes the transpose as is.
    scores = (query.contiguous() * scale) @ key.contiguous().transpose(-2, -1)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    bias, empty = attn_mask, None
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, -math.inf).to(scores.dtype)
    if is_causal:
        future = torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=scores.device)
        bias = future.triu(1) if bias is None else bias + future.triu(1)
    if attn_mask is not None and bias is not None:
        # Like the kernels, give zeros for a query that may attend to nothing.
        empty = (bias == -math.inf).all(-1, keepdim=True)
        bias = bias.masked_fill(empty, 0)
    weights = (scores if bias is None else scores + bias).softmax(-1)
    if dropout_p:
        weights = F.dropout(weights, dropout_p)
    mixed = weights.to(value.dtype) @ value
    return mixed if empty is None else mixed.masked_fill(empty, 0)


@rewrites(F.multi_head_attention_forward)
def _multi_head_attention(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
    """A mode is off inside the function that it intercepts, and would miss the attention there."""
    if mode.ordinary:
        return in_training_loop(mode, F.multi_head_attention_forward, *args, **kwargs)
    call = _MULTI_HEAD.bind(*args, **kwargs)
    call.apply_defaults()
    if _is_plain_self_attention(given := SimpleNamespace(**call.arguments)):
        return _self_attention(mode, given), None
    with mode:
        return internals.see_through(F.multi_head_attention_forward)(*args, **kwargs)


_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


def _is_plain_self_attention(given: SimpleNamespace) -> bool:
    """Whether the call is like a `TransformerEncoderLayer`'s, and valid."""
    x = given.query
    if not (x is given.key is given.value and x.ndim == 3 and x.shape[2] % given.num_heads == 0):
        return False
    masks = (given.attn_mask, (len(x), len(x))), (given.key_padding_mask, x.shape[1::-1])
    extras = (given.bias_k, given.bias_v, given.static_k, given.static_v)
    return (
        all(m is None or (m.is_floating_point() and m.shape == shape) for m, shape in masks)
        and all(extra is None for extra in extras)
        and not (given.need_weights or given.add_zero_attn or given.use_separate_proj_weight)
        and not (given.is_causal and given.attn_mask is None)
        and given.in_proj_weight.shape == (3 * x.shape[2], x.shape[2])
    )


def _self_attention(mode: Rewrites, given: SimpleNamespace) -> Tensor:
    """torch's own steps copy the projections twice, and pad each one's gradient with zeros."""
    mask, causal = given.attn_mask, given.is_causal and given.key_padding_mask is None
    if given.key_padding_mask is not None:
        padding = given.key_padding_mask[:, None, None]
        mask = padding if mask is None else mask + padding
    packed = linear(given.query.transpose(0, 1), given.in_proj_weight, given.in_proj_bias)
    heads = packed.unflatten(-1, (3, given.num_heads, -1)).unbind(2)
    query, key, value = (part.transpose(1, 2) for part in heads)
    dropout = given.dropout_p if given.training else 0.0
    mixed = _attention(mode, query, key, value, None if causal else mask, dropout, causal)
    out = linear(mixed.transpose(1, 2).flatten(2), given.out_proj_weight, given.out_proj_bias)
    return out.transpose(0, 1)


@rewrites(internals.MASK_FITS_NESTED_TENSOR)
def _no_nested_tensor(mode: Rewrites, *_: Any) -> bool:
    """In eval mode, `TransformerEncoder` asks this for a path that it then does not take."""
    return False
