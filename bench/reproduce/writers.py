"""Omniglot's 1000 writers as unequal clients: their gradients and a round, against plain loops.

Run with `python -m bench.reproduce.writers --data DIR`. A writer is one drawer of one alphabet, and
the task is to name the alphabet.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import diffparams as dp
from bench.models import Batch, cross_entropy, mlp
from bench.reproduce import mnist

LR = 0.1


def writers(folder: Path) -> list[Batch]:
    with np.load(folder / "omniglot.npz", allow_pickle=False) as archive:
        images = torch.from_numpy(archive["images"]).flatten(2) / 255
        labels = torch.from_numpy(np.unique(archive["alphabet"], return_inverse=True)[1])
    alphabets = [labels == label for label in labels.unique()]
    return [(x, labels[own]) for own in alphabets for x in images[own].unbind(1)]


def _timed(name: str, fn: Callable[[], Any]) -> Any:
    start = time.process_time()
    result = fn()
    print(f"{name}: {time.process_time() - start:.2f} s of CPU")
    return result


def compare(net: nn.Module, batches: list[Batch]) -> None:
    sizes = [len(x) for x, _ in batches]
    print(f"{len(batches)} writers of {min(sizes)} to {max(sizes)} examples")

    def loop() -> tuple[torch.Tensor, torch.Tensor]:
        norms, total = [], 0
        for size, batch in zip(sizes, batches, strict=True):
            grads = torch.autograd.grad(cross_entropy(net, batch), list(net.parameters()))
            vector = nn.utils.parameters_to_vector(grads)
            norms.append(vector.norm())
            total += size * vector
        return torch.stack(norms), total

    norms, total = _timed("loop", loop)
    for separable in (False, True):
        job = cross_entropy, net, dp.clients(batches, separable=separable)
        stats = _timed(f"{separable=}", lambda job=job: dp.client_stats(*job, weights=sizes))
        print(f"  largest error of a norm: {(stats.norms / norms - 1).abs().max():.0e}")
    job = cross_entropy, net, dp.updaters.SGD(LR), dp.clients(batches)
    model = _timed("a round", lambda: dp.federated_round(*job, weights=sizes).model)
    change, expected = dp.ravel(model)[0] - dp.ravel(net)[0], -LR * total / sum(sizes)
    print(f"  error of the change: {(change - expected).norm() / expected.norm():.0e}")


def main() -> None:
    options = mnist.parser(__doc__).parse_args()
    with mnist.timed_run(options.seed):
        compare(mlp(784, 200, 200, 50), writers(options.data))


if __name__ == "__main__":
    main()
