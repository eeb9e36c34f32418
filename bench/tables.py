"""Measure tables of docs/performance.md anew, one at a time, and copy the README's figures."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench import comparisons, machine

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
README = ROOT / "README.md"

COMMANDS = {
    **{name: f"bench.comparisons {name}" for name in comparisons.TABLES},
    "survey": "bench.survey",
    "growth": "bench.growth",
    "kernels": "bench.kernels",
    "real-models": "bench.planner --verbs grads round maml --seconds 2",
    "long-unroll": "bench.long_unroll",
    "compile-time": "bench.first_call",
    "accelerators": "bench.accelerators --seconds 1.5",
}
"""For each table, the module that prints it, with its arguments."""


class Headline(NamedTuple):
    """A line of the README's table, and the table and the workload that its figures come from."""

    job: str
    table: str
    workload: str


HEADLINES = [
    Headline("MAML on all of distilgpt2, 8 tasks of 16 tokens", "factored-steps", "distilgpt2"),
    Headline("MAML on all of MiniLM, 8 tasks of 2 short texts", "factored-steps", "minilm"),
    Headline("MAML on a small Llama, 16 tasks of 16 tokens", "factored-steps", "llama-short"),
    Headline("MAML on an MLP, 32 tasks of 5 examples", "factored-steps", "paper-mlp"),
    Headline("A round of 100 clients with 3 short steps, MLP", "factored-steps", "short-round"),
    Headline("25 clients' gradients, linear model", "gradients", "workers"),
    Headline("1000 clients' gradients, linear model", "gradients", "crowd"),
    Headline("100 clients' gradients, MLP", "gradients", "mlp"),
    Headline("64 clients' gradients, small CNN", "gradients", "cnn"),
    Headline("A federated round of 100 clients, linear model", "rounds", "federated"),
    Headline("A round of 100 unequal clients, MLP", "rounds", "epochs-mlp"),
    Headline("MAML on a tiny MLP, 25 tasks, 1 step", "maml", "maml1"),
    Headline("MAML on a tiny MLP, 400 tasks, 1 step", "maml", "maml1-many"),
    Headline("MAML on a tiny MLP, 25 tasks, 5 steps", "maml", "maml5"),
    Headline("The gradient through 1000 SGD steps", "unrolls", "unroll-sgd"),
]


def _block(name: str) -> re.Pattern[str]:
    return re.compile(rf"(<!-- table: {name} -->\n)(.*?)(?=<!-- end -->)", re.DOTALL)


def read(text: str, name: str) -> str:
    """Return what a page has between the markers of a table."""
    ((_, block),) = _block(name).findall(text)
    return block


def write(path: Path, name: str, block: str) -> None:
    """Put `block` between the markers of a table."""
    text = path.read_text()
    read(text, name)
    path.write_text(_block(name).sub(lambda match: match[1] + block, text))


def measure(name: str) -> str | None:
    """Return a new table with its command and its machine, or None if the command fails."""
    command = COMMANDS[name]
    arguments = [sys.executable, "-m", *command.split()]
    process = subprocess.run(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(process.stdout, flush=True)
    if process.returncode != 0:
        return None
    table = [line for line in process.stdout.splitlines() if line.startswith("|")]
    return "\n".join(["", *table, "", f"From `python -m {command}`, on {machine.name()}.", "", ""])


def headlines(page: str) -> str:
    """Return the README's table, from the tables of the page."""
    lines = ["", "| job | compared with | ours | ours compiled | JAX |", "|---|---|---:|---:|---:|"]
    machines = {}
    for job, table, workload in HEADLINES:
        block = read(page, table)
        header, *rows = [_cells(line) for line in block.splitlines() if line.startswith("|")]
        (row,) = [dict(zip(header, row, strict=True)) for row in rows if row[0] == workload]
        figures = [row.get(title, "").removesuffix("\\*") for title in ("ours", "compiled", "JAX")]
        cells = [job, row["compared with"], *(figure and f"{figure}x" for figure in figures)]
        lines.append(f"| {' | '.join(cells)} |")
        machines[block.rpartition("`, on ")[2].strip().removesuffix(".")] = None
    return "\n".join([*lines, "", f"Measured on {'; and on '.join(machines)}.", "", ""])


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. A table whose command fails stays as it was, and the status is 1."""
    parser = argparse.ArgumentParser(prog="python -m bench.tables", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"{', '.join(COMMANDS)} (default: all)")
    names = parser.parse_args(argv).tables or list(COMMANDS)
    if unknown := [name for name in names if name not in COMMANDS]:
        parser.error(f"there is no table {unknown[0]!r}. Choose from {', '.join(COMMANDS)}.")

    failed = False
    for name in names:
        start = time.monotonic()
        block = measure(name)
        if block is None:
            failed = True
        else:
            write(PAGE, name, block)
        outcome = "failed" if block is None else "written"
        print(f"{name}: {outcome} after {time.monotonic() - start:.0f} s\n", flush=True)
    write(README, "headlines", headlines(PAGE.read_text()))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
