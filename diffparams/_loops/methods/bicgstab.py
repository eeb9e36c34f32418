"""The linear solve of `Implicit`: BiCGSTAB needs no symmetry, and no memory for its iterates.

Under `vmap`, all members iterate until the last one has converged.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from diffparams._torch import functorch
from diffparams._utils.progress import ProgressBar

LinearMap = Callable[[Tensor], Tensor]

_ITERATIONS_PER_RESTART = 100


def solve(
    apply_matrix: LinearMap, target: Tensor, *, tol: float | None, max_iter: int, bar: ProgressBar
) -> Tensor:
    """Return the vector `x` for which `apply_matrix(x)` is `target`, or raise.

    Args:
        tol: The largest relative residual, or None for one that suits the rounding of the map.
    """
    scale = target.norm()
    target = _ratio(target, scale)
    if tol is None:
        tol = _default_tolerance(apply_matrix, target)
    eps = torch.finfo(target.dtype).eps

    iterate = _Iterate.start(torch.zeros_like(target), residual=target)
    for iteration in range(1, max_iter + 1):
        iterate.advance(apply_matrix)
        bar.update()
        looks_converged = holds_everywhere(iterate.residual.norm() <= tol)
        if looks_converged or iteration % _ITERATIONS_PER_RESTART == 0:
            # The recurrence drifts from the true residual, and may have broken down.
            solution = iterate.solution
            iterate = _Iterate.start(solution, residual=target - apply_matrix(solution))
            reachable = (8 * eps * solution.norm()).clamp(min=tol, max=max(tol, 1e-3))
            if holds_everywhere(iterate.residual.norm() <= reachable):
                return solution * scale
    raise RuntimeError(
        f"Implicit's linear solve has not converged: the relative residual is "
        f"{largest(iterate.residual.norm()):.2g} after max_iter={max_iter}, over tol={tol:.2g}. "
        "The fixed point may not be isolated: add weight decay or proximal=, or use Checkpoint()."
    )


@dataclasses.dataclass
class _Iterate:
    """The state of BiCGSTAB, in the usual notation. `shadow` is the first residual."""

    solution: Tensor
    residual: Tensor
    shadow: Tensor
    direction: Tensor
    rho: Tensor

    @classmethod
    def start(cls, solution: Tensor, *, residual: Tensor) -> _Iterate:
        return cls(
            solution=solution,
            residual=residual,
            shadow=residual,
            direction=residual,
            rho=residual @ residual,
        )

    def advance(self, apply_matrix: LinearMap) -> None:
        mapped_direction = apply_matrix(self.direction)
        alpha = _ratio(self.rho, self.shadow @ mapped_direction)
        half_residual = self.residual - alpha * mapped_direction
        mapped_half = apply_matrix(half_residual)
        omega = _ratio(mapped_half @ half_residual, mapped_half @ mapped_half)
        self.solution = self.solution + alpha * self.direction + omega * half_residual
        self.residual = half_residual - omega * mapped_half

        rho = self.shadow @ self.residual
        beta = _ratio(rho, self.rho) * _ratio(alpha, omega)
        self.direction = self.residual + beta * (self.direction - omega * mapped_direction)
        self.rho = rho


def _default_tolerance(apply_matrix: LinearMap, unit_vector: Tensor) -> float:
    # The map is linear but for its rounding, which TF32 or autocast make much coarser.
    rounding = (apply_matrix(0.7 * unit_vector) / 0.7 - apply_matrix(unit_vector)).norm()
    return max(torch.finfo(unit_vector.dtype).eps ** 0.6, min(8 * largest(rounding), 0.03))


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return the quotient, or zero where the solve is exact already."""
    return torch.where(denominator == 0, 0, numerator / denominator)


def holds_everywhere(condition: Tensor) -> bool:
    """Return whether a boolean scalar is true, for every member of any enclosing `vmap`."""
    return functorch.on_plain(lambda plain: bool(plain.all()), condition)


def largest(value: Tensor) -> float:
    """Return a scalar as a number; under `vmap`, the largest of the members' values."""
    return functorch.on_plain(lambda plain: float(plain.max()), value)
