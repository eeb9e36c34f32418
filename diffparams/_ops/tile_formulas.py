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
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._torch import kernels

_RANGE = 2**31
"""Of the seeds, so that a product of two fits in 64 bits."""


def dropout_seeds(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Random numbers for each query and each key, from which any pass can make any tile's mask."""
    own: Any = {"dtype": torch.int64, "device": query.device}
    by_query = torch.randint(_RANGE, (*query.shape[:-1], 2), **own) | 1
    return by_query, torch.randint(_RANGE, (*key.shape[:-1], 1), **own)


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask of either kind as a term of the scores."""
    if mask.dtype == torch.bool:
        return torch.where(mask, mask.new_zeros((), dtype=dtype), -math.inf)
    return mask.to(dtype)


class Formulas(NamedTuple):
    """Each takes `(q, k, v, mask, *dropout_seeds)` first. An absent tensor or a zero is None.

    Attributes:
        start: The position of the tile's first query.
    """

    scale: float
    causal: bool
    dropout: float
    start: int

    def output(self, *tensors: Any) -> Sequence[Any]:
        weights, factors = self._weights(*tensors)
        return [_times(weights, factors) @ tensors[2]]

    def output_tangent(self, *tensors: Any) -> Sequence[Any]:
        """Then takes a tangent for each of the six."""
        q, k, v, _, _, _, a, b, c, g = tensors[:10]
        weights, factors = self._weights(*tensors[:6])
        moved = self._moved(weights, q, k, a, b, g)
        return [_sum(_dot(_times(moved, factors), v), _dot(_times(weights, factors), c))]

    def gradients(self, *tensors: Any) -> Sequence[Any]:
        """Then takes the output's gradient."""
        q, k, v, mask, _, _, d = tensors
        weights, factors = self._weights(*tensors[:6])
        slopes = kernels.softmax_backward(_times(d @ v.mT, factors), weights)
        by_q, by_k = slopes @ k * self.scale, slopes.mT @ (q * self.scale)
        return by_q, by_k, _times(weights, factors).mT @ d, _by_mask(slopes, mask), None, None

    def second_gradients(self, *tensors: Any) -> Sequence[Any]:
        """Then takes the output's gradient, and a cotangent for each of `gradients`."""
        q, k, v, mask, _, _, d, a, b, c, g = tensors[:11]
        weights, factors = self._weights(*tensors[:6])
        dropped = _times(weights, factors)
        pulls = _times(d @ v.mT, factors)
        excess = pulls - (weights * pulls).sum(-1, keepdim=True)
        slopes = weights * excess
        moved = self._moved(weights, q, k, a, b, g)
        curved: Any = None if c is None else dropped * (d @ c.mT)
        if moved is not None:
            curved = moved * excess if curved is None else torch.addcmul(curved, moved, excess)
        curved = torch.addcmul(curved, weights, curved.sum(-1, keepdim=True), value=-1)
        moved = _times(moved, factors)
        by_q = _sum(curved @ k, _dot(slopes, b)) * self.scale
        by_k = _sum(curved.mT @ (q * self.scale), _dot(slopes.mT, _times(a, self.scale)))
        by_v = None if moved is None else moved.mT @ d
        by_d = _sum(_dot(moved, v), _dot(dropped, c))
        return by_q, by_k, by_v, _by_mask(curved, mask), None, None, by_d

    def gradient_tangents(self, *tensors: Any) -> Sequence[Any]:
        """Then takes the output's gradient, and a tangent for each of the seven."""
        terms = [[None] * 6]
        if any(tangent is not None for tangent in tensors[7:11]):
            # The Hessian is symmetric.
            terms.append([*self.second_gradients(*tensors)[:6]])
        if tensors[13] is not None:
            terms.append([*self.gradients(*tensors[:6], tensors[13])])
        return [_sum(*column) for column in zip(*terms, strict=True)]

    def _weights(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, by_query: Any, by_key: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`P` and `M`."""
        scores = (q * self.scale) @ k.mT
        bias = None if mask is None else as_bias(mask, scores.dtype)
        if self.causal:
            future = torch.full(scores.shape[-2:], -math.inf, dtype=q.dtype, device=q.device)
            bias = _sum(bias, future.triu_(self.start + 1))
        if mask is None:
            weights = _sum(scores, bias).softmax(-1)
        else:
            # Like the kernels, give zeros for a query that may attend to nothing.
            sees = bias.detach().amax(-1, keepdim=True) != -math.inf  # type: ignore[union-attr]
            weights = (scores + torch.where(sees, bias, 0)).softmax(-1) * sees  # type: ignore[arg-type]
        if by_query is None:
            return weights, None
        # A multiply-shift hash for each query, of the keys' numbers.
        draws = torch.addcmul(by_query[..., 1:], by_query[..., :1], by_key.mT) & (_RANGE - 1)
        kept = draws >= round(self.dropout * _RANGE)
        return weights, kept.to(weights.dtype) * (1 / (1 - self.dropout))

    def _moved(self, weights: Tensor, q: Tensor, k: Tensor, a: Any, b: Any, g: Any) -> Any:
        """`P * T`."""
        if a is not None and b is not None:
            change = (torch.cat([a, q], -1) * self.scale) @ torch.cat([k, b], -1).mT
        else:
            by_keys = None if b is None else (q * self.scale) @ b.mT
            change = _sum(_dot(_times(a, self.scale), k.mT), by_keys)
        if (change := _sum(change, g)) is None:
            return None
        return kernels.softmax_backward(change.expand_as(weights), weights)


def _by_mask(slopes: Tensor, mask: Any) -> Tensor | None:
    return None if mask is None or mask.dtype == torch.bool else slopes.sum_to_size(mask.shape)


def _times(tensor: Any, factors: Any) -> Any:
    return tensor if tensor is None or factors is None else tensor * factors


def _dot(left: Any, right: Any) -> Any:
    return None if left is None or right is None else left @ right


def _sum(*terms: Any) -> Any:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None
