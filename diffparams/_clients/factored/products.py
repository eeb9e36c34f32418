"""The clients' inner products for one parameter, from factors or gradients."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._clients import terms
from diffparams._clients.factored.factors import Outer, Rows
from diffparams._clients.terms import Dense, Term

_BAND_BYTES, _BAND_ROWS = 2**26, 2048
"""Bounds on the gradients, and on the factors' rows, of the clients that meet in one product."""

Band = list[Any]


def gram(pieces: Sequence[Term], like: Tensor) -> Tensor:
    """`[clients, clients]`, for the clients of `pieces` in their order."""
    bands = _bands(pieces, like)
    blocks: dict[tuple[int, int], Tensor] = {}
    for i, j in itertools.combinations_with_replacement(range(len(bands)), 2):
        blocks[i, j] = _block(bands[i], bands[j], like)
        blocks.setdefault((j, i), blocks[i, j].T)
    order = range(len(bands))
    return torch.cat([torch.cat([blocks[i, j] for j in order], 1) for i in order])


def _height(term: Any) -> int:
    return 1 if isinstance(term, Dense) else term[0].shape[1]


def _bands(pieces: Sequence[Any], like: Tensor) -> list[Band]:
    """Cut long pieces, and collect short ones."""
    bands: list[Band] = []
    load = 1.0
    for piece in pieces:
        cheap = _factors_pay([piece], [piece], like)
        each = _height(piece) / _BAND_ROWS if cheap else like.nbytes / _BAND_BYTES
        step = max(1, int(1 / each))
        for start in range(0, len(piece[0]), step):
            part = terms.some(piece, start, start + step)
            alike = bands and type(bands[-1][0]) is type(part)
            if load + len(part[0]) * each > 1 or not alike:
                bands.append([])
                load = 0
            bands[-1].append(part)
            load += len(part[0]) * each
    return bands


def _factors_pay(first: Band, second: Band, like: Tensor) -> bool:
    term = first[0]
    if not isinstance(term, (Outer, Rows)) or type(second[0]) is not type(term):
        return False
    width = like.shape[1] + (like.shape[0] if isinstance(term, Outer) else 1)
    return max(map(_height, first)) * max(map(_height, second)) * width < 2 * like.numel()


def _block(first: Band, second: Band, like: Tensor) -> Tensor:
    if not _factors_pay(first, second, like):
        rows = _gradients(first)
        return rows @ (rows if second is first else _gradients(second)).T
    # <L'R, M'S> is the sum of LM' * RS'.
    (left, right), (other_left, other_right) = _factors(first), _factors(second)
    meet = left[:, None] == other_left if isinstance(first[0], Rows) else left @ other_left.T
    return _by_client(_by_client(meet * (right @ other_right.T), first).T, second).T


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _gradients(band: Band) -> Tensor:
    return _joined([term.dense().reshape(len(term[0]), -1) for term in band])


def _factors(band: Band) -> list[Tensor]:
    return [_joined([term[side].flatten(0, 1) for term in band]) for side in (0, 1)]


def _by_client(matrix: Tensor, band: Band) -> Tensor:
    """Add up the rows that belong to each client of the band."""
    shapes = [term[0].shape[:2] for term in band]
    pairs = zip(matrix.split([shape.numel() for shape in shapes]), shapes, strict=True)
    return _joined([rows.unflatten(0, shape).sum(1) for rows, shape in pairs])
