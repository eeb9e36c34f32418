"""Meta-train an updater network through an unroll, and compare it with tuned SGD and Adam."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

import diffparams as dp
from diffparams._tools.demo import ranks
from diffparams._tools.demo.data import CLASSES, Images
from diffparams._tools.demo.workers import loss

STEPS = 20
BATCH = 32
HIDDEN = 16
QUERY = 256
TUNING_TASKS = 16
HELD_OUT_TASKS = 64
SNAPSHOT_EVERY = 40

State = tuple[Tensor, Tensor, Tensor]
"""The running means of each weight's gradient and of its square, and the time."""


class Task(NamedTuple):
    """Train a new network on `batches`, one per step; score it on the other images of `query`."""

    net: nn.Module
    batches: Images
    query: Images


def new_task(images: Images) -> Task:
    pixels = images.x.shape[1]
    net = nn.Sequential(nn.Linear(pixels, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, CLASSES))
    order = torch.randperm(len(images.x))
    batches = order[torch.randint(QUERY, len(order), (STEPS, BATCH))]
    return Task(net.to(images.x.device), images.pick(batches), images.pick(order[:QUERY]))


class LearnedUpdater(dp.Updater):
    """One small network looks at each weight's gradients, and chooses that weight's step."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2))

    def init(self, params: Mapping[str, Tensor]) -> State:
        weights, _ = dp.ravel(params)
        return torch.zeros_like(weights), torch.zeros_like(weights), weights.new_zeros(())

    def update(
        self,
        grads: Mapping[str, Tensor],
        state: State,
        params: Mapping[str, Tensor],
        **extra: object,
    ) -> tuple[dict[str, Tensor], State]:
        weights, unravel = dp.ravel(params)
        grad, _ = dp.ravel(grads)
        mean, square, time = state
        mean = 0.7 * mean + 0.3 * grad
        square = 0.9 * square + 0.1 * grad**2
        # Dividing by the typical gradient of the weight and of its tensor leaves inputs near 1.
        shared, _ = dp.ravel([part.mean().expand_as(part) for part in unravel(square).values()])
        scale = (square + shared + 1e-12).rsqrt()
        fan_in, _ = dp.ravel([torch.full_like(p, math.log(p[0].numel())) for p in params.values()])
        features = [
            grad * scale,
            mean * scale,
            square * scale**2,
            weights,
            fan_in / 2 - 1.5,  # On a log scale; it tells the layers and the biases apart.
            time.expand_as(grad),
        ]
        # With unbounded outputs, a large weight could ask for ever larger steps.
        rate, push = self.net(torch.stack(features, dim=1)).tanh().unbind(1)
        step = 0.03 * (2 * rate).exp() * (mean + push * grad) * scale
        return unravel(weights - step), (mean, square, time + 2 / STEPS)


def new_tasks(images: Images, count: int) -> Task:
    """Return this rank's share of `count` tasks, as one stack."""
    return dp.stack(ranks.share([new_task(images) for _ in range(count)]))


def meta_loss(updater: dp.Updater, images: Images) -> Tensor:
    """Return the query loss after training on a new task, or the mean over one task a rank."""
    if ranks.count() > 1:
        return query_losses(updater, new_tasks(images, ranks.count()), compile=True).mean()
    task = new_task(images)
    trained = dp.adapt(loss, task.net, updater, dp.per_step(task.batches), compile=True).model
    return trained.run(loss, task.query)[0]


def query_losses(updater: dp.Updater, tasks: Task, *, compile: bool = False) -> Tensor:
    """Return the query loss that `updater` reaches on each task of every rank."""
    support = dp.per_step(tasks.batches)
    result = dp.maml(
        loss, tasks.net, updater, support, tasks.query, compile=compile, group=ranks.group()
    )
    return result.losses


def meta_train(images: Images, tuning: Task, meta_steps: int) -> LearnedUpdater:
    """Meta-train an updater, and return the snapshot of it that does best on `tuning`.

    Meta-training can stray to steps so large that the unroll is chaotic and its gradient useless.
    """
    updater = LearnedUpdater().to(images.x.device)
    optimizer = torch.optim.Adam(updater.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, meta_steps)
    progress = tqdm(range(meta_steps), "meta-training", disable=ranks.index() > 0)
    snapshots = []
    for step in progress:
        query_loss = meta_loss(updater, images)
        optimizer.zero_grad()
        query_loss.backward()  # Through all the steps, to the updater's own weights.
        nn.utils.clip_grad_norm_(updater.parameters(), 0.3)
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{query_loss.item():.3f}", refresh=False)
        if (meta_steps - 1 - step) % SNAPSHOT_EVERY == 0:
            snapshots.append(copy.deepcopy(updater))
    return min(snapshots, key=lambda snapshot: mean_score(snapshot, tuning))


@torch.no_grad()
def score(updater: dp.Updater, tasks: Task) -> Tensor:
    return query_losses(updater, tasks)


def mean_score(updater: dp.Updater, tasks: Task) -> float:
    return score(updater, tasks).mean().nan_to_num(math.inf).item()


def tune(
    name: str, make: Callable[[float, float], dp.Updater], tasks: Task
) -> tuple[str, dp.Updater]:
    """Find the best `make(lr, momentum)` on `tasks`, on a coarse grid and then on a fine one."""

    def best(rates: list[float]) -> tuple[float, float]:
        grid = [(lr, momentum) for lr in rates for momentum in (0.0, 0.5, 0.75, 0.9, 0.95)]
        return min(
            tqdm(grid, f"tuning {name}", leave=False, disable=ranks.index() > 0),
            key=lambda point: mean_score(make(*point), tasks),
        )

    lr, _ = best([3.0**power for power in range(-5, 2)])
    lr, momentum = best([lr * 3 ** (power / 4) for power in range(-3, 4)])
    return f"{name}, lr {lr:.2g}, momentum {momentum}", make(lr, momentum)


def show(train: Images, held_out: Images, meta_steps: int) -> None:
    """Print the three updaters' losses on the same tasks, made of images that none has seen."""
    shape = f"{train.x.shape[1]}-{HIDDEN}-{CLASSES}"
    print(f"\n2. An updater network learns to train a new {shape} MLP in {STEPS} steps", flush=True)
    tasks = new_tasks(train, TUNING_TASKS)
    learned = meta_train(train, tasks, meta_steps)
    updaters = [
        tune("SGD", dp.updaters.SGD, tasks),
        tune("Adam", lambda lr, momentum: dp.updaters.Adam(lr, (momentum, 0.999)), tasks),
        ("Learned updater", learned),
    ]
    tasks = new_tasks(held_out, HELD_OUT_TASKS)
    print(f"Held-out loss, with its standard error over {HELD_OUT_TASKS} tasks:")
    for name, updater in updaters:
        losses = score(updater, tasks)
        print(f"  {name:<32}{losses.mean():.3f} +- {losses.std() / HELD_OUT_TASKS**0.5:.3f}")
