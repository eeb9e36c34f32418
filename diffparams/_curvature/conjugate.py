"""Conjugate gradients for many right-hand sides, which share each product with the matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot


class Solution(NamedTuple):
    """The rows `x` at which the iteration ended.

    Attributes:
        residual: The largest norm of a residual, relative to its right-hand side.
        negative_curvature: If the matrix has turned out to be indefinite, a negative value of
            `p' A p / p' p`. The rows then mean nothing.
    """

    rows: Tensor
    residual: float
    negative_curvature: float | None = None


def solve(
    multiply: Callable[[Tensor], Tensor], targets: Tensor, *, max_iter: int, tol: float
) -> Solution:
    """Look for the rows `x` with `multiply(x) = targets`, starting from zero."""
    eps = torch.finfo(targets.dtype).eps
    # On rows of size one, no square overflows or vanishes.
    sizes = targets.abs().amax(1, keepdim=True)
    residual = targets / sizes.masked_fill(sizes == 0, 1)
    solution = torch.zeros_like(residual)
    direction = residual.clone()

    initial_squares = vecdot(residual, residual)
    wanted_squares = max(tol, eps**2) ** 2 * initial_squares
    squares = initial_squares
    is_active = squares > 0
    matrix_norm = squares.new_zeros(())
    negative_curvature = squares.new_zeros(())
    for _ in range(max_iter):
        is_active &= squares > wanted_squares
        if not is_active.any():
            break

        length = direction.norm(dim=1).masked_fill(~is_active, torch.inf)
        unit = direction / length[:, None]
        product = multiply(unit)
        curvature = vecdot(unit, product)
        matrix_norm = matrix_norm.maximum(product.norm(dim=1).max())
        # An indefinite matrix stops every row, so that the host waits only once in an iteration.
        lowest = curvature.min()
        negative_curvature = torch.where(lowest < -(eps**0.75) * matrix_norm, lowest, 0)
        is_active &= negative_curvature == 0
        # Along a direction in which the matrix is singular, no step lowers the residual.
        is_active &= curvature > eps * matrix_norm

        step = torch.where(is_active, squares / (curvature * length), 0)[:, None]
        solution.addcmul_(unit, step)
        residual.addcmul_(product, step, value=-1)
        previous_squares = squares
        squares = vecdot(residual, residual)
        beta = torch.where(is_active, squares / previous_squares, 0)[:, None]
        direction.mul_(beta).add_(residual)

    relative_squares = torch.where(initial_squares > 0, squares / initial_squares, 0)
    return Solution(
        rows=solution * sizes,
        residual=relative_squares.max().sqrt().item(),
        negative_curvature=negative_curvature.item() or None,
    )
