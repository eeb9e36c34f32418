"""Run the GPU's tests and the benchmark within a fixed time, and write the table for the docs."""

from __future__ import annotations

import argparse
import collections
import contextlib
import datetime
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "running.md"
START, END = "<!-- make gpu-report writes from here -->", "<!-- to here -->"

NEEDED = ("optree", "tqdm", "pytest", "hypothesis")
SUITE_NEEDS = ("transformers", "peft", "sklearn", "matplotlib")
CONTENDERS = "loop,higher,ours,ours-compiled,jax*"


class Job(NamedTuple):
    """A workload; and its target, as a speed-up over a baseline and no slower than JAX."""

    workload: str
    target: tuple[float, str] | None = None
    tf32: bool = False

    @property
    def label(self) -> str:
        return f"{self.workload}, default TF32" if self.tf32 else self.workload


JOBS = [
    Job("workers", (15, "loop")),
    Job("mlp", (20, "loop")),
    Job("maml5", (100, "higher")),
    Job("federated"),
    Job("cnn"),
    Job("cnn", tf32=True),
    Job("unroll-sgd"),
]
PLANNED = ["mlp-64x4", "mlp-1024x512", "resnet20", "charlstm", "--verbs", "grads", "round", "maml"]
"""On an accelerator the planner always vectorises. These show whether a loop would have won."""
SUITES = {
    "the device's own tests": ["tests/device/accelerated"],
    "the other tests": ["tests", "--ignore-glob", "*/device", "-m", "not cpu"],
}


def run(
    arguments: Sequence[str], log: Path, deadline: float, variables: Mapping[str, str]
) -> int | None:
    """Python's exit status; or None, if it and all that it started were killed at the deadline."""
    with log.open("w") as out, log.with_suffix(".err").open("w") as errors:
        if time.monotonic() >= deadline:
            return None
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            stdout=out,
            stderr=errors,
            cwd=ROOT,
            env=os.environ | variables,
            start_new_session=True,
        )
        try:
            return process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def missing(modules: Sequence[str]) -> list[str]:
    return [name for name in modules if importlib.util.find_spec(name) is None]


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def tested(paths: Sequence[str], device: str, log: Path, deadline: float) -> tuple[str, bool]:
    """The outcome of some tests in words, and whether some passed and none went wrong."""
    workers = [] if missing(["xdist"]) or _cores() < 4 else ["-n", str(min(8, _cores() // 2))]
    arguments = ["-m", "pytest", "-v", "--tb=short", "--color=no", "--device", device, *workers]
    status = run([*arguments, *paths], log, deadline, {"DIFFPARAMS_BACKEND": "trace"})
    # A run that is killed prints no summary, so count the line that each test printed.
    outcome = r"(PASSED|FAILED|ERROR|SKIPPED)"
    lines = rf"^(?:\[gw\d+\] \[ *\d+%\] {outcome} |\S+::.* {outcome}\b.*\[ *\d+%\]$)"
    counts = collections.Counter(map("".join, re.findall(lines, log.read_text(), re.MULTILINE)))
    words = [f"{count} {name.lower()}" for name, count in counts.most_common()] or ["none ran"]
    if status is None:
        words.append("then the time ran out")
    elif status:
        words.append(f"exit status {status}")
    wrong = status or counts["FAILED"] or counts["ERROR"]
    return ", ".join(words), counts["PASSED"] > 0 and not wrong


def timed(job: Job, device: str, log: Path, deadline: float) -> tuple[list[str], bool]:
    """A row of the table, and whether none of our contenders went wrong."""
    options = ["--device", device, "--threads", str(min(4, _cores())), "--only", CONTENDERS]
    arguments = ["-m", "bench", job.workload, *options, "--seconds", "3", "--json"]
    arguments += ["--tf32"] * job.tf32
    status = run(arguments, log, deadline, {})
    try:
        found = json.loads(log.read_text())["workloads"][job.workload]
    except json.JSONDecodeError:
        reason = "out of time" if status is None else f"exit status {status}"
        return [job.label, reason, "", "", "", _target(job), ""], not status
    return row(job, found), not status


def planned(device: str, log: Path, deadline: float) -> tuple[list[str], bool]:
    """A line for each job that was timed vectorised and looped, and whether all were right."""
    options = ["--both", "--seconds", "0.3", "--device", device]
    status = run(["-m", "bench.planner", *PLANNED, *options], log, deadline, {})
    return log.read_text().splitlines() + ["The time ran out."] * (status is None), not status


def _target(job: Job) -> str:
    return "" if job.target is None else f"{job.target[0]}x {job.target[1]}, 1x JAX"


def row(job: Job, found: dict[str, Any]) -> list[str]:
    """The cells for a `report.summary`. A target counts as met by our faster form."""
    ours = {c["name"]: c for c in found["contenders"] if c["name"] in ("ours", "ours-compiled")}
    speedups = [
        f"{c['speedup']:.3g}x" if c["status"] == "ok" else c["status"] for c in ours.values()
    ]
    right = [c for c in ours.values() if c["status"] == "ok"]
    best = min(right, key=lambda c: c["seconds"], default={})
    over_jax, verdicts = best.get("speedup_over_jax"), []
    if job.target is not None:
        factor, baseline = job.target
        speedup = best.get("speedup") if found["baseline"] == baseline else None
        for figure, least in ((speedup, factor), (over_jax, 1)):
            verdicts.append(
                "not measured" if figure is None else ("missed", "met")[figure >= least]
            )
    jax = "" if over_jax is None else f"{over_jax:.3g}x"
    return [job.label, found["baseline"], *speedups, jax, _target(job), ", ".join(verdicts)]


def markdown(
    device: torch.device,
    tests: Mapping[str, str],
    rows: Sequence[Sequence[str]],
    plans: Sequence[str],
) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"`{device}`, no GPU"
    header = ["workload", "compared with", "ours", "ours compiled", "best of ours over JAX"]
    table = [[*header, "target", "outcome"], ["---", "---", *["---:"] * 3, "---", "---"], *rows]
    return "\n".join(
        [
            f"Measured on {name} with torch {torch.__version__}, on {datetime.date.today()}.",
            "",
            *(f"| {' | '.join(cells)} |" for cells in table),
            "",
            *(f"- {which.capitalize()}: {outcome}." for which, outcome in tests.items()),
            *(["", "```text", *plans, "```"] if plans else []),
        ]
    )


def write(path: Path, text: str) -> None:
    """Put `text` between the page's markers; a file without them gets them at its end."""
    before, _, rest = (path.read_text() if path.exists() else "").partition(START)
    after = rest.partition(END)[2] or "\n"
    path.write_text(f"{before}{START}\n{text}\n{END}{after}")


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_report", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="cuda, cuda:N, or cpu for a rehearsal (default: cuda)")
    add("--seconds", type=float, default=570, help="the time for everything (default: 570)")
    add("--output", type=Path, help="the page to write the table into (default: docs/running.md)")
    add("--logs", type=Path, default=ROOT / "build" / "gpu-report", help="the folder for logs")
    options = parser.parse_args(argv)
    if not (kind := re.fullmatch(r"cpu|cuda(?::(\d+))?", options.device)):
        parser.error(f"--device must be cuda, cuda:N or cpu, not {options.device!r}.")
    if options.device != "cpu" and int(kind[1] or 0) >= torch.cuda.device_count():
        parser.error(
            f"torch {torch.__version__} in {sys.executable} sees no GPU {options.device!r}. "
            "Name a Python that does, as in: make gpu-report PYTHON=/path/to/python"
        )
    if options.device == "cpu" and options.output is None:
        parser.error("a rehearsal on the CPU is not for the docs: name another file with --output.")
    if options.output is not None and not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}.")
    if not 0 < options.seconds < float("inf"):
        parser.error(f"--seconds must be positive, not {options.seconds}.")
    if absent := missing(NEEDED):
        parser.error(f"first run: {sys.executable} -m pip install {' '.join(absent)}")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. The status is 1 if a test failed, or one of our results was wrong."""
    start, options = time.monotonic(), _options(argv)
    options.logs.mkdir(parents=True, exist_ok=True)
    device, tests, rows, fine = options.device, dict.fromkeys(SUITES, "not run"), [], []
    plans: list[str] = []

    def after(share: float) -> float:
        return start + share * options.seconds

    def record() -> str:
        """After each stage, so that a run that is killed leaves what it has found."""
        write(options.output or PAGE, text := markdown(torch.device(device), tests, rows, plans))
        return text

    def test(which: str, deadline: float) -> None:
        print(f"Running {which}", file=sys.stderr)
        log = options.logs / f"tests-{list(SUITES).index(which)}.log"
        tests[which], passed = tested(SUITES[which], device, log, deadline)
        fine.append(passed)
        record()

    # One thing at a time, as the timings need the GPU to themselves; the least needed goes last.
    own, others = SUITES
    test(own, after(0.25))
    for index, job in enumerate(JOBS):
        print(f"Timing {job.label}", file=sys.stderr)
        log = options.logs / f"bench-{index}-{job.workload}.json"
        limit = min(after(0.7 if job.target is None else 1), time.monotonic() + options.seconds / 5)
        cells, right = timed(job, device, log, limit)
        rows.append(cells)
        fine.append(right)
        record()
    print("Timing both sides of the planner's choice", file=sys.stderr)
    plans, right = planned(device, options.logs / "planner.log", after(0.85))
    fine.append(right)
    record()
    if absent := missing(SUITE_NEEDS):
        tests[others] = f"not run, for want of {', '.join(absent)}"
    else:
        test(others, after(1))
    print(f"{record()}\n\nWritten to {options.output or PAGE}. The logs are in {options.logs}.")
    return int(not all(fine))


if __name__ == "__main__":
    sys.exit(main())
