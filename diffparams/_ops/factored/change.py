"""How a weight differs from its base, in factors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._ops.low_rank import LowRank
from diffparams._ops.terms import Compact, Rows, Tied
from diffparams._torch import engine

Scalar = float | Tensor


class Change(NamedTuple):
    """The weight `scale * base + low_rank + rows`, without its base.

    The weight counts as a matrix whose rows are its first axis. In a stack, every tensor of a
    Change has the client axis.

    Attributes:
        scale: What weight decay has left of the base.
        low_rank: The part from linear maps and convolutions.
        rows: The part from lookups, whose left factor would be one-hot.
    """

    scale: Scalar = 1.0
    low_rank: LowRank | None = None
    rows: Rows | None = None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """`()` for one weight, `(clients,)` for a stack of them."""
        if self.low_rank is not None:
            return tuple(self.low_rank.left.shape[:-2])
        if self.rows is not None:
            return tuple(self.rows.ids.shape[:-1])
        if isinstance(self.scale, Tensor):
            return tuple(self.scale.shape)
        return ()

    def term(self) -> Compact | None:
        """Return what is added to the scaled base, or None if nothing is."""
        if self.low_rank is not None and self.rows is not None:
            return Tied(linear=self.low_rank, lookup=self.rows)
        return self.rows if self.low_rank is None else self.low_rank

    def plus(self, low_rank: LowRank) -> Change:
        """Return the change with one more product. If either has a client axis, the sum has."""
        clients = self.batch_shape or low_rank.left.shape[:-2] or low_rank.right.shape[:-2]
        products = [low_rank] if self.low_rank is None else [self.low_rank, low_rank]
        stacked = [
            LowRank(_with_axes(product.left, clients, 2), _with_axes(product.right, clients, 2))
            for product in products
        ]
        scale = self.scale
        if isinstance(scale, Tensor):
            scale = _with_axes(scale, clients, 0)
        rows = self.rows
        if rows is not None:
            ids = _with_axes(rows.ids, clients, 1)
            rows = rows._replace(ids=ids, rows=_with_axes(rows.rows, clients, 2))
        return Change(scale=scale, low_rank=join_products(stacked), rows=rows)

    def dense(self, base: Tensor, shape: Sequence[int]) -> Tensor:
        """Form the weight, as a new tensor. `shape` is one weight's, and `base` may be a stack."""
        matrix = base.flatten(1 - len(shape))
        scale = self.scale
        if isinstance(scale, Tensor):
            scale = scale[..., None, None]
        weight = scaled(matrix, scale)
        if self.low_rank is not None:
            with engine.without_autocast():
                weight = weight + self.low_rank.dense()
        if self.rows is not None:
            weight = _with_axes(weight, self.batch_shape or weight.shape[:-2], 2)
            rows = _with_axes(self.rows.rows, weight.shape[:-2], 2)
            weight = weight.scatter_add(-2, self.rows.ids[..., None].expand_as(rows), rows)
        if weight is matrix:
            return base.clone()
        return weight.unflatten(-1, tuple(shape[1:]))


def is_zero(scale: Scalar) -> bool:
    """Return whether `scale` is the number 0. A tensor never is, since it may have a gradient."""
    return not isinstance(scale, Tensor) and scale == 0


def is_one(scale: Scalar) -> bool:
    """Return whether `scale` is the number 1."""
    return not isinstance(scale, Tensor) and scale == 1


def scaled(tensor: Tensor, scale: Scalar) -> Tensor:
    """Return `scale * tensor` in the tensor's dtype, at no cost for a scale of one."""
    if isinstance(scale, Tensor):
        return tensor * scale.to(tensor.dtype)
    return tensor if scale == 1 else tensor * scale


def join(blocks: Sequence[Tensor]) -> Tensor:
    """Return the matrix that has the rows of all `blocks`. One block is not copied."""
    return blocks[0] if len(blocks) == 1 else torch.cat(list(blocks), dim=-2)


def join_columns(blocks: Sequence[Tensor]) -> Tensor:
    """Join left factors. Each column stays whole in memory, as it is a row of an activation."""
    return blocks[0] if len(blocks) == 1 else join([block.mT for block in blocks]).mT


def join_products(products: Sequence[LowRank]) -> LowRank:
    """Return the sum of `products`, whose rank is the sum of theirs."""
    left = join_columns([product.left for product in products])
    return LowRank(left, join([product.right for product in products]))


def join_rows(lookups: Sequence[Rows]) -> Rows:
    """Return the sum of `lookups`."""
    if len(lookups) == 1:
        return lookups[0]
    ids = torch.cat([lookup.ids for lookup in lookups], dim=-1)
    rows = join([lookup.rows for lookup in lookups])
    return Rows(ids=ids, rows=rows, height=lookups[0].height)


def _with_axes(tensor: Tensor, clients: Sequence[int], own_axes: int) -> Tensor:
    """Return `tensor` with the axes `clients` before its last `own_axes`."""
    shape = (*clients, *tensor.shape[tensor.ndim - own_axes :])
    return tensor if tensor.shape == shape else tensor.expand(shape)
