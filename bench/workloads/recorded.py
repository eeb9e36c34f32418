"""What `record=True` adds to a meta-gradient whose inner steps have dense weights anyway."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import diffparams as dp
from bench import models, peers
from bench.workload import Contender, Result, Run, Workload


def _meta_gradient(net: nn.Module, updater: dp.Updater, x: torch.Tensor, *, record: bool) -> Run:
    labels = torch.arange(x.shape[2], device=x.device).remainder(5).expand(x.shape[1], -1)
    support, query = (x[0], labels), (x[1], labels)

    def run() -> Result:
        tasks = dp.maml(models.cross_entropy, net, updater, support, query, steps=3, record=record)
        tasks.losses.mean().backward()
        return peers.take_grads(net)

    return run


def recorded(
    description: str,
    make_net: Callable[[], nn.Module],
    updater: dp.Updater,
    shape: tuple[int, ...],
    device: torch.device,
) -> Workload:
    """`shape` is that of the tasks' support inputs."""
    job = (make_net().to(device), updater, torch.randn(2, *shape, device=device))
    contenders = {
        "ours": Contender(partial(_meta_gradient, *job, record=False)),
        "ours-recorded": Contender(partial(_meta_gradient, *job, record=True)),
    }
    description = f"MAML, {description}, {shape[0]} tasks x {shape[1]} examples, 3-step"
    return Workload(description, contenders, reference="ours", baseline="ours")


def _convolutional() -> nn.Module:
    blocks = [(nn.Conv2d(channels, 32, 3, 2, 1), nn.Tanh()) for channels in (1, 32, 32, 32)]
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 5))


_mlp = partial(models.mlp, activation=nn.Tanh)
_SGD = dp.updaters.SGD(0.01)
_ADAM = dp.updaters.Adam(0.01, eps=1e-3)

WORKLOADS = {
    "record-tiny": partial(
        recorded, "MLP 4-40-40-5, SGD", partial(_mlp, 4, 40, 40, 5), _SGD, (25, 10, 4)
    ),
    "record-mlp": partial(
        recorded, "MLP 784-256-128-5, Adam", partial(_mlp, 784, 256, 128, 5), _ADAM, (8, 25, 784)
    ),
    "record-cnn": partial(recorded, "4 x conv 32, SGD", _convolutional, _SGD, (8, 25, 1, 28, 28)),
}
