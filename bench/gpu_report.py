"""Run the GPU's tests and the benchmark within a fixed time, and write one report and one log.

It imports torch alone. All else runs in other processes, so that no failure can end it.
"""

from __future__ import annotations

import argparse
import collections
import datetime
import importlib.util
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench import gpu_bundle
from bench.stages import ROOT, Outcome, Runner

UNCOMPILED = "ours,ours-vmap,vmap"
COMPILED = "ours-compiled,ours-backward,jax*"
CUDA_GRAPHS = "cuda-graphs"
"""Each set of contenders runs in a process of its own, beside the baselines."""
BASELINES = "loop,higher"


class Job(NamedTuple):
    """A workload, its sets of contenders, and any target: a speed-up over a baseline."""

    workload: str
    contenders: tuple[str, ...]
    target: tuple[float, str] | None = None


JOBS = [
    Job("workers", (UNCOMPILED, COMPILED, CUDA_GRAPHS), (15, "loop")),
    Job("mlp", (UNCOMPILED, COMPILED, CUDA_GRAPHS), (20, "loop")),
    Job("maml5", (UNCOMPILED, COMPILED, CUDA_GRAPHS), (100, "higher")),
    Job("language-bf16", (UNCOMPILED,)),
    Job("paper-mlp-5", (UNCOMPILED,)),
    Job("federated", (UNCOMPILED, COMPILED)),
    Job("clipped", (UNCOMPILED,)),
    Job("cnn", (UNCOMPILED,)),
    Job("llama-short", (UNCOMPILED,)),
]
COMMANDS = {
    "Vectorised and looped, over a plain loop's time": (
        "bench.planner mlp-64x4 mlp-1024x512 resnet20 charlstm --verbs grads round maml --both "
        "--seconds 0.3"
    ),
    "Small calls, over plain torch's time": "bench.survey --sizes small --seconds 0.1",
}
OWN_TESTS = ["tests/device/accelerated"]
OTHER_TESTS = ["tests", "--ignore-glob", "*/device", "-m", "not cpu"]


class Timing(NamedTuple):
    """One contender's line of the report. Without figures, `remark` says why."""

    workload: str
    contender: str
    remark: str = ""
    seconds: float | None = None
    baseline: str = ""
    speedup: float | None = None
    over_jax: float | None = None
    peak_bytes: int | None = None

    def cells(self) -> list[str]:
        """Return the cells of the table."""
        figures = ["", "", "", ""]
        if self.seconds is not None:
            figures[:2] = f"{self.seconds * 1e3:.3g}", f"{self.speedup:.3g}x {self.baseline}"
        if self.over_jax is not None:
            figures[2] = f"{self.over_jax:.3g}x"
        if self.peak_bytes is not None:
            figures[3] = f"{self.peak_bytes / 1e6:.0f}"
        remark = self.remark.partition("\n")[0].replace("|", "/")[:200]
        return [self.workload, self.contender, *figures, remark]


def timings_of(workload: str, contenders: str, outcome: Outcome) -> list[Timing]:
    """Return the lines for a run of `python -m bench --json`."""
    try:
        # A peer may have printed something before it.
        text = outcome.output[outcome.output.index('{\n  "machine"') :]
        summary = json.JSONDecoder().raw_decode(text)[0]["workloads"][workload]
    except ValueError:
        return [Timing(workload, contenders, remark=outcome.failure)]
    timings = []
    for row in summary["contenders"]:
        timing = Timing(workload, row["name"], remark=f"{row['status']}: {row['note']}")
        if row["status"] == "ok":
            timing = timing._replace(
                remark=row["note"],
                seconds=row["seconds"],
                baseline=summary["baseline"],
                speedup=row["speedup"],
                over_jax=row["speedup_over_jax"],
                peak_bytes=row["peak_bytes"],
            )
        timings.append(timing)
    return timings


def verdict(job: Job, timings: Iterable[Timing]) -> str:
    """Say whether the quickest of our right results meets the job's target, and beats JAX."""
    factor, baseline = job.target
    ours = [t for t in timings if t.workload == job.workload and t.contender.startswith("ours")]

    def judged(figures: list[float | None], least: float) -> str:
        best = max((figure for figure in figures if figure is not None), default=None)
        if best is None:
            return "not measured"
        return f"{best:.3g}x, {'met' if best >= least else 'missed'}"

    speedup = judged([t.speedup for t in ours if t.baseline == baseline], factor)
    over_jax = judged([t.over_jax for t in ours], 1)
    return f"{job.workload}: {factor}x {baseline} ({speedup}); as quick as JAX ({over_jax})."


def count_tests(outcome: Outcome) -> tuple[str, bool]:
    """Return the result of `pytest -v` in words, and whether some passed and none went wrong."""
    # A run that is killed prints no summary, so count the line that each test printed.
    result = r"(PASSED|FAILED|ERROR|SKIPPED)"
    lines = rf"^(?:\[gw\d+\] \[ *\d+%\] {result} |\S+::.* {result}\b.*\[ *\d+%\]$)"
    counts = collections.Counter(map("".join, re.findall(lines, outcome.output, re.MULTILINE)))
    words = [f"{count} {name.lower()}" for name, count in counts.most_common()] or ["none ran"]
    if outcome.status is None:
        words.append("then the time ran out")
    elif not counts:
        words.append(outcome.failure)
    went_wrong = outcome.status or counts["FAILED"] or counts["ERROR"]
    return ", ".join(words), counts["PASSED"] > 0 and not went_wrong


def missing(modules: Iterable[str]) -> list[str]:
    """Return those of the modules that cannot be imported."""
    importlib.invalidate_caches()
    return [name for name in modules if importlib.util.find_spec(name) is None]


class Report:
    """Runs the stages, and rewrites the report after each, in case it is killed itself.

    A stage has until some share of all the `seconds` has passed.

    Attributes:
        is_fine: Whether the tests have passed so far, and no result of ours was wrong or failed.
    """

    def __init__(self, device: str, seconds: float, folder: Path, packages: Path) -> None:
        self.is_fine = True
        self._device = device
        self._start = time.monotonic()
        self._seconds = seconds
        self._path = folder / "report.md"
        self._packages = packages
        self._cores = len(os.sched_getaffinity(0))
        self._threads = 1 if device == "cpu" else min(4, self._cores)
        self._timings: list[Timing] = []
        self._tests: list[str] = []
        self._sections: list[str] = []
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(packages), os.getenv("PYTHONPATH")])),
            # The plug-ins that happen to be installed may not suit our pytest or its settings.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HF_HUB_OFFLINE": "1",
        }
        self._runner = Runner(folder / "report.log", variables)

    def run(self) -> str:
        """Run every stage, the most needed first, and return the report."""
        self._install()
        self._time(UNCOMPILED, until=0.3)
        # Compiling needs no GPU to itself, and leaves the code in the cache for the timings.
        with ThreadPoolExecutor(max(1, self._cores // 2)) as pool:
            tests = pool.submit(self._test, "The device's own tests", OWN_TESTS, until=0.55)
            for job in JOBS:
                for contenders in set(job.contenders) - {UNCOMPILED}:
                    pool.submit(self._bench, job, contenders, seconds=0, deadline=self._after(0.55))
            tests.result()
        self._time(COMPILED, until=0.72)
        self._time(CUDA_GRAPHS, until=0.8)
        for (title, command), until in zip(COMMANDS.items(), (0.88, 0.93), strict=False):
            self._show(title, command, until=until)
        self._test("The other tests", [*OTHER_TESTS, "--continue-on-collection-errors"], until=1)
        return self._write()

    def _after(self, share: float) -> float:
        return self._start + share * self._seconds

    def _install(self) -> None:
        """Install what is missing from the bundle, into a folder that goes when the report ends."""
        modules = missing([*gpu_bundle.PACKAGES, *gpu_bundle.PEERS])
        for command in gpu_bundle.install_commands(modules, gpu_bundle.WHEELS, self._packages):
            self._runner.run(command, self._after(0.15))

    def _bench(self, job: Job, contenders: str, *, seconds: float, deadline: float) -> Outcome:
        arguments = ["-m", "bench", job.workload, "--only", f"{BASELINES},{contenders}", "--json"]
        arguments += ["--device", self._device, "--threads", str(self._threads)]
        return self._runner.run([*arguments, "--tf32", "--seconds", str(seconds)], deadline)

    def _time(self, contenders: str, *, until: float) -> None:
        jobs = [job for job in JOBS if contenders in job.contenders]
        for index, job in enumerate(jobs):
            print(f"Timing {job.workload}: {contenders}", file=sys.stderr)
            # One job may take more than its share, but never all that the later ones have.
            share = min(1, 3 / (len(jobs) - index + 1))
            now = time.monotonic()
            deadline = now + share * (self._after(until) - now)
            outcome = self._bench(job, contenders, seconds=1.5, deadline=deadline)
            is_peers_fault = contenders == CUDA_GRAPHS or "ModuleNotFoundError" in outcome.failure
            self.is_fine &= not outcome.status or is_peers_fault
            for timing in timings_of(job.workload, contenders, outcome):
                if contenders == UNCOMPILED or timing.contender not in BASELINES.split(","):
                    self._timings.append(timing)
            self._write()

    def _test(self, title: str, paths: Sequence[str], *, until: float) -> None:
        print(f"Running {title.lower()}", file=sys.stderr)
        device = "sim" if self._device == "cpu" else self._device
        arguments = ["-m", "pytest", "-v", "--tb=short", "--color=no", "--device", device]
        if self._cores >= 4 and not missing(["xdist"]):
            arguments += ["-p", "xdist.plugin", "-n", str(min(6, self._cores // 2))]
        outcome = self._runner.run(
            [*arguments, *paths], self._after(until), DIFFPARAMS_BACKEND="trace"
        )
        words, passed = count_tests(outcome)
        self.is_fine &= passed
        self._tests.append(f"{title}: {words}.")
        self._write()

    def _show(self, title: str, command: str, *, until: float) -> None:
        print(f"Running {command}", file=sys.stderr)
        arguments = ["-m", *command.split(), "--device", self._device]
        outcome = self._runner.run(arguments, self._after(until))
        self.is_fine &= not outcome.status
        ending = [] if outcome.status == 0 else [f"({outcome.failure})"]
        self._sections += [f"## {title}", "", outcome.output.strip(), "", *ending, ""]
        self._write()

    def _write(self) -> str:
        device = torch.device(self._device)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
        order = [job.workload for job in JOBS]
        timings = sorted(self._timings, key=lambda timing: order.index(timing.workload))
        header = ["workload", "contender", "ms", "speed-up", "over JAX", "peak MB", "remark"]
        table = [header, ["---"] * len(header), *(timing.cells() for timing in timings)]
        absent = missing([*gpu_bundle.PACKAGES, *gpu_bundle.PEERS, "numpy", "jax", "triton"])
        lines = [
            f"# Report for {name}, torch {torch.__version__}, {datetime.date.today()}",
            "",
            *(f"- {verdict(job, timings)}" for job in JOBS if job.target is not None),
            *(f"- {line}" for line in self._tests),
            f"- Not installed: {', '.join(absent) or 'nothing'}.",
            "",
            *(f"| {' | '.join(cells)} |" for cells in table),
            "",
            *self._sections,
        ]
        self._path.write_text("\n".join(lines))
        return "\n".join(lines)


def _options(argv: Sequence[str] | None) -> Any:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_report", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="cuda, cuda:N, or cpu to rehearse (default: cuda)")
    add("--seconds", type=float, default=510, help="the time for everything (default: 510)")
    add("--output", type=Path, default=ROOT / "build" / "gpu-report", help="a folder for the files")
    options = parser.parse_args(argv)
    if not (kind := re.fullmatch(r"cpu|cuda(?::(\d+))?", options.device)):
        parser.error(f"--device must be cuda, cuda:N or cpu, not {options.device!r}.")
    if options.device != "cpu" and int(kind[1] or 0) >= torch.cuda.device_count():
        parser.error(
            f"torch {torch.__version__} in {sys.executable} sees no GPU {options.device!r}. "
            "Name a Python that does, as in: make gpu-report PYTHON=/path/to/python"
        )
    if not 0 < options.seconds < float("inf"):
        parser.error(f"--seconds must be positive, not {options.seconds}.")
    needed = missing(["optree", "tqdm"])
    if needed and not gpu_bundle.WHEELS.is_dir():
        parser.error(
            f"nothing can run without {' and '.join(needed)}. Run make gpu-bundle where there is a "
            f"network, and copy {gpu_bundle.WHEELS.relative_to(ROOT)} here."
        )
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. The status is 1 if a test failed, or one of our results was wrong."""
    options = _options(argv)
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as packages:
        sys.path.append(packages)
        report = Report(options.device, options.seconds, options.output, Path(packages))
        print(f"{report.run()}\nreport.md and report.log are in {options.output}.")
        sys.path.remove(packages)
    return int(not report.is_fine)


if __name__ == "__main__":
    sys.exit(main())
