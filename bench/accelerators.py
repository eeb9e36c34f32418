"""Time workloads with one accelerator on and off, in turns, on one core."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from typing import Any

import torch

from bench import harness, machine
from bench.workload import Contender, discover
from diffparams._utils import accelerators

JOBS = {
    "factored": ["clipped/ours", "mlp/ours", "federated-mlp/ours"],
    "cpu_matmul": ["workers/ours-compiled"],
    "cpu_loop": ["maml1/ours-compiled", "maml5/ours-compiled", "unroll-adam/ours-compiled"],
    "bare_steps": ["rollout/ours", "epochs-mlp/ours"],
    "folded": ["hessian/ours"],
}
"""For each accelerator, some `workload/contender`."""


def without(accelerator: accelerators.Accelerator, contender: Contender) -> Contender:
    def off(fn: Any) -> Any:
        was, accelerator.failure = accelerator.failure, "the benchmark turned it off"
        try:
            return fn()
        finally:
            accelerator.failure = was

    return dataclasses.replace(
        contender, build=lambda: functools.partial(off, off(contender.build))
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.accelerators", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="accelerator", help=f"{', '.join(JOBS)} (default: all)")
    add("--jobs", nargs="+", metavar="WORKLOAD/CONTENDER", help="in place of the usual ones")
    add("--device", default="cpu", type=torch.device, help="a torch device (default: cpu)")
    add("--seconds", type=float, default=10, help="to time each job")
    options = parser.parse_args()
    if unknown := set(options.names) - JOBS.keys():
        parser.error(f"there is no accelerator {min(unknown)!r}. Choose from {', '.join(JOBS)}.")
    machine.confine(1, options.device)
    print("| accelerator | job | with, ms | without, ms | gain |\n|---|---|---:|---:|---:|")
    status, known = 0, discover()
    for accelerator in (a for a in accelerators.ALL if a.name in (options.names or JOBS)):
        if obstacle := accelerator.obstacle():
            print(f"| {accelerator.name} | off: {obstacle} | | | |")
            continue
        for job in options.jobs or JOBS[accelerator.name]:
            name, _, contender = job.partition("/")
            torch.manual_seed(0)
            workload = known[name](options.device)
            ours = workload.contenders[contender]
            both = {"with": ours, "without": without(accelerator, ours)}
            workload = dataclasses.replace(workload, contenders={**workload.contenders, **both})
            on, off = harness.measure(workload, list(both), options.device, options.seconds)
            if on.seconds and off.seconds:
                figures = (
                    f"{1e3 * on.seconds:.3g} | {1e3 * off.seconds:.3g} | {on.speedup(off):.2f}x"
                )
            else:
                status, figures = 1, f"{on.status} | {off.status} | {on.note or off.note}"
            print(f"| {accelerator.name} | {job} | {figures} |", flush=True)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
