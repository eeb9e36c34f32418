"""Products of the clients' gradients with queries, with many weightings, and with themselves."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from diffparams._ops.low_rank import LowRank
from diffparams._ops.terms import structure
from diffparams._ops.terms.kinds import Compact, Dense, Rows, Tied
from diffparams._ops.terms.sums import weighted_sum
from diffparams._utils.numerics import as_real, without_repeats

_MULTIPLICATIONS_PER_ENTRY = 16
"""To write an entry and read it again costs about as much as so many multiplications."""
_BLOCKS_FOR_QUERIES = 4
"""Queries are taken so many at a time that their product with a factor fills so many blocks."""


def dots(term: Compact, queries: Tensor | LowRank) -> Tensor:
    """Return the inner products with `queries`, `[queries, *shape]`, as `[clients, queries]`."""
    if isinstance(queries, LowRank):
        return _dots_with_factors(term, queries)
    match term:
        case Dense():
            return _as_vectors(term.grad) @ _as_vectors(queries).T
        case LowRank():
            return _low_rank_dots(term, queries)
        case Rows():
            blocks = queries.split(_queries_per_block(term.rows))
            return torch.cat([(block[:, term.ids] * term.rows).sum((2, 3)) for block in blocks]).T
        case Tied():
            return dots(term.linear, queries) + dots(term.lookup, queries)


def _dots_with_factors(term: Compact, queries: LowRank) -> Tensor:
    if isinstance(term, Dense):
        return _low_rank_dots(queries, term.grad).T
    if isinstance(term, LowRank) and _pairs_of_rows_pay(term, queries):
        rows_per_client = term.right.shape[1] * queries.right.shape[:2].numel()
        blocks = structure.in_blocks(term, max(1, rows_per_client))
        return torch.cat([_dots_of_factors(block, queries) for _, block in blocks])
    return torch.cat([dots(term, block.grad) for _, block in _dense_blocks(queries)], dim=1)


def _pairs_of_rows_pay(term: LowRank, queries: LowRank) -> bool:
    """Return whether multiplying the factors of both sides beats forming the queries."""
    count, height, rank = term.left.shape
    query_count, query_rank, width = queries.right.shape
    by_factors = count * rank * query_rank * (height + width)
    # Each is the number of multiplications for one query.
    forming = query_rank + _MULTIPLICATIONS_PER_ENTRY
    by_entries = (count * min(rank, 1 + rank / query_count) + forming) * height * width
    return by_factors <= by_entries


def _dots_of_factors(term: LowRank, queries: LowRank) -> Tensor:
    # <L R, M S> is the sum of the entries of (L'M) * (R S').
    lefts = term.left.mT.flatten(0, 1) @ queries.left.mT.flatten(0, 1).T
    rights = term.right.flatten(0, 1) @ queries.right.flatten(0, 1).T
    products = lefts * rights
    if products.shape == (len(term.right), len(queries.right)):
        # Both have rank 1, as single examples do, so a sum would only copy.
        return products
    return products.view(*term.right.shape[:2], *queries.right.shape[:2]).sum((1, 3))


def _low_rank_dots(term: LowRank, queries: Tensor) -> Tensor:
    if not _factors_pay(term, len(queries)):
        return torch.cat([dots(block, queries) for _, block in _dense_blocks(term)])
    if _is_tall(term):
        return _low_rank_dots(_transpose(term), queries.mT)

    # <L R, Q> = <L', R Q'>, in which the wide factor meets all queries in one product.
    left_rows = term.left.mT
    products = []
    for block in queries.split(_queries_per_block(left_rows)):
        mapped = (term.right @ block.flatten(0, 1).T).unflatten(2, block.shape[:2])
        products.append((mapped * left_rows[:, :, None]).sum((1, 3)))
    return torch.cat(products, dim=1)


def weighted_sums(term: Compact, weights: Tensor) -> Tensor:
    """Return a weighted sum for each column of `[clients, queries]`, as `[queries, *shape]`."""
    match term:
        case Dense():
            return torch.tensordot(weights.to(term.grad.dtype), term.grad, dims=([0], [0]))
        case LowRank():
            return _low_rank_weighted_sums(term, weights)
        case Rows():
            return torch.stack([weighted_sum(term, column) for column in weights.unbind(1)])
        case Tied():
            return weighted_sums(term.linear, weights) + weighted_sums(term.lookup, weights)


def _low_rank_weighted_sums(term: LowRank, weights: Tensor) -> Tensor:
    if not _factors_pay(term, weights.shape[1]):
        blocks = _dense_blocks(term)
        return _total(weighted_sums(block, weights[clients]) for clients, block in blocks)
    if _is_tall(term):
        return _low_rank_weighted_sums(_transpose(term), weights).mT

    left_rows = term.left.mT
    sums = []
    for block in weights.to(left_rows.dtype).split(_queries_per_block(left_rows), dim=1):
        # This has the shape `[clients * r, queries, m]`.
        scaled = (block[:, None, :, None] * left_rows[:, :, None]).flatten(0, 1)
        product = scaled.flatten(1).T @ term.right.flatten(0, 1)
        sums.append(product.unflatten(0, scaled.shape[1:]))
    return torch.cat(sums)


def weighted_squares(term: Compact, weights: Tensor) -> Tensor:
    """Return the weighted sum over the clients of their gradients' squares, entry by entry."""
    match term:
        case Dense():
            return weighted_sum(Dense((term.grad * term.grad.conj()).real), weights)
        case Rows():
            ids, rows = without_repeats(term.ids, term.rows)
            return weighted_sum(term._replace(ids=ids, rows=rows.square()), weights)
        case LowRank() if term.right.shape[1] == 1:
            return weighted_sum(structure.map_tensors(torch.square, term), weights)
        case _:
            blocks = _dense_blocks(term)
            return _total(weighted_squares(block, weights[clients]) for clients, block in blocks)


def _factors_pay(term: LowRank, query_count: int) -> bool:
    """Return whether a product with the factors for each query beats forming the gradients."""
    rank = term.right.shape[1]
    return query_count * rank <= query_count + rank + _MULTIPLICATIONS_PER_ENTRY


def _dense_blocks(term: LowRank | Tied) -> Iterator[tuple[slice, Dense]]:
    """Form the gradients of a few clients at a time."""
    linear = term.linear if isinstance(term, Tied) else term
    entries = linear.left.shape[1] * linear.right.shape[2]
    for clients, block in structure.in_blocks(term, entries):
        yield clients, Dense(block.dense())


def _is_tall(term: LowRank) -> bool:
    return term.left.shape[1] > term.right.shape[2]


def _transpose(term: LowRank) -> LowRank:
    return LowRank(left=term.right.mT, right=term.left.mT)


def _queries_per_block(factor: Tensor) -> int:
    entries = _BLOCKS_FOR_QUERIES * structure.block_entries(factor)
    return max(1, entries // max(1, factor.numel()))


def _as_vectors(tensor: Tensor) -> Tensor:
    return as_real(tensor).reshape(len(tensor), -1)


def _total(tensors: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, tensors)
