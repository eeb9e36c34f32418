"""Time several workloads, and print one table of them, as docs/performance.md shows it."""

from __future__ import annotations

import argparse
import fnmatch
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from bench import attribution, harness, machine, report
from bench.harness import Row
from bench.workload import Workload, discover

CPU = torch.device("cpu")


class Table(NamedTuple):
    """Some workloads, and what to show of them.

    Attributes:
        columns: For each title, a pattern of contenders, of which the quickest counts. Without
            columns, each contender has a line, with its memory and its error.
        as_time: Give a contender's time over the baseline's, and not its speed-up.
        memory: Add the peak memory of the first column's contender, over the baseline's.
        seconds: How long each workload is timed, unless the command line says otherwise.
    """

    workloads: Sequence[str]
    columns: Mapping[str, str] | None = None
    as_time: bool = False
    memory: bool = False
    threads: int = 1
    seconds: float = 2


_OURS = {"ours": "ours", "compiled": "ours-compiled"}
_MAML = _OURS | {"compiled, `backward=True`": "ours-backward"}

TABLES = {
    "gradients": Table(
        ["workers", "crowd", "mlp", "cnn", "ragged", "transformer", "gru"],
        _OURS
        | {"with `out=`": "ours-out", "`separable=True`": "ours-separable"}
        | {"vmap": "vmap", "JAX": "jax*"},
    ),
    "sums": Table(
        ["clipped", "embedding", "language-bf16", "evaluate", "hessian", "squares", "queries-adam"],
        _OURS | {"Opacus' ghost clipping": "opacus-ghost"},
    ),
    "private": Table(["private-bert"], seconds=12),
    "features": Table(
        ["tied", "distilgpt2-texts"],
        {"`clip=`": "ours-clip", "`dot=`": "ours-dot", "`sketch=`, of 4096": "ours-sketch"},
        as_time=True,
        memory=True,
    ),
    "rounds": Table(
        ["federated", "federated-mlp", "epochs-linear", "epochs-mlp", "epochs-fedcnn"],
        _OURS | {"ours with SCAFFOLD": "ours-scaffold"},
        seconds=12,
    ),
    "maml": Table(
        ["maml1", "maml1-many", "maml5"],
        _MAML | {"vmap": "vmap", "TorchOpt": "torchopt", "JAX": "jax*"},
    ),
    "factored-steps": Table(
        [
            *("paper-mlp", "paper-mlp-5", "llama-short", "llama-rows", "minilm", "distilgpt2"),
            *("resnet12-5", "fedcnn-5", "short-round"),
        ],
        _OURS | {"JAX": "jax*"},
        memory=True,
        seconds=6,
    ),
    "maml-images": Table(["conv4", "anil"], {"ours": "ours", "TorchOpt": "torchopt"}),
    "unrolls": Table(
        ["unroll-sgd", "unroll-adam", "unroll-wide"],
        _OURS | {"compiled `Checkpoint`": "ours-checkpoint", "JAX": "jax*"},
        seconds=9,
    ),
    "stacks": Table(
        ["hypernet", "hypernet-many", "population", "evolution", "adapters", "mend", "sweep", "ttt"]
    ),
    "examples": Table(["kernel", "loader"]),
    "methods": Table(["methods"]),
    "learned": Table(["lstm"]),
    "rollouts": Table(["rollout", "rollout-100", "rollout-10000", "taps"], _OURS, as_time=True),
    "cores": Table(["workers", "crowd", "mlp", "maml5"], _OURS | {"JAX": "jax*"}, threads=2),
}


def known_workloads() -> dict[str, Callable[[], Workload]]:
    """Return the workloads of `python -m bench` and of `python -m bench.attribution`."""
    on_cpu = {name: lambda make=make: make(CPU) for name, make in discover().items()}
    return on_cpu | attribution.WORKLOADS


def lines(table: Table, seconds: float) -> Iterator[list[str]]:
    """Yield the header, and then each line as soon as it is measured."""
    figures = ["contender", "speed-up", "peak MB", "error"]
    memory = ["memory ratio"] if table.memory else []
    yield ["workload", "job", "compared with", *(table.columns or figures), *memory]
    known = known_workloads()
    for name in table.workloads:
        torch.manual_seed(0)
        workload = known[name]()
        patterns = [workload.baseline, *(table.columns or {"all": "*"}).values()]
        names = [n for n in workload.contenders if any(fnmatch.fnmatch(n, p) for p in patterns)]
        rows = {row.name: row for row in harness.measure(workload, names, CPU, seconds)}
        for row in rows.values():
            if row.status in ("wrong", "failed") and row.name.startswith("ours"):
                raise SystemExit(f"{name}: {row.name} is {row.status}: {row.note}")

        # A peer that is the baseline may not be installed.
        baseline = rows[workload.baseline]
        if not baseline.samples:
            baseline = next(row for row in rows.values() if row.samples)
        title = [name, workload.description, baseline.name]
        if table.columns is not None:
            cells = [_cell(table, rows, pattern, baseline) for pattern in table.columns.values()]
            if table.memory:
                first = rows[next(iter(table.columns.values()))]
                cells.append(_two_digits(first.peak_bytes / baseline.peak_bytes))
            yield title + cells
            continue
        for row in rows.values():
            if row.samples:
                speedup = _ratio(row.speedup(baseline), baseline)
                yield [*title, row.name, speedup, f"{row.peak_bytes / 1e6:.1f}", f"{row.error:.0e}"]
                title = ["", "", ""]


def _cell(table: Table, rows: Mapping[str, Row], pattern: str, baseline: Row) -> str:
    timed = [row for name, row in rows.items() if fnmatch.fnmatch(name, pattern) and row.samples]
    if not timed:
        return ""
    best = min(timed, key=lambda row: row.seconds)
    return _ratio(baseline.speedup(best) if table.as_time else best.speedup(baseline), baseline)


def _ratio(value: float, baseline: Row) -> str:
    """Return two digits of a ratio, with a star if it is from one or two rounds."""
    return _two_digits(value) + "\\*" * (len(baseline.samples) < 3)


def _two_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 9.95 else f"{value:#.2g}"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. It stops with status 1 if one of our contenders fails or is wrong."""
    parser = argparse.ArgumentParser(prog="python -m bench.comparisons", description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--seconds", type=float, help="to time each workload; 0 gives one round")
    options = parser.parse_args(argv)
    table = TABLES[options.table]
    machine.confine(table.threads, CPU)
    seconds = table.seconds if options.seconds is None else options.seconds
    report.print_table(lines(table, seconds), text_columns=3 + (table.columns is None))
    return 0


if __name__ == "__main__":
    sys.exit(main())
