"""The gradient of a held-out loss by the learning rate and the initial weights of a training."""

from __future__ import annotations

from functools import partial

import torch
from torch import nn

from bench import models, training
from bench.workload import Workload


def job(
    widths: tuple[int, ...], batch: int, steps: int, device: torch.device, *, adam: bool = False
) -> training.Job:
    """A tanh MLP learns the labels of a random linear teacher."""
    net = models.mlp(*widths, activation=nn.Tanh).to(device)
    x = torch.randn(steps + 1, batch, widths[0], device=device)
    y = (x @ torch.randn(widths[0], widths[-1], device=device)).argmax(-1)
    lr = 1e-3 if adam else 1e-2
    return training.Job(models.cross_entropy, net, (x[1:], y[1:]), (x[0], y[0]), lr, adam)


def unroll(
    widths: tuple[int, ...], batch: int, steps: int, device: torch.device, *, adam: bool = False
) -> Workload:
    rule = "Adam" if adam else "SGD with momentum"
    description = f"tanh MLP {'-'.join(map(str, widths))}, batch {batch}, {steps} steps of {rule}"
    contenders = training.contenders(job(widths, batch, steps, device, adam=adam))
    return Workload(description, contenders, baseline="higher")


WORKLOADS = {
    "unroll-sgd": partial(unroll, (64, 64, 64, 10), 32, 1000),
    "unroll-adam": partial(unroll, (64, 64, 64, 10), 32, 1000, adam=True),
    "unroll-wide": partial(unroll, (784, 256, 256, 10), 256, 20),
}
