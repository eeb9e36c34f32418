"""`Celo.pretrained()` against AdamW, Muon and its untrained network, on tasks that it never saw.

python -m bench.reproduce.celo --data DATA_FOLDER [mlp cnn transformer]

Every optimiser gets the same steps, schedule, weight decay and sweep of rates. The rate is chosen
on a validation set with a seed of its own, and then three other seeds are scored on a test set.
"""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffparams as dp
from bench import models

STEPS, WARM_UP, DECAY, BETAS = 500, 25, 0.01, (0.9, 0.95)
RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)
TUNING_SEED, SEEDS = 100, (0, 1, 2)
CONTEXT = 64


class Task(NamedTuple):
    """How to make the network, the size of a batch, and three sets of examples."""

    net: Callable[[], nn.Module]
    batch: int
    training: models.Batch
    validation: models.Batch
    test: models.Batch


class Transformer(nn.Module):
    def __init__(self, tokens: int, width: int = 64) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(tokens, width)
        self.place_embedding = nn.Embedding(CONTEXT, width)
        options: Any = {"dropout": 0.0, "activation": "gelu", "batch_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, norm_first=True, **options)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, tokens))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.token_embedding(ids) + self.place_embedding.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x).mT


def _cnn() -> nn.Module:
    blocks = [(nn.Conv2d(a, b, 3), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 8), (8, 16))]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), *models.mlp(400, 64, 10))


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), *models.mlp(784, 128, 128, 128, 10))


def digits(net: Callable[[], nn.Module], batch: int, folder: Path) -> Task:
    with np.load(folder / "mnist.npz") as file:
        x, x_test = (torch.tensor(file[f"x_{s}"])[:, None] / 255 for s in ("train", "test"))
        y, y_test = (torch.tensor(file[f"y_{s}"]).long() for s in ("train", "test"))
    training, validation = zip(x.split(50_000), y.split(50_000), strict=True)
    return Task(net, batch, training, validation, (x_test, y_test))


def shakespeare(folder: Path) -> Task:
    letters, ids = torch.tensor(list((folder / "tinyshakespeare.txt").read_bytes())).unique(
        return_inverse=True
    )
    parts = ids.tensor_split([len(ids) * 18 // 20, len(ids) * 19 // 20])
    texts = [p.unfold(0, CONTEXT + 1, n) for p, n in zip(parts, (1, CONTEXT, CONTEXT), strict=True)]
    return Task(partial(Transformer, len(letters)), 16, *[(t[:, :-1], t[:, 1:]) for t in texts])


TASKS: dict[str, Callable[[Path], Task]] = {
    "mlp": partial(digits, _mlp, 128),
    "cnn": partial(digits, _cnn, 64),
    "transformer": shakespeare,
}


class Muon(dp.Updater):
    """Muon for what Celo treats as a matrix, kernels included, and AdamW for the rest.

    torch's own Muon computes in bfloat16, which a CPU without such instructions is very slow at.
    """

    def __init__(self, lr: float, weight_decay: float) -> None:
        super().__init__()
        muon = dp.updaters.Muon(lr, weight_decay, adjust_lr_fn="match_rms_adamw")
        self.rules = nn.ModuleList([dp.updaters.AdamW(lr, BETAS, weight_decay=weight_decay), muon])

    @staticmethod
    def _split(tensors: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        matrices = {n: t.flatten(1) for n, t in tensors.items() if t.ndim > 1 and "emb" not in n}
        return {n: t for n, t in tensors.items() if n not in matrices}, matrices

    def init(self, params: Any) -> Any:
        return [rule.init(own) for rule, own in zip(self.rules, self._split(params), strict=True)]

    def update(self, grads: Any, state: Any, params: Any, **extra: Any) -> Any:
        jobs = zip(self.rules, self._split(grads), state, self._split(params), strict=True)
        (rest, first), (matrices, second) = (rule.update(*job) for rule, *job in jobs)
        return {n: (rest | matrices)[n].view_as(p) for n, p in params.items()}, [first, second]


def adamw(net: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(net.parameters(), lr, BETAS, weight_decay=DECAY, fused=True)


def deployed(make: Any, net: nn.Module, lr: float) -> torch.optim.Optimizer:
    return dp.updaters.to_torch(make(lr, weight_decay=DECAY), net)


OPTIMISERS: dict[str, Callable[[nn.Module, float], torch.optim.Optimizer]] = {
    "Celo.pretrained()": partial(deployed, dp.updaters.Celo.pretrained),
    "AdamW": adamw,
    "Muon": partial(deployed, Muon),
    "Celo, untrained": partial(deployed, dp.updaters.Celo),
}


def _schedule(step: int) -> float:
    return min((step + 1) / WARM_UP, (1 + math.cos(math.pi * step / STEPS)) / 2)


def train(task: Task, name: str, lr: float, seed: int, held_out: models.Batch) -> Tensor:
    """The held-out loss, and the milliseconds of a whole step and of the optimiser's part."""
    torch.manual_seed(seed)
    net, (x, y) = task.net(), task.training
    batches = torch.randint(len(x), (STEPS, task.batch))
    optimizer = OPTIMISERS[name](net, lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, _schedule)
    start, stepping = time.process_time(), 0.0
    for rows in batches:
        net.zero_grad()
        models.cross_entropy(net, (x[rows], y[rows])).backward()
        before = time.process_time()
        optimizer.step()
        scheduler.step()
        stepping += time.process_time() - before
    times = [1000 * seconds / STEPS for seconds in (time.process_time() - start, stepping)]
    with torch.no_grad():
        loss = F.cross_entropy(torch.cat([*map(net, held_out[0].split(200))]), held_out[1])
    return torch.tensor([loss.nan_to_num(math.inf).item(), *times])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--data", type=Path, required=True, help="MNIST's and Shakespeare's folder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for title in options.tasks:
        task = TASKS[title](options.data)
        for name in OPTIMISERS:
            sweep = {lr: train(task, name, lr, TUNING_SEED, task.validation)[0] for lr in RATES}
            lr = min(sweep, key=sweep.__getitem__)
            losses, *times = torch.stack([train(task, name, lr, s, task.test) for s in SEEDS]).T
            print(
                f"{title}, {name}: {losses.mean():.4f} +- {losses.std():.4f} at lr={lr}; "
                f"{times[0].median():.1f} ms a step, of which the optimiser {times[1].median():.1f}"
                f"; sweep {' '.join(f'{loss:.3f}' for loss in sweep.values())}",
                flush=True,
            )


if __name__ == "__main__":
    main()
