"""What the scripts on MNIST share."""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from bench.models import Batch


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the .npz files")
    parser.add_argument("--seed", type=int, default=0)
    return parser


@torch.no_grad()
def accuracy(net: Callable[[Tensor], Tensor], data: Batch) -> float:
    guesses = torch.cat([net(x).argmax(1) for x in data[0].split(1000)])
    return (guesses == data[1]).float().mean().item()


@contextlib.contextmanager
def timed_run(seed: int) -> Iterator[None]:
    """One seeded run on one thread, which ends by printing its time."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    start = time.process_time()
    yield
    print(f"{time.process_time() - start:.0f} s of CPU", flush=True)
