"""The inner products of all clients' gradients of one parameter.

The clients are cut into *bands*, and each pair of bands gives one block of the matrix: from the
factors where that is cheaper, and else from the formed gradients.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from diffparams._ops.low_rank import LowRank
from diffparams._ops.terms import structure
from diffparams._ops.terms.kinds import Compact, Dense, Rows

_BAND_BYTES = 2**26
"""The most memory that the formed gradients of a band may take."""
_BAND_ROWS = 2048
"""The most rows that the factors of a band may have."""

Band: TypeAlias = list[Compact]
"""Terms of one kind, for consecutive clients."""


def gram(terms: Sequence[Compact], template: Tensor) -> Tensor:
    """Return `[clients, clients]`, for the clients of all `terms` in their order.

    Args:
        terms: Terms of the same parameter, of any kinds.
        template: A tensor of the parameter's shape and dtype.
    """
    if all(isinstance(term, Dense) for term in terms):
        vectors = _gradient_vectors(terms)
        return (vectors @ vectors.mH).real

    bands = _cut_into_bands(terms, template)
    indices = range(len(bands))
    blocks = {}
    for i, j in itertools.combinations_with_replacement(indices, 2):
        blocks[i, j] = _block(bands[i], bands[j], template)
        if i != j:
            blocks[j, i] = blocks[i, j].T
    return torch.cat([torch.cat([blocks[i, j] for j in indices], dim=1) for i in indices])


def _cut_into_bands(terms: Sequence[Compact], template: Tensor) -> list[Band]:
    """Cut long terms, and collect short ones of the same kind."""
    bands: list[Band] = []
    filled = 0.0
    for term in terms:
        share = _share_of_a_band(term, template)
        step = max(1, int(1 / share))
        for start in range(0, structure.client_count(term), step):
            part = structure.select(term, start, start + step)
            needed = share * structure.client_count(part)
            is_same_kind = bool(bands) and type(bands[-1][0]) is type(part)
            if not is_same_kind or filled + needed > 1:
                bands.append([])
                filled = 0.0
            bands[-1].append(part)
            filled += needed
    return bands


def _share_of_a_band(term: Compact, template: Tensor) -> float:
    """Return the fraction of a band that one client of `term` fills."""
    if _factors_pay([term], [term], template):
        return max(1, _rank(term)) / _BAND_ROWS
    return template.nbytes / _BAND_BYTES


def _factors_pay(first: Band, second: Band, template: Tensor) -> bool:
    """Return whether the factors of two clients give their inner product more cheaply."""
    if type(first[0]) is not type(second[0]):
        return False
    if isinstance(first[0], LowRank):
        width = template.shape[0] + template.shape[1]
    elif isinstance(first[0], Rows):
        width = 1 + template.shape[1]
    else:
        return False
    pairs_of_rows = max(map(_rank, first)) * max(map(_rank, second))
    return pairs_of_rows * width < 2 * template.numel()


def _block(first: Band, second: Band, template: Tensor) -> Tensor:
    if not _factors_pay(first, second, template):
        vectors = _gradient_vectors(first)
        other_vectors = vectors if second is first else _gradient_vectors(second)
        return vectors @ other_vectors.T

    # <L R, M S> is the sum of the entries of (L'M) * (R S').
    left, right = _joined_factors(first)
    other_left, other_right = _joined_factors(second)
    if isinstance(first[0], Rows):
        products = (left[:, None] == other_left) * (right @ other_right.T)
    else:
        products = (left @ other_left.T) * (right @ other_right.T)
    products = _sum_by_client(products, first)
    return _sum_by_client(products.T, second).T


def _factor_rows(term: Compact) -> tuple[Tensor, Tensor]:
    """Return both factors of a `LowRank` or of `Rows`, with the axes `[clients, r, ...]`."""
    if isinstance(term, LowRank):
        return term.left.mT, term.right
    assert isinstance(term, Rows)
    return term.ids, term.rows


def _rank(term: Compact) -> int:
    _, right = _factor_rows(term)
    return right.shape[1]


def _joined_factors(band: Band) -> tuple[Tensor, Tensor]:
    """Return both factors of a band, with the rows of all its clients along axis 0."""
    factors = [_factor_rows(term) for term in band]
    lefts = [left.flatten(0, 1) for left, _ in factors]
    rights = [right.flatten(0, 1) for _, right in factors]
    return _join(lefts), _join(rights)


def _gradient_vectors(band: Sequence[Compact]) -> Tensor:
    grads = [term.dense() for term in band]
    return _join([grad.reshape(len(grad), grad.shape[1:].numel()) for grad in grads])


def _sum_by_client(matrix: Tensor, band: Band) -> Tensor:
    """Add up the rows of `matrix` that belong to each client of `band`."""
    shapes = [(structure.client_count(term), _rank(term)) for term in band]
    parts = matrix.split([count * rank for count, rank in shapes])
    sums = [part.unflatten(0, shape).sum(1) for part, shape in zip(parts, shapes, strict=True)]
    return _join(sums)


def _join(tensors: list[Tensor]) -> Tensor:
    """Concatenate `tensors`, without the copy that `torch.cat` makes of a single one."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(tensors)
