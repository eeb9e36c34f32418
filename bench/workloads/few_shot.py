"""MAML's meta-gradient on a tiny network, where overhead rules, and on a convolutional one."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import diffparams as dp
from bench import maml, models, peers
from bench.workload import Contender, Result, Workload


def sinusoids(steps: int, tasks: int, device: torch.device) -> Workload:
    amplitude = torch.empty(tasks, 1, 1, device=device).uniform_(0.1, 5)
    phase = torch.empty(tasks, 1, 1, device=device).uniform_(0, math.pi)
    xs = torch.empty(2, tasks, 10, 1, device=device).uniform_(-5, 5)
    support, query = ((x, amplitude * torch.sin(x - phase)) for x in xs)
    net = models.mlp(1, 40, 40, 1).to(device)
    job = maml.Job(models.squared_error, net, support, query, steps, lr=0.01)
    description = f"MAML, ReLU MLP 1-40-40-1, {tasks} sinusoids x 10 points, {steps}-step"
    return Workload(description, maml.contenders(job), baseline="higher")


def conv4(device: torch.device) -> Workload:
    layers: list[nn.Module] = []
    for channels in (1, 64, 64, 64):
        norm = nn.BatchNorm2d(64, track_running_stats=False)
        layers += [nn.Conv2d(channels, 64, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 5)).to(device)
    labels = torch.arange(5, device=device).repeat(8, 1)
    support, query = ((x, labels) for x in torch.randn(2, 8, 5, 1, 28, 28, device=device))
    job = maml.Job(models.cross_entropy, net, support, query, steps=1, lr=0.01)
    description = "MAML, 4 x (conv 64, BatchNorm, ReLU, pool), 8 tasks, 5-way 1-shot, 1-step"
    contenders = maml.contenders(job, has_norms=True)
    # Rounding decides a few of the ReLUs and maxima, and each one moves the gradient by a step.
    # For some seeds, the plain loop is itself 2% from its result in float64.
    return Workload(description, contenders, baseline="higher", tolerance=3e-2)


def anil(device: torch.device) -> Workload:
    """The recipe of the manual, against a loop that also computes the features once."""
    blocks = [(nn.Conv2d(c, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()) for c in (1, 32, 32, 32)]
    body = nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten()).to(device)
    head, loss, lr = nn.Linear(128, 5, device=device), models.cross_entropy, 0.1
    net, labels = nn.ModuleList([body, head]), torch.arange(5, device=device).repeat(16, 1)
    images = torch.randn(2, 16, 5, 1, 28, 28, device=device)

    def loop() -> Result:
        for first, second, y in zip(*images, labels, strict=True):
            features, params = body(first), [head.weight, head.bias]
            for _ in range(5):
                value = F.cross_entropy(F.linear(features, *params), y)
                grads = torch.autograd.grad(value, params, create_graph=True)
                params = [param - lr * grad for param, grad in zip(params, grads, strict=True)]
            (F.cross_entropy(F.linear(body(second), *params), y) / len(labels)).backward()
        return peers.take_grads(net)

    def ours() -> Result:
        support, query = ((torch.stack([body(own) for own in x]), labels) for x in images)
        dp.maml(loss, head, dp.updaters.SGD(lr), support, query, steps=5).losses.mean().backward()
        return peers.take_grads(net)

    contenders = {"loop": Contender(lambda: loop), "ours": Contender(lambda: ours)}
    return Workload(
        "ANIL, 4 x (conv 32, BatchNorm, ReLU), 16 tasks, 5-way 1-shot, 5-step", contenders
    )


WORKLOADS = {
    "anil": anil,
    "maml1": partial(sinusoids, 1, 25),
    "maml1-many": partial(sinusoids, 1, 400),
    "maml5": partial(sinusoids, 5, 25),
    "conv4": conv4,
}
