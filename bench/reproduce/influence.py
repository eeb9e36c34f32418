"""Influence balancing (Vicol, Metz and Sohl-Dickstein, 2021).

A parameter pushes the first of 23 states up at once, and down by more some 20 steps later. Short
windows of backpropagation see only the first effect.

    python -m bench.reproduce.influence
"""

from __future__ import annotations

import time
from typing import Any

import torch
from torch import Tensor

import diffparams as dp

STATES, POSITIVE = 23, 10
MIXING = (torch.eye(STATES) + torch.eye(STATES).roll(1, 1).triu()).double() / 2
SIGNS = torch.where(torch.arange(STATES) < POSITIVE, 1.0, -1.0).double()
START, FIRST_THETA = torch.ones(STATES, dtype=torch.float64), 0.5


def step(state: Tensor, _: None, theta: Tensor) -> tuple[Tensor, Tensor]:
    state = MIXING @ state + theta * SIGNS
    return state, (state[0] - 1).square() / 2


def slope(method: Any) -> float:
    """The derivative of the first state, once settled, by theta."""
    theta = torch.tensor(FIRST_THETA, dtype=torch.float64, requires_grad=True)
    state, _ = dp.unroll(step, START, args=(theta,), length=200, method=method)
    return torch.autograd.grad(state[0], theta)[0].item()


def with_pes(steps: int = 300, stretch: int = 10) -> float:
    """Theta after `steps` updates, each from one stretch of a single endless run."""
    torch.manual_seed(0)
    theta = torch.tensor(FIRST_THETA, dtype=torch.float64)
    pes = dp.PES(step, START, args=(theta,), particles=1000, sigma=0.1)
    for update in range(steps):
        _, (grad,) = pes.advance(length=stretch)
        # The variance grows as the run goes on, so the rate falls.
        theta -= 2e-4 / (1 + update / 100) * grad
    return theta.item()


def main() -> None:
    methods = dp.methods
    for method in (
        methods.Reverse(),
        methods.Implicit(),
        methods.Truncate(1),
        methods.Truncate(10),
    ):
        print(f"ds[0]/dtheta with {method}: {slope(method):.4f}")
    start = time.perf_counter()
    print(
        f"theta after PES: {with_pes():.4f} (optimum -0.1667), {time.perf_counter() - start:.0f} s"
    )


if __name__ == "__main__":
    main()
