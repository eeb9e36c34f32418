"""Attention and its first two derivatives on one tile, in ops that can be differentiated further.

With `q` scaled, `P = softmax(q k' + mask)`, `M` dropout's factors, `D` the output's gradient, and
`centre(X) = X - rowsum(P * X)`:

    out = (P * M) v          E = centre(M * D v')
    dq = (P * E) k           dk = (P * E)' q          dv = (P * M)' D          dmask = P * E

With `(A, B, C, G)` the cotangents of those four, or the tangents of `(q, k, v, mask)`:

    T = centre(A k' + q B' + G)          U = P * centre(M * D C' + T * E)
    q gets U k + (P * E) B               k gets U' q + (P * E)' A               mask gets U
    v gets (P * T * M)' D                D gets (P * T * M) v + (P * M) C, the output's tangent
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._torch import kernels
from diffparams._utils.numerics import added

_SEED_RANGE = 2**31
"""The bound of dropout's seeds, so that a product of two fits in 64 bits."""


class AttentionOperands(NamedTuple):
    """The tensors that attention reads. The seeds are those of `dropout_seeds`."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    query_seeds: Tensor | None
    key_seeds: Tensor | None


class Changes(NamedTuple):
    """A gradient, a tangent or a cotangent for each operand. None stands for zero."""

    query: Tensor | None = None
    key: Tensor | None = None
    value: Tensor | None = None
    mask: Tensor | None = None
    query_seeds: None = None
    key_seeds: None = None


def dropout_seeds(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Draw numbers for each query and each key, from which any pass can make any tile's mask."""
    device = query.device
    per_query = torch.randint(_SEED_RANGE, (*query.shape[:-1], 2), dtype=torch.int64, device=device)
    per_key = torch.randint(_SEED_RANGE, (*key.shape[:-1], 1), dtype=torch.int64, device=device)
    return per_query | 1, per_key


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a boolean or a floating mask as a term of the scores."""
    if mask.dtype == torch.bool:
        return torch.where(mask, mask.new_zeros((), dtype=dtype), -math.inf)
    return mask.to(dtype)


class TileFormulas:
    """The formulas of this module's docstring, for the operands of one tile.

    Args:
        first_query: The position of the tile's first query in the whole sequence.
    """

    def __init__(
        self,
        operands: AttentionOperands,
        *,
        scale: float,
        is_causal: bool,
        dropout_p: float,
        first_query: int,
    ) -> None:
        self._operands = operands
        self._scale = scale
        self._scaled_query = operands.query * scale
        self._weights = self._softmax(is_causal, first_query)
        self._dropout_factors = self._draw_dropout(dropout_p)

    def output(self) -> Tensor:
        """Return `out`."""
        return self._dropped(self._weights) @ self._operands.value

    def output_tangent(self, tangents: Changes) -> Tensor | None:
        """Return the tangent of `out`."""
        tangent = None
        weights_change = self._weights_change(tangents)
        if weights_change is not None:
            tangent = self._dropped(weights_change) @ self._operands.value
        if tangents.value is not None:
            tangent = added(tangent, self._dropped(self._weights) @ tangents.value)
        return tangent

    def gradients(self, output_grad: Tensor) -> Changes:
        """Return `dq`, `dk`, `dv` and `dmask`."""
        weights_grad = self._dropped(output_grad @ self._operands.value.mT)
        scores_grad = kernels.softmax_backward(weights_grad, self._weights)
        return Changes(
            query=scores_grad @ self._operands.key * self._scale,
            key=scores_grad.mT @ self._scaled_query,
            value=self._dropped(self._weights).mT @ output_grad,
            mask=self._summed_to_mask(scores_grad),
        )

    def second_gradients(
        self, output_grad: Tensor, cotangents: Changes
    ) -> tuple[Changes, Tensor | None]:
        """Return what the operands get, and what `D` gets, from the cotangents of `gradients`."""
        weights = self._weights
        value = self._operands.value
        weights_grad = self._dropped(output_grad @ value.mT)
        centred_grad = weights_grad - (weights * weights_grad).sum(-1, keepdim=True)  # E
        scores_grad = weights * centred_grad  # P * E
        weights_change = self._weights_change(cotangents)  # P * T

        uncentred = None  # P * (M * D C' + T * E)
        by_value = None
        by_output_grad = None
        if cotangents.value is not None:
            dropped_weights = self._dropped(weights)
            uncentred = dropped_weights * (output_grad @ cotangents.value.mT)
            by_output_grad = dropped_weights @ cotangents.value
        if weights_change is not None:
            uncentred = _add_product(uncentred, weights_change, centred_grad)
            dropped_change = self._dropped(weights_change)
            by_value = dropped_change.mT @ output_grad
            by_output_grad = added(by_output_grad, dropped_change @ value)
        if uncentred is None:
            return Changes(), None

        row_sums = uncentred.sum(-1, keepdim=True)
        by_scores = torch.addcmul(uncentred, weights, row_sums, value=-1)  # U
        by_query = by_scores @ self._operands.key
        if cotangents.key is not None:
            by_query = by_query + scores_grad @ cotangents.key
        by_key = by_scores.mT @ self._scaled_query
        if cotangents.query is not None:
            by_key = by_key + scores_grad.mT @ (cotangents.query * self._scale)
        by_mask = self._summed_to_mask(by_scores)
        grads = Changes(query=by_query * self._scale, key=by_key, value=by_value, mask=by_mask)
        return grads, by_output_grad

    def gradient_tangents(
        self, output_grad: Tensor, tangents: Changes, output_grad_tangent: Tensor | None
    ) -> list[Tensor | None]:
        """Return the tangents of `gradients`."""
        through_operands = Changes()
        if any(tangent is not None for tangent in tangents):
            # The Hessian is symmetric.
            through_operands, _ = self.second_gradients(output_grad, tangents)
        through_output_grad = Changes()
        if output_grad_tangent is not None:
            through_output_grad = self.gradients(output_grad_tangent)
        return list(map(added, through_operands, through_output_grad))

    def _softmax(self, is_causal: bool, first_query: int) -> Tensor:
        """Return `P`."""
        scores = self._scaled_query @ self._operands.key.mT
        future = None
        if is_causal:
            shape = scores.shape[-2:]
            forbidden = torch.full(shape, -math.inf, dtype=scores.dtype, device=scores.device)
            future = forbidden.triu_(first_query + 1)
        if self._operands.mask is None:
            if future is not None:
                scores = scores + future
            return scores.softmax(-1)

        bias = as_bias(self._operands.mask, scores.dtype)
        if future is not None:
            bias = bias + future
        # The kernels give zeros for a query that may attend to nothing.
        sees_any = bias.detach().amax(-1, keepdim=True) != -math.inf
        return (scores + torch.where(sees_any, bias, 0)).softmax(-1) * sees_any

    def _draw_dropout(self, dropout_p: float) -> Tensor | None:
        """Return `M`, by a multiply-shift hash for each query of the keys' seeds."""
        query_seeds = self._operands.query_seeds
        key_seeds = self._operands.key_seeds
        if query_seeds is None or key_seeds is None:
            return None
        multipliers, offsets = query_seeds.split(1, dim=-1)
        draws = torch.addcmul(offsets, multipliers, key_seeds.mT) & (_SEED_RANGE - 1)
        is_kept = draws >= round(dropout_p * _SEED_RANGE)
        return is_kept.to(self._weights.dtype) * (1 / (1 - dropout_p))

    def _dropped(self, per_score: Tensor) -> Tensor:
        if self._dropout_factors is None:
            return per_score
        return per_score * self._dropout_factors

    def _weights_change(self, changes: Changes) -> Tensor | None:
        """Return `P * T`."""
        key = self._operands.key
        scores_change: Tensor | None = None
        if changes.query is not None and changes.key is not None:
            # One product of twice the width writes the scores once.
            left = torch.cat([changes.query * self._scale, self._scaled_query], -1)
            scores_change = left @ torch.cat([key, changes.key], -1).mT
        elif changes.query is not None:
            scores_change = (changes.query * self._scale) @ key.mT
        elif changes.key is not None:
            scores_change = self._scaled_query @ changes.key.mT
        scores_change = added(scores_change, changes.mask)
        if scores_change is None:
            return None
        return kernels.softmax_backward(scores_change.expand_as(self._weights), self._weights)

    def _summed_to_mask(self, by_scores: Tensor) -> Tensor | None:
        mask = self._operands.mask
        if mask is None or mask.dtype == torch.bool:
            return None
        return by_scores.sum_to_size(mask.shape)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:
        return left * right
    return torch.addcmul(total, left, right)
