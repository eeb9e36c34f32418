"""Time workloads with one accelerator on and off, in turns, on one core."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from bench import harness, machine
from bench.workload import Contender, Workload, discover
from diffparams._compile.accelerator import CPU_LOOP, CPU_MATMUL
from diffparams._utils import accelerators

T = TypeVar("T")

JOBS = {
    "factored": ["clipped/ours", "mlp/ours", "federated-mlp/ours", "paper-mlp/ours"],
    "cpu_matmul": ["workers/ours-compiled"],
    "cpu_loop": ["maml1/ours-compiled", "maml5/ours-compiled", "unroll-adam/ours-compiled"],
    "bare_steps": ["rollout/ours"],
    "folded": ["hessian/ours"],
}
"""For each accelerator, some `workload/contender`."""
NATIVE = {"cpu_matmul": CPU_MATMUL, "cpu_loop": CPU_LOOP}
"""These can be turned off one by one. The others share a switch, so their jobs use no other."""
SWITCH = "DIFFPARAMS_ACCELERATORS"


@contextlib.contextmanager
def turned_off(name: str) -> Iterator[None]:
    """Run a block without the accelerator `name`."""
    with contextlib.ExitStack() as stack:
        if name in NATIVE:
            stack.callback(setattr, NATIVE[name], "failure", NATIVE[name].failure)
            NATIVE[name].failure = "the benchmark turned it off"
        else:
            stack.callback(os.environ.update, {SWITCH: os.environ.get(SWITCH, "1")})
            os.environ[SWITCH] = "0"
        yield


def without(name: str, contender: Contender) -> Contender:
    """Return `contender`, built and run without the accelerator `name`."""

    def call(fn: Callable[[], T]) -> T:
        with turned_off(name):
            return fn()

    return dataclasses.replace(
        contender, build=lambda: functools.partial(call, call(contender.build))
    )


def compare(
    name: str, workload: Workload, contender: str, options: argparse.Namespace
) -> tuple[str, bool]:
    """Return the cells of a row of the table, and whether both sides could be timed."""
    ours = workload.contenders[contender]
    both = {"with": ours, "without": without(name, ours)}
    workload = dataclasses.replace(workload, contenders={**workload.contenders, **both})
    on, off = harness.measure(workload, list(both), options.device, options.seconds)
    if not (on.seconds and off.seconds):
        return f"{on.status} | {off.status} | {on.note or off.note}", False
    return f"{1e3 * on.seconds:.3g} | {1e3 * off.seconds:.3g} | {on.speedup(off):.2f}x", True


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.accelerators", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="accelerator", help=f"{', '.join(JOBS)} (default: all)")
    add("--jobs", nargs="+", metavar="WORKLOAD/CONTENDER", help="in place of the usual ones")
    add("--device", default="cpu", type=torch.device, help="a torch device (default: cpu)")
    add("--seconds", type=float, default=10, help="to time each job")
    options = parser.parse_args()
    for name in options.names:
        if name not in JOBS:
            parser.error(f"there is no accelerator {name!r}. Choose from {', '.join(JOBS)}.")
    if not accelerators.enabled():
        parser.error(f"the accelerators are off: {accelerators.obstacle()}.")
    return options


def main() -> int:
    options = parse_options()
    machine.confine(1, options.device)
    print("| accelerator | job | with, ms | without, ms | gain |\n|---|---|---:|---:|---:|")
    workloads = discover()
    status = 0
    for name in options.names or JOBS:
        if name in NATIVE and NATIVE[name].get() is None:
            print(f"| {name} | off: {NATIVE[name].failure or 'it is not available here'} | | | |")
            continue
        for job in options.jobs or JOBS[name]:
            workload, _, contender = job.partition("/")
            torch.manual_seed(0)
            cells, is_timed = compare(name, workloads[workload](options.device), contender, options)
            print(f"| {name} | {job} | {cells} |", flush=True)
            if not is_timed:
                status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
