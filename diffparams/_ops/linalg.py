"""Solves and determinants, whose `jvp` silently treats a hidden LU factorisation as a constant."""

from __future__ import annotations

from types import NotImplementedType

import torch
from torch import Tensor, linalg

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._ops.watch import TorchFunction
from diffparams._torch import functorch

_SlogdetResult = vars(torch.return_types)["linalg_slogdet"]


def _mixes_forward_mode(mode: Rewrites) -> bool:
    """Return whether several derivatives may be taken, of which one is in forward mode."""
    return functorch.forward_mode_active() and mode.orders > 1


def _applies(mode: Rewrites, matrix: Tensor, out: object) -> bool:
    is_square = matrix.ndim > 1 and matrix.shape[-1] == matrix.shape[-2]
    return is_square and out is None and _mixes_forward_mode(mode)


@rewrites(linalg.solve)
def _solve(
    mode: Rewrites, A: Tensor, B: Tensor, *, left: bool = True, out: object = None
) -> Tensor | NotImplementedType:
    if not _applies(mode, A, out):
        return NotImplemented
    lu, pivots = linalg.lu_factor(A)
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return linalg.lu_solve(lu, pivots, B.unsqueeze(-1), left=left).squeeze(-1)
    return linalg.lu_solve(lu, pivots, B, left=left)


@rewrites(linalg.solve_ex)
def _solve_ex(
    mode: Rewrites, A: Tensor, B: Tensor, *, left: bool = True, **options: object
) -> tuple[Tensor, Tensor] | NotImplementedType:
    if not _applies(mode, A, options.get("out")):
        return NotImplemented
    checked = linalg.solve_ex(A.detach(), B.detach(), left=left, **options)
    return type(checked)((_solve(mode, A, B, left=left), checked.info))


@rewrites(linalg.householder_product)
def _householder_product(
    mode: Rewrites, input: Tensor, tau: Tensor, *, out: object = None
) -> Tensor | NotImplementedType:
    """Serve the `orthogonal` parametrization of a rectangular weight. Its `jvp` is as wrong."""
    if mode.ordinary or out is not None or input.is_complex() or tau.numel() == 0:
        return NotImplemented
    product = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    vectors = input.tril(-1) + product
    for column in reversed(range(tau.shape[-1])):
        vector = vectors[..., column : column + 1]
        product = product - tau[..., column, None, None] * vector * (vector.mT @ product)
    return product


@rewrites(linalg.pinv)
def _pinv(
    mode: Rewrites, input: Tensor | None = None, *args: object, **kwargs: object
) -> Tensor | NotImplementedType:
    """Serve an empty matrix, which loses an axis if each client has a tolerance of its own."""
    if not mode.batched or input is None or input.numel() > 0 or input.ndim < 2 or "out" in kwargs:
        return NotImplemented
    return input.mT.clone()


def _register_refusal(op: TorchFunction, *, instead: str) -> None:
    @rewrites(op)
    def rule(mode: Rewrites, *args: object, **kwargs: object) -> NotImplementedType:
        if _mixes_forward_mode(mode):
            raise RuntimeError(
                f"torch's forward mode for {op.__name__} is wrong when it is differentiated again. "
                f"Use {instead}, or reverse mode."
            )
        return NotImplemented


_register_refusal(linalg.tensorsolve, instead="torch.linalg.solve")
_register_refusal(torch.triangular_solve, instead="torch.linalg.solve_triangular")


def _determinant_factors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sign, and numbers whose product times that sign is the determinant."""
    lu, pivots, _ = linalg.lu_factor_ex(matrix)
    unpivoted = torch.arange(1, matrix.shape[-1] + 1, device=matrix.device)
    swap_count = (pivots != unpivoted).sum(-1)
    return 1 - 2 * (swap_count % 2), lu.diagonal(0, -2, -1)


@rewrites(linalg.det, torch.det, Tensor.det)
def _det(
    mode: Rewrites, A: Tensor | None = None, *, input: Tensor | None = None, out: object = None
) -> Tensor | NotImplementedType:
    matrix = input if A is None else A
    if matrix is None or not _applies(mode, matrix, out):
        return NotImplemented
    sign, factors = _determinant_factors(matrix)
    return sign * factors.prod(-1)


@rewrites(linalg.slogdet, torch.slogdet, Tensor.slogdet)
def _slogdet(
    mode: Rewrites, A: Tensor | None = None, *, input: Tensor | None = None, out: object = None
) -> tuple[Tensor, Tensor] | NotImplementedType:
    matrix = input if A is None else A
    if matrix is None or not _applies(mode, matrix, out):
        return NotImplemented
    return _SlogdetResult(_sign_and_logarithm(matrix))


@rewrites(torch.logdet, Tensor.logdet)
def _logdet(mode: Rewrites, input: Tensor) -> Tensor | NotImplementedType:
    if not _applies(mode, input, None):
        return NotImplemented
    sign, logarithm = _sign_and_logarithm(input)
    return logarithm + sign.detach().log()


def _sign_and_logarithm(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sign of the determinant, and the logarithm of its absolute value."""
    sign, factors = _determinant_factors(matrix)
    return sign * factors.sgn().prod(-1), factors.abs().log().sum(-1)
