"""Time per step and extra memory of `Checkpoint`, as an unroll grows to 100,000 steps.

python -m bench.long_unroll [STEPS...]
"""

from __future__ import annotations

import resource
import sys
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffparams as dp
from bench import models


def hypergradient(steps: int) -> Tensor:
    """The unroll-adam workload, with each step's batch picked from a data set."""
    torch.manual_seed(0)
    net, x = models.mlp(64, 64, 64, 10, activation=nn.Tanh), torch.randn(200, 32, 64)
    y = (x @ torch.randn(64, 10)).argmax(-1)

    def loss(net: nn.Module, index: Tensor) -> Tensor:
        return F.cross_entropy(net(x[index][0]), y[index][0])

    lr = torch.tensor(1e-5, requires_grad=True)
    batches = dp.per_step(torch.randint(1, len(x), (steps, 1)))
    method = dp.methods.Checkpoint()
    adapted = dp.adapt(loss, net, dp.updaters.Adam(lr), batches, method=method, compile=True)
    return torch.autograd.grad(loss(adapted.model, torch.tensor([0])), lr)[0]


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    torch.set_num_threads(1)
    hypergradient(16)
    before = peak_megabytes()
    print("| steps | ms per step | growth of peak memory, MB |\n|---:|---:|---:|")
    for steps in sorted(map(int, sys.argv[1:])) or (1_000, 10_000, 100_000):
        start = time.process_time()
        assert hypergradient(steps).isfinite()
        each, extra = (time.process_time() - start) / steps, peak_megabytes() - before
        print(f"| {steps:,} | {each * 1e3:.2f} | {extra:.0f} |", flush=True)


if __name__ == "__main__":
    main()
