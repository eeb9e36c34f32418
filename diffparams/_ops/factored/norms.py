"""The norms of factored weights."""

from __future__ import annotations

from torch import Tensor

from diffparams._ops import terms
from diffparams._ops.factored.change import Scalar, is_zero
from diffparams._ops.terms import Compact


def squared_norms_with_base(term: Compact, scale: Scalar, base: Tensor) -> Tensor:
    """Return each client's `|scale * base + term|^2`, for one `base` and any number of scales."""
    squares = terms.squared_norms(term)
    if is_zero(scale):
        return squares
    products = terms.dots(term, base.flatten(1)[None])[:, 0]
    return (squares + 2 * scale * products + scale**2 * base.square().sum()).clamp(min=0)
