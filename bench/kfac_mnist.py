"""How many steps K-FAC needs for Adam's training loss after five epochs of MNIST.

Each optimiser gets four learning rates and its defaults otherwise, the same initial weights and
the same batches. The loss is that of the whole training set, and is measured outside the timing.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import diffparams as dp
from bench import models

BATCH, EPOCHS, LOOK_EVERY = 256, 5, 39
ADAM_RATES = (3e-4, 1e-3, 3e-3, 1e-2)
KFAC_RATES = (3e-3, 1e-2, 3e-2, 1e-1)

Make = Callable[[nn.Module], torch.optim.Optimizer]


def train(
    make: Make, data: models.Batch, steps: int, every: int
) -> Iterator[tuple[int, float, float]]:
    """`(steps, wall seconds, loss)`, once in `every` steps."""
    torch.manual_seed(0)
    net, (x, y) = models.mlp(784, 200, 200, 10), data
    orders = [torch.randperm(len(x))[: len(x) // BATCH * BATCH] for _ in range(EPOCHS)]
    optimizer, seconds = make(net), 0.0
    for step, rows in enumerate(torch.cat(orders).split(BATCH)[:steps], 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        models.cross_entropy(net, (x[rows], y[rows])).backward()
        optimizer.step()
        seconds += time.perf_counter() - start
        if step % every == 0:
            with torch.no_grad():
                loss = models.cross_entropy(net, data).item()
            yield step, seconds, loss


def _adam(net: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.Adam(net.parameters(), lr, fused=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.kfac_mnist", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds mnist.npz, with x_train and y_train")
    parser.add_argument("--fisher", choices=["empirical", "sampled"], default="empirical")
    options = parser.parse_args()
    torch.set_num_threads(1)
    arrays = np.load(options.folder / "mnist.npz", allow_pickle=False)
    data = torch.tensor(arrays["x_train"]).flatten(1) / 255, torch.tensor(arrays["y_train"]).long()
    steps = EPOCHS * (len(data[0]) // BATCH)

    target = float("inf")
    for lr in ADAM_RATES:
        [(_, seconds, loss)] = train(partial(_adam, lr=lr), data, steps, steps)
        target = min(target, loss)
        print(
            f"Adam   lr {lr:<6g} loss {loss:.4f} after {steps} steps, {seconds:.1f} s", flush=True
        )
    for lr in KFAC_RATES:
        make = partial(dp.KFAC, lr=lr, fisher=options.fisher)
        for step, seconds, loss in train(make, data, steps // 2, LOOK_EVERY):
            outcome = f"loss {loss:.4f} after {step} steps, {seconds:.1f} s"
            if loss <= target:
                outcome += f": reached in {step / steps:.2f} of Adam's steps"
                break
        print(f"K-FAC  lr {lr:<6g} {outcome}", flush=True)


if __name__ == "__main__":
    main()
