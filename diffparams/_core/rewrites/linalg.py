"""Solves and determinants, whose `jvp` silently treats a hidden LU factorisation as a constant."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, linalg

from diffparams._core import private
from diffparams._core.rewrites.mode import Rewrites, rewrites


def _applies(mode: Rewrites, matrix: Tensor, out: Any) -> bool:
    square = matrix.ndim > 1 and matrix.shape[-1] == matrix.shape[-2]
    return square and out is None and private.forward_mode_active() and mode.orders > 1


@rewrites(linalg.solve)
def _solve(mode: Rewrites, A: Tensor, B: Tensor, *, left: bool = True, out: Any = None) -> Any:
    if not _applies(mode, A, out):
        return NotImplemented
    factors = linalg.lu_factor(A)
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return linalg.lu_solve(*factors, B.unsqueeze(-1), left=left).squeeze(-1)
    return linalg.lu_solve(*factors, B, left=left)


def _factors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A sign, and numbers whose product times that sign is the determinant."""
    lu, pivots, _ = linalg.lu_factor_ex(matrix)
    swaps = (pivots != torch.arange(1, matrix.shape[-1] + 1, device=matrix.device)).sum(-1)
    return 1 - 2 * (swaps % 2), lu.diagonal(0, -2, -1)


@rewrites(linalg.det, torch.det, Tensor.det)
def _det(mode: Rewrites, A: Tensor, *, out: Any = None) -> Any:
    if not _applies(mode, A, out):
        return NotImplemented
    sign, diagonal = _factors(A)
    return sign * diagonal.prod(-1)


@rewrites(linalg.slogdet, torch.slogdet, Tensor.slogdet)
def _slogdet(mode: Rewrites, A: Tensor, *, out: Any = None) -> Any:
    if not _applies(mode, A, out):
        return NotImplemented
    sign, diagonal = _factors(A)
    result: Any = torch.return_types.linalg_slogdet  # type: ignore[attr-defined]
    return result((sign * diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1)))


@rewrites(torch.logdet, Tensor.logdet)
def _logdet(mode: Rewrites, input: Tensor) -> Any:
    found = _slogdet(mode, input)
    return found if found is NotImplemented else found.logabsdet + found.sign.detach().log()
