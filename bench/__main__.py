"""Time diffparams and its peers side by side, after checking every result."""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import torch

from bench import harness, machine, report
from bench.workload import discover


def _parser(known: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="workload", help=f"{', '.join(known)} (default: all)")
    add("--device", default="cpu", help="a torch device (default: cpu)")
    add("--threads", type=int, default=1, help="how many cores the process may use (default: 1)")
    add("--json", action="store_true", help="print JSON in place of tables")
    add("--only", default="*", metavar="NAMES", help="contenders to run, such as 'ours*,jax'")
    add("--seconds", type=float, default=10, help="to time a workload, in 1 to 50 rounds")
    add("--cold", action="store_true", help="start from an empty compile cache")
    add("--tf32", action="store_true", help="on a GPU, leave TF32 at each library's default")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. The status is 1 if one of our own contenders failed or was wrong."""
    known = discover()
    parser = _parser(list(known))
    options = parser.parse_args(argv)
    if unknown := [name for name in options.workloads if name not in known]:
        parser.error(f"there is no workload {unknown[0]!r}. Choose from {', '.join(known)}.")
    try:
        device = torch.empty(0, device=options.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"--device {options.device} cannot be used: {str(error).splitlines()[0]}")
    try:
        machine.confine(options.threads, device, tf32=options.tf32)
    except ValueError as error:
        parser.error(str(error))

    setting = machine.describe(device)
    if not options.json:
        print(", ".join(f"{key}: {value}" for key, value in setting.items()))
    results: dict[str, Any] = {}
    patterns, offered = options.only.split(","), set()
    with tempfile.TemporaryDirectory() as empty:
        if options.cold:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        for name in options.workloads or known:
            torch.manual_seed(0)
            workload = known[name](device)
            offered |= workload.contenders.keys()
            names = [n for n in workload.contenders if any(fnmatch.fnmatch(n, p) for p in patterns)]
            if device.type != "cuda" and "cuda-graphs" not in patterns:
                names = [name for name in names if name != "cuda-graphs"]
            if not names:
                continue
            if options.tf32:
                # The contenders then round to ten bits, each in places of its own.
                workload = dataclasses.replace(workload, tolerance=max(workload.tolerance, 0.05))
            rows = harness.measure(workload, names, device, options.seconds)
            results[name] = report.summary(workload, rows)
            if not options.json:
                print(f"\n{report.table(name, results[name])}", flush=True)
    if not results:
        parser.error(f"--only {options.only} matches none of {', '.join(sorted(offered))}.")
    if options.json:
        print(json.dumps({"machine": setting, "workloads": results}, indent=2))
    ours = [r for w in results.values() for r in w["contenders"] if r["name"].startswith("ours")]
    return int(any(row["status"] in ("wrong", "failed") for row in ours))


if __name__ == "__main__":
    sys.exit(main())
