"""Time every public function against the best plain torch for its job, and list the worst first."""

from __future__ import annotations

import argparse
import cProfile
import fnmatch
import functools
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import optree
import torch
from tqdm import tqdm

from bench import harness, machine, report
from bench.survey.registry import JOBS, SIZES, Comparison
from bench.workload import Result, Run

_TOLERANCE = 5e-3
_SAMPLE_SECONDS = 0.01


class Choice(NamedTuple):
    """One row of the survey."""

    job: str
    size: str
    compiled: bool

    @property
    def name(self) -> str:
        return f"{self.job}/{self.size}" + "/compiled" * self.compiled


class Finding(NamedTuple):
    """The figures of one row. `gap` is our time over that of `plain`, the quickest plain form."""

    choice: Choice
    gap: float
    seconds: float
    plain: str
    python_calls: int


def choose(patterns: Sequence[str], sizes: Sequence[str], *, compiled: bool) -> Iterator[Choice]:
    """Yield the rows whose names contain one of the glob patterns."""
    for name, job in JOBS.items():
        for size in sizes:
            choice = Choice(name, size, compiled)
            is_wanted = any(fnmatch.fnmatch(choice.name, f"*{pattern}*") for pattern in patterns)
            if is_wanted and (job.compiles or not compiled):
                yield choice


def checked_runs(choice: Choice, device: torch.device) -> tuple[Run, dict[str, Run]]:
    """Return our call and the plain ones that torch can run, after comparing their results."""
    torch.manual_seed(0)
    comparison: Comparison = JOBS[choice.job].build(SIZES[choice.size].subject(device))
    ours = comparison.ours
    if choice.compiled:
        ours = functools.partial(ours, compile=True)
    ours()
    result = _tensors(ours())

    plain = {}
    for name, run in comparison.plain.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = _tensors(run())
        except RuntimeError:
            # Such as `vmap` of a fused kernel, or a second derivative of one.
            continue
        error = harness.relative_error(result, expected)
        if error > _TOLERANCE:
            raise AssertionError(f"ours differs from {name} by {error:.2g}")
        plain[name] = run
    return ours, plain


def _tensors(tree: Any) -> Result:
    leaves = optree.tree_leaves(tree)
    return {str(index): leaf.detach().double() for index, leaf in enumerate(leaves)}


def measure(choice: Choice, device: torch.device, seconds: float) -> Finding | None:
    """Return the row's figures, or None if plain torch cannot do its job on this model."""
    ours, plain = checked_runs(choice, device)
    if not plain:
        return None
    our_row = harness.Row("ours")
    plain_rows = [(harness.Row(name), run) for name, run in plain.items()]
    with warnings.catch_warnings(action="ignore"):
        harness.time_in_turns([(our_row, ours), *plain_rows], device, seconds, _SAMPLE_SECONDS)
    best = min((row for row, _ in plain_rows), key=lambda row: row.seconds)
    return Finding(choice, best.speedup(our_row), our_row.seconds, best.name, python_calls(ours))


def python_calls(run: Run) -> int:
    """Count the functions that one call enters, which unlike its time is the same on every run."""
    profile = cProfile.Profile()
    profile.runcall(run)
    return sum(entry.callcount for entry in profile.getstats())


def table(findings: Sequence[Finding], *, counts_calls: bool) -> str:
    """Return a Markdown table with a line for each job, the largest gap for its target first."""

    def excess(finding: Finding) -> float:
        return finding.gap / SIZES[finding.choice.size].target

    by_job: dict[str, dict[str, Finding]] = {}
    for finding in sorted(findings, key=excess, reverse=True):
        by_job.setdefault(finding.choice.job, {})[finding.choice.size] = finding
    sizes = [size for size in SIZES if any(size in row for row in by_job.values())]

    def cells(finding: Finding | None) -> list[str]:
        if finding is None:
            return [""] * (3 + counts_calls)
        figures = [f"{finding.gap:.2f}", f"{finding.seconds * 1e3:.3g}", finding.plain]
        return figures + [str(finding.python_calls)] * counts_calls

    lines = [["job"]]
    for size in sizes:
        lines[0] += [f"{size}: ratio", "our ms", "plain torch", *["Python calls"] * counts_calls]
    for job, row in by_job.items():
        lines.append([job, *(cell for size in sizes for cell in cells(row.get(size)))])
    return report.markdown(lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.survey", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help=f"parts of: {', '.join(JOBS)} (default: all)")
    add("--sizes", nargs="+", choices=SIZES, default=["small", "large"], help="the models")
    add("--compiled", action="store_true", help="pass compile=True, to the jobs that take it")
    add("--calls", action="store_true", help="also count the Python calls, which do not vary")
    add("--seconds", type=float, default=0.3, help="to time each row (default: 0.3)")
    add("--device", default="cpu", type=torch.device, help="a torch device (default: cpu)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. The status is 1 if a row failed, which does not stop the others."""
    parser = _parser()
    options = parser.parse_args(argv)
    choices = list(choose(options.patterns, options.sizes, compiled=options.compiled))
    if not choices:
        parser.error(f"no job matches {' or '.join(options.patterns)}.")
    machine.confine(1, options.device)

    findings, failures = [], []
    for choice in tqdm(choices, "rows", leave=False, disable=None):
        try:
            finding = measure(choice, options.device, options.seconds)
        except Exception as error:
            failures.append(f"- {choice.name} failed: {type(error).__name__}: {error}")
        else:
            findings += [finding] if finding else []
    print(table(findings, counts_calls=options.calls), *failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
