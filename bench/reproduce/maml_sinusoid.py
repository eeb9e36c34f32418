"""MAML on sinusoids: Finn, Abbeel and Levine 2017 (arXiv 1703.03400), Table 2.

Run with `python -m bench.reproduce.maml_sinusoid`. The settings are the paper's, and the test
tasks are scored once, with the weights of the last iteration.
"""

from __future__ import annotations

import argparse
import math
import time

import torch
from torch import nn
from tqdm import trange

import diffparams as dp
from bench.models import Batch, mlp, squared_error

PUBLISHED = {1: 0.67, 5: 0.38, 10: 0.35}
INNER_LR = 0.01


def sinusoids(tasks: int, shots: int, queries: int) -> tuple[Batch, Batch]:
    """Support and query points `(x, y)` of new tasks, each `[tasks, points, 1]`."""
    amplitude = torch.empty(tasks, 1, 1).uniform_(0.1, 5)
    phase = torch.empty(tasks, 1, 1).uniform_(0, math.pi)
    xs = (torch.empty(tasks, points, 1).uniform_(-5, 5) for points in (shots, queries))
    support, query = ((x, amplitude * torch.sin(x - phase)) for x in xs)
    return support, query


def meta_train(iterations: int) -> nn.Module:
    net = mlp(1, 40, 40, 1)
    for layer in net[::2]:
        nn.init.trunc_normal_(layer.weight, std=0.01, a=-0.02, b=0.02)
        nn.init.zeros_(layer.bias)
    sgd, adam = dp.updaters.SGD(INNER_LR), torch.optim.Adam(net.parameters(), 1e-3, fused=True)
    for _ in trange(iterations, disable=None):
        tasks = dp.maml(squared_error, net, sgd, *sinusoids(25, 10, 10), compile=True)
        adam.zero_grad()
        tasks.losses.mean().backward()
        adam.step()
    return net


@torch.no_grad()
def report(net: nn.Module) -> None:
    support, query = sinusoids(600, 5, 100)
    sgd = dp.updaters.SGD(INNER_LR)
    for steps, published in PUBLISHED.items():
        losses = dp.maml(squared_error, net, sgd, support, query, steps=steps).losses
        margin = 1.96 * losses.std() / math.sqrt(len(losses))
        print(f"{steps:2} steps: 5-shot MSE {losses.mean():.3f} +- {margin:.3f}; paper {published}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=70_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    wall, cpu = time.perf_counter(), time.process_time()
    report(meta_train(options.iterations))
    print(f"{time.perf_counter() - wall:.0f} s, of which {time.process_time() - cpu:.0f} s of CPU")


if __name__ == "__main__":
    main()
