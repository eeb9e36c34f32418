"""The demo's command line."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from diffparams._tools.demo import data, learned, ranks, workers


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m diffparams",
        description="Take 25 workers' gradients in one pass, then meta-train an updater network.",
    )
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="the folder of mnist.npz (default: 8x8 digits)"
    )
    parser.add_argument(
        "--meta-steps", type=int, default=400, metavar="N", help="for the updater (default: 400)"
    )
    options = parser.parse_args(argv)
    if options.meta_steps < 1:
        parser.error(f"--meta-steps must be at least 1, not {options.meta_steps}.")
    try:
        if options.data is None:
            name = "scikit-learn's digits"
            train, held_out = data.digits()
        else:
            name = "MNIST"
            train, held_out = data.mnist(options.data)
    except (ModuleNotFoundError, OSError, ValueError) as error:
        parser.error(str(error))

    start = time.perf_counter()
    with ranks.joined() as device:
        if ranks.count() > learned.TUNING_TASKS:
            parser.error(f"the demo has work for at most {learned.TUNING_TASKS} ranks.")
        train = train.to(device)
        held_out = held_out.to(device)
        where = device.type
        if ranks.count() > 1:
            where = f"{ranks.count()} {device.type} ranks"
        print(f"{name}: {len(train.x)} training and {len(held_out.x)} held-out images, on {where}.")
        # Every rank makes the same problems from this seed, and takes its share of them.
        torch.manual_seed(0)
        workers.show(train)
        learned.show(train, held_out, options.meta_steps)
        print(f"\nFinished in {time.perf_counter() - start:.0f} s.")
