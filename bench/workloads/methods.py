"""One hypergradient by every method. The error against the plain loop is each one's bias."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import diffparams as dp
from bench.workload import Contender, Run, Workload
from diffparams.methods import Checkpoint, Forward, Implicit, Reverse, Truncate

STEPS, RATE = 2000, 0.5


def methods(device: torch.device) -> Workload:
    """The training converges, so that `Implicit` applies too."""
    x = torch.randn(2, 256, 64, device=device)
    y = (x @ torch.randn(64, 10, device=device)).argmax(-1)
    start = torch.zeros(64, 10, device=device)
    decay = torch.tensor(0.01, device=device, requires_grad=True)

    def loss(weight: Tensor, part: int) -> Tensor:
        return F.cross_entropy(x[part] @ weight, y[part])

    def step(weight: Tensor, _: None, decay: Tensor) -> tuple[Tensor, None]:
        return weight - RATE * (torch.func.grad(loss)(weight, 0) + decay * weight), None

    def by_decay(weight: Tensor) -> dict[str, Tensor]:
        return {"decay": torch.autograd.grad(loss(weight, 1), decay)[0]}

    def loop() -> dict[str, Tensor]:
        weight = start.clone().requires_grad_()
        for _ in range(STEPS):
            (grad,) = torch.autograd.grad(loss(weight, 0), weight, create_graph=True)
            weight = weight - RATE * (grad + decay * weight)
        return by_decay(weight)

    def unrolled(method: Any) -> dict[str, Tensor]:
        options: Any = {"args": (decay,), "length": STEPS, "method": method, "compile": True}
        return by_decay(dp.unroll(step, start, **options)[0])

    def scored(weight: Tensor, counts: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
        weight, _ = step(weight, None, decay)
        return weight, counts * loss(weight, 1)

    def evolved() -> dict[str, Tensor]:
        pes = dp.PES(scored, start, args=(decay.detach(),), particles=32, sigma=1e-3, compile=True)
        _, (grad,) = pes.advance(1.0 * (torch.arange(STEPS, device=device) == STEPS - 1))
        return {"decay": grad}

    def contender(run: Run, exact: bool) -> Contender:
        return Contender(lambda: run, tolerance=None if exact else math.inf)

    exact = {"reverse": Reverse(), "checkpoint": Checkpoint(), "slots-8": Checkpoint(8)}
    exact |= {"forward": Forward(), "implicit": Implicit()}
    contenders = {"loop": contender(loop, True)}
    for name, method in (exact | {f"truncate-{n}": Truncate(n) for n in (20, 200)}).items():
        contenders[f"ours-{name}"] = contender(partial(unrolled, method), name in exact)
    contenders["ours-pes"] = contender(evolved, False)
    return Workload(f"softmax regression, {STEPS} steps, the gradient by the decay", contenders)


WORKLOADS = {"methods": methods}
