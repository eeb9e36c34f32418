"""Gradients of every step of a rollout, and of every layer's output."""

from __future__ import annotations

import copy
from functools import partial

import torch
from torch import Tensor

import diffparams as dp
from bench import models
from bench.workload import Contender, Run, Workload


def _square(y: Tensor, _: None) -> tuple[Tensor, Tensor]:
    y = y**2
    return y, y


def _cosine(y: Tensor, _: None) -> tuple[Tensor, Tensor]:
    """Neither shrinks nor grows the gradient much, where 128 squarings overflow it."""
    y = y + y.cos() * 1e-4
    return y, y


def rollout(step: Run, length: int, device: torch.device) -> Workload:
    """The plain pass gives only the last gradient, which is all that is compared."""
    start = torch.ones((), device=device)

    def plain() -> Tensor:
        y = x = start.clone().requires_grad_()
        for _ in range(length):
            y, _ = step(y, None)
        return torch.autograd.grad(y, x)[0]

    def ours(compile: bool) -> Contender:
        run = partial(dp.step_grads, step, start, length=length, compile=compile)
        return Contender(lambda: run, lambda result: {"last": result[1][-1].double()})

    contenders = {
        "loop": Contender(lambda: plain, lambda grad: {"last": grad.double()}, note="one gradient"),
        "ours": ours(False),
        "ours-compiled": ours(True),
    }
    return Workload(f"{length} scalar steps, the gradient of each", contenders)


def taps(device: torch.device) -> Workload:
    first = models.mlp(784, 200, 200, 10).to(device)
    batch = torch.randn(256, 784, device=device), torch.randint(10, (256,), device=device)

    def training(watched: bool) -> Run:
        net = copy.deepcopy(first)
        # With a rate of 0, every call of each contender has the same result.
        optimizer = torch.optim.SGD(net.parameters(), lr=0.0)
        watcher = dp.Taps(net, [name for name, _ in net.named_children() if watched])

        def run() -> dict[str, Tensor]:
            optimizer.zero_grad()
            models.cross_entropy(net, batch).backward()
            assert all(call.grad is not None for (call,) in watcher.values())
            optimizer.step()
            watcher.clear()
            return {name: param.grad for name, param in net.named_parameters()}

        return run

    contenders = {
        "loop": Contender(partial(training, False)),
        "ours": Contender(partial(training, True)),
    }
    return Workload("an SGD step of MLP 784-200-200-10, batch 256, all 5 layers tapped", contenders)


WORKLOADS = {
    "rollout": partial(rollout, _square, 100),
    "rollout-100": partial(rollout, _cosine, 100),
    "rollout-10000": partial(rollout, _cosine, 10_000),
    "taps": taps,
}
