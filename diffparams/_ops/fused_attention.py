"""The CPU's attention kernels, on plain tensors with any leading axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._ops.tile_formulas import as_bias
from diffparams._ops.tiles import Axes, Tile, tiles
from diffparams._torch import kernels

_QUERIES, _SCORES = 512, 2**22
"""Of one call with a mask, which the kernels want as a floating array."""
_LARGEST_LOG_SUM = 1e3
"""A row that a mask shifts further, as with `finfo.min`, rounds its log-sum-exp too coarsely."""


def output(scale: float, causal: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> list[Tensor]:
    """The output and the log-sum-exp of each query's scores. A mask excludes `causal`."""
    if mask is None:
        parts = map(_four_axes, (q, k, v))
        out, sums = kernels.attention(*parts, bias=None, causal=causal, scale=scale)
        return [_shaped(out, q.shape), _shaped(sums, (*q.shape[:-1], 1))]
    out, sums = torch.empty_like(q), empty_sums(q)
    for tile, own, bias in _calls(q, k, v, mask):
        found, own_sums = kernels.attention(*own, bias=bias, causal=causal, scale=scale)
        for total, part in ((out, found), (sums, own_sums)):
            target = tile.of(total, Axes.QUERIES)
            target.copy_(part.reshape(target.shape))
    return [out, sums]


def empty_sums(q: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:-1], 1), dtype=torch.promote_types(q.dtype, torch.float32))


def is_precise(sums: Tensor) -> bool:
    """Whether `gradients` would find the softmax again from these log-sum-exps."""
    return bool(sums.abs().max() < _LARGEST_LOG_SUM)


def gradients(scale: float, causal: bool, *tensors: Any) -> list[Tensor]:
    """Those of query, key and value: from them, the mask, the output's gradient, and `output`."""
    q, k, v, mask, *by_query = tensors

    def kernel(parts: Any, bias: Tensor | None, *by_query: Tensor) -> Sequence[Tensor]:
        grad, out, sums = map(_four_axes, by_query)
        options: Any = {"bias": bias, "causal": causal, "scale": scale}
        return kernels.attention_backward(grad, *parts, out, sums[..., 0], **options)

    if mask is None:
        found = kernel(map(_four_axes, (q, k, v)), None, *by_query)
        return [_shaped(grad, t.shape) for grad, t in zip(found, (q, k, v), strict=True)]
    totals = [torch.zeros_like(t, dtype=by_query[-1].dtype) for t in (q, k, v)]
    for tile, parts, bias in _calls(q, k, v, mask):
        found = kernel(parts, bias, *(tile.of(t, Axes.QUERIES) for t in by_query))
        for total, part, axes in zip(totals, found, _AXES, strict=True):
            target = tile.of(total, axes)
            target.add_(part.reshape(target.shape))
    return [total.to(q.dtype) for total in totals]


_AXES = Axes.QUERIES, Axes.KEYS, Axes.KEYS


def _calls(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Iterator[tuple[Tile, Any, Any]]:
    """Each call's tile, its query, key and value, and its bias."""
    for tile in tiles(q, k, False, _QUERIES, _SCORES):
        parts, bias = list(map(tile.of, (q, k, v), _AXES)), tile.of(mask, Axes.SCORES)
        shape = (*parts[0].shape[:-3], *bias.shape[-3:-1], k.shape[-2])
        yield tile, list(map(_four_axes, parts)), _four_axes(as_bias(bias, q.dtype).expand(shape))


def _shaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    """Autograd forbids writes to a Function's result that it takes for a view."""
    return result.reshape(shape).detach()


def _four_axes(tensor: Tensor) -> Tensor:
    """The kernels do not check that the last axis is dense."""
    tensor = tensor.flatten(0, -4)
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)
