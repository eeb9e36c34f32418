"""Solves and determinants, whose `jvp` silently treats a hidden LU factorisation as a constant."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, linalg

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import functorch


def _applies(mode: Rewrites, matrix: Tensor, out: Any) -> bool:
    square = matrix.ndim > 1 and matrix.shape[-1] == matrix.shape[-2]
    return square and out is None and functorch.forward_mode_active() and mode.orders > 1


@rewrites(linalg.solve)
def _solve(mode: Rewrites, A: Tensor, B: Tensor, *, left: bool = True, out: Any = None) -> Any:
    if not _applies(mode, A, out):
        return NotImplemented
    factors = linalg.lu_factor(A)
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return linalg.lu_solve(*factors, B.unsqueeze(-1), left=left).squeeze(-1)
    return linalg.lu_solve(*factors, B, left=left)


@rewrites(linalg.solve_ex)
def _solve_ex(mode: Rewrites, A: Tensor, B: Tensor, *, left: bool = True, **options: Any) -> Any:
    if not _applies(mode, A, options.get("out")):
        return NotImplemented
    found = linalg.solve_ex(A.detach(), B.detach(), left=left, **options)
    return type(found)((_solve(mode, A, B, left=left), found.info))


@rewrites(linalg.householder_product)
def _householder(mode: Rewrites, input: Tensor, tau: Tensor, *, out: Any = None) -> Any:
    """The `orthogonal` parametrization of a rectangular weight; its `jvp` has a like fault."""
    if mode.ordinary or out is not None or input.is_complex() or not tau.numel():
        return NotImplemented
    product = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    vectors = input.tril(-1) + product
    for k in reversed(range(tau.shape[-1])):
        vector = vectors[..., k : k + 1]
        product = product - tau[..., k, None, None] * vector * (vector.mT @ product)
    return product


def _refuse(op: Any, instead: str) -> None:
    @rewrites(op)
    def rule(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
        if functorch.forward_mode_active() and mode.orders > 1:
            raise RuntimeError(
                f"torch's forward mode for {op.__name__} is wrong when it is differentiated again. "
                f"Use {instead}, or reverse mode."
            )
        return NotImplemented


_refuse(linalg.tensorsolve, "torch.linalg.solve")
_refuse(torch.triangular_solve, "torch.linalg.solve_triangular")


def _factors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A sign, and numbers whose product times that sign is the determinant."""
    lu, pivots, _ = linalg.lu_factor_ex(matrix)
    swaps = (pivots != torch.arange(1, matrix.shape[-1] + 1, device=matrix.device)).sum(-1)
    return 1 - 2 * (swaps % 2), lu.diagonal(0, -2, -1)


@rewrites(linalg.det, torch.det, Tensor.det)
def _det(mode: Rewrites, A: Any = None, *, input: Any = None, out: Any = None) -> Any:
    A = input if A is None else A
    if not _applies(mode, A, out):
        return NotImplemented
    sign, diagonal = _factors(A)
    return sign * diagonal.prod(-1)


@rewrites(linalg.slogdet, torch.slogdet, Tensor.slogdet)
def _slogdet(mode: Rewrites, A: Any = None, *, input: Any = None, out: Any = None) -> Any:
    A = input if A is None else A
    if not _applies(mode, A, out):
        return NotImplemented
    sign, diagonal = _factors(A)
    result: Any = torch.return_types.linalg_slogdet  # type: ignore[attr-defined]
    return result((sign * diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1)))


@rewrites(torch.logdet, Tensor.logdet)
def _logdet(mode: Rewrites, input: Tensor) -> Any:
    found = _slogdet(mode, input)
    return found if found is NotImplemented else found.logabsdet + found.sign.detach().log()
