"""MAML without convolutions on 5-way 1-shot Omniglot (Finn et al. 2017: 89.7 +- 1.1%).

python -m bench.reproduce.omniglot --data DATA_FOLDER
"""

from __future__ import annotations

import argparse
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffparams as dp

WAYS, TASKS = 5, 32
INNER, OUTER = 0.5, 3e-3
Task = tuple[Tensor, Tensor]


def splits(folder: Path) -> list[Tensor]:
    """1100 training, 100 validation and 423 test characters; each rotation is a class."""
    images = torch.from_numpy(np.load(folder / "omniglot.npz", allow_pickle=False)["images"])
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return [
        torch.cat([part.rot90(turns, (2, 3)) for turns in range(4)]).flatten(2)
        for part in images[order].split([1100, 100, len(images) - 1200])
    ]


def sample(classes: Tensor, tasks: int, rng: torch.Generator) -> tuple[Task, Task]:
    """A support and a query set for each task, of one drawing per class and no drawing in both."""
    chosen = torch.rand(tasks, len(classes), generator=rng).topk(WAYS, sorted=False).indices
    chosen = chosen.gather(1, torch.rand(tasks, WAYS, generator=rng).argsort(1))
    drawings = torch.rand(tasks, WAYS, classes.shape[1], generator=rng).topk(2).indices
    labels = torch.arange(WAYS).repeat(tasks, 1)
    support, query = ((classes[chosen, drawings[..., i]] / 255, labels) for i in range(2))
    return support, query


def network() -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([784, 256, 128, 64, 64]):
        norm = nn.BatchNorm1d(outputs, eps=1e-3, track_running_stats=False)
        layers += [nn.Linear(inputs, outputs), norm, nn.ReLU()]
    net = nn.Sequential(*layers, nn.Linear(64, WAYS))
    for linear in net[::3]:
        nn.init.xavier_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
    return net


def loss(net: nn.Module, task: Task) -> Tensor:
    return F.cross_entropy(net(task[0]), task[1])


def accuracy(net: nn.Module, task: Task) -> Tensor:
    return (net(task[0]).argmax(1) == task[1]).float().mean()


class InSpan(nn.Module):
    """`network()` in a form that takes the same inner steps for half the work.

    Gradient steps change the first layer's weights only within the span of the five support images.
    So each task needs no copy of those weights, just their change in an orthonormal basis of that
    span. This serves training alone: `evaluate` adapts the network itself.
    """

    def __init__(self, net: nn.Sequential) -> None:
        super().__init__()
        self.change = nn.Parameter(torch.zeros(net[0].out_features, WAYS))
        self.bias, self.rest = net[0].bias, net[1:]

    def forward(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        unadapted, coordinates = inputs
        return self.rest(unadapted + F.linear(coordinates, self.change, self.bias))


@dp.compile
def meta_loss(fast: InSpan, first: Tensor, basis: Tensor, support: Task, query: Task) -> Tensor:
    sets = [((x @ first.T, x @ basis), labels) for x, labels in (support, query)]
    return dp.maml(loss, fast, dp.updaters.SGD(INNER), *sets).losses.mean()


def backward(net: nn.Sequential, fast: InSpan, support: Task, query: Task) -> None:
    basis = torch.linalg.qr(support[0].mT).Q
    meta_loss(fast, net[0].weight, basis, support, query).backward()


@torch.no_grad()
def evaluate(net: nn.Module, classes: Tensor, tasks: int, steps: int) -> str:
    rng = torch.Generator().manual_seed(1)
    sgd = dp.updaters.SGD(INNER)
    options: Any = {"steps": steps, "query_loss": accuracy}
    sets = (sample(classes, 20, rng) for _ in range(tasks // 20))
    scores = 100 * torch.cat([dp.maml(loss, net, sgd, *pair, **options).losses for pair in sets])
    return f"{scores.mean():.1f} +- {1.96 * scores.std() / len(scores) ** 0.5:.1f}%"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of omniglot.npz")
    parser.add_argument("--iterations", type=int, default=60_000, help="of the cosine schedule")
    parser.add_argument("--stop", type=int, help="an earlier iteration at which to stop")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to and resume from")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    train, validation, test = splits(options.data)
    net, rng = network(), torch.Generator().manual_seed(0)
    fast = InSpan(net)
    optimizer = torch.optim.Adam(net.parameters(), OUTER, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.iterations)
    parts: dict[str, Any] = {"net": net, "optimizer": optimizer, "schedule": schedule}
    began = time.process_time()
    if options.checkpoint and options.checkpoint.exists():
        saved = torch.load(options.checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        rng.set_state(saved["rng"])
        began -= saved["seconds"]

    for iteration in range(schedule.last_epoch + 1, (options.stop or options.iterations) + 1):
        optimizer.zero_grad()
        backward(net, fast, *sample(train, TASKS, rng))
        optimizer.step()
        schedule.step()
        if iteration % 1000 == 0:
            score, seconds = evaluate(net, validation, 400, 1), time.process_time() - began
            print(f"iteration {iteration}: validation {score}, {seconds:.0f} CPU s", flush=True)
            if options.checkpoint:
                saved = {name: part.state_dict() for name, part in parts.items()}
                torch.save(saved | {"rng": rng.get_state(), "seconds": seconds}, options.checkpoint)
    print(f"test, after 3 steps: {evaluate(net, test, 1000, 3)}")
    print(f"{schedule.last_epoch} iterations, {time.process_time() - began:.0f} CPU s")


if __name__ == "__main__":
    main()
