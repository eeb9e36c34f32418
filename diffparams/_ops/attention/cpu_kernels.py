"""The CPU's fused attention kernels, on plain tensors with any number of batch axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from diffparams._ops.attention.formulas import AttentionOperands, as_bias
from diffparams._ops.attention.tiles import Layout, Tile, TileSize, tiles
from diffparams._torch import kernels
from diffparams._utils.numerics import wide_dtype

_MASKED_TILE = TileSize(queries=512, scores=2**22)
"""The size of one call with a mask, which the kernels want as a floating array."""
_LARGEST_LOG_SUM = 1e3
"""A row that a mask shifts further, as with `finfo.min`, rounds its log-sum-exp too coarsely."""
_LAYOUTS = (Layout.PER_QUERY, Layout.PER_KEY, Layout.PER_KEY)
"""The layouts of the query, the key and the value."""


def forward(operands: AttentionOperands, *, scale: float, is_causal: bool) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores.

    There must be no dropout, and no mask together with `is_causal`.
    """
    query = operands.query
    if operands.mask is None:
        inputs = map(_with_four_axes, _query_key_value(operands))
        output, log_sums = kernels.attention(*inputs, bias=None, causal=is_causal, scale=scale)
        return _reshaped(output, query.shape), _reshaped(log_sums, (*query.shape[:-1], 1))

    output = torch.empty_like(query)
    log_sums = empty_log_sums(query)
    for tile, tile_inputs, bias in _masked_tiles(operands, operands.mask):
        parts = kernels.attention(*tile_inputs, bias=bias, causal=is_causal, scale=scale)
        for whole, part in zip((output, log_sums), parts, strict=True):
            target = tile.view(whole, Layout.PER_QUERY)
            target.copy_(part.reshape(target.shape))
    return output, log_sums


def empty_log_sums(query: Tensor) -> Tensor:
    """Return a tensor with the shape and the dtype of `forward`'s second result."""
    return query.new_empty((*query.shape[:-1], 1), dtype=wide_dtype(query.dtype))


def is_precise(log_sums: Tensor) -> bool:
    """Return whether `backward` would find the softmax again from these log-sum-exps."""
    return bool(log_sums.abs().max() < _LARGEST_LOG_SUM)


def backward(
    operands: AttentionOperands,
    output_grad: Tensor,
    output: Tensor,
    log_sums: Tensor,
    *,
    scale: float,
    is_causal: bool,
) -> list[Tensor]:
    """Return the gradients of the query, the key and the value, given the results of `forward`."""

    def run_kernel(
        inputs: Sequence[Tensor], bias: Tensor | None, per_query: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        grad, out, sums = map(_with_four_axes, per_query)
        return kernels.attention_backward(
            grad, *inputs, out, sums[..., 0], bias=bias, causal=is_causal, scale=scale
        )

    wholes = _query_key_value(operands)
    per_query = (output_grad, output, log_sums)
    if operands.mask is None:
        grads = run_kernel([_with_four_axes(whole) for whole in wholes], None, per_query)
        return [_reshaped(grad, whole.shape) for grad, whole in zip(grads, wholes, strict=True)]

    totals = [torch.zeros_like(whole, dtype=log_sums.dtype) for whole in wholes]
    for tile, inputs, bias in _masked_tiles(operands, operands.mask):
        tile_rows = [tile.view(tensor, Layout.PER_QUERY) for tensor in per_query]
        grads = run_kernel(inputs, bias, tile_rows)
        for total, grad, layout in zip(totals, grads, _LAYOUTS, strict=True):
            target = tile.view(total, layout)
            target.add_(grad.reshape(target.shape))
    return [total.to(operands.query.dtype) for total in totals]


def _query_key_value(operands: AttentionOperands) -> tuple[Tensor, Tensor, Tensor]:
    return operands.query, operands.key, operands.value


def _masked_tiles(
    operands: AttentionOperands, mask: Tensor
) -> Iterator[tuple[Tile, list[Tensor], Tensor]]:
    """Yield each tile, its query, key and value, and its bias, as the kernels take them."""
    for tile in tiles(operands.query, operands.key, _MASKED_TILE, is_causal=False):
        query, key, value = map(tile.view, _query_key_value(operands), _LAYOUTS)
        bias = as_bias(tile.view(mask, Layout.PER_SCORE), query.dtype)
        bias = bias.expand(*query.shape[:-3], *bias.shape[-3:-1], key.shape[-2])
        inputs = [_with_four_axes(tensor) for tensor in (query, key, value)]
        yield tile, inputs, _with_four_axes(bias)


def _reshaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    # Autograd forbids writes to a Function's result that it takes for a view.
    return result.reshape(shape).detach()


def _with_four_axes(tensor: Tensor) -> Tensor:
    tensor = tensor.flatten(0, -4)
    # The kernels do not check that the last axis is dense.
    if tensor.stride(-1) != 1:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor
