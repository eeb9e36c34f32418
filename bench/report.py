"""The figures of a workload, as plain data and as a Markdown table."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from bench.harness import Row
from bench.workload import Workload


def summary(workload: Workload, rows: list[Row]) -> dict[str, Any]:
    """Speed-ups are over the workload's baseline or, if that was not timed, the first that was."""
    timed = [row for row in rows if row.samples]
    baseline = next((row for row in timed if row.name == workload.baseline), (timed or rows)[0])
    jaxes = [row for row in timed if row.name.startswith("jax")]
    best_jax = min(jaxes, key=lambda row: row.seconds, default=None)
    contenders = [
        dataclasses.asdict(row)
        | {
            "error": None if row.error == math.inf else row.error,  # JSON has no infinity.
            "seconds": row.seconds,
            "speedup": row.speedup(baseline),
            "speedup_over_jax": row.speedup(best_jax),
        }
        for row in rows
    ]
    return {
        "description": workload.description,
        "baseline": baseline.name,
        "rounds": len(baseline.samples),
        "contenders": contenders,
    }


def table(name: str, found: dict[str, Any]) -> str:
    """The result of `summary`, for reading."""
    header = ["contender", "ms", f"x {found['baseline']}", "x best JAX"]
    lines = [[*header, "first call, s", "peak MB", "error"]]
    notes = []
    for row in found["contenders"]:
        lines.append(
            [
                row["name"],
                _figure(row["seconds"], 1e3) or row["status"],
                _figure(row["speedup"]),
                _figure(row["speedup_over_jax"]),
                _figure(row["first_call_seconds"], spec=".2f"),
                _figure(row["peak_bytes"], 1e-6, spec=".1f"),
                _figure(row["error"], spec=".0e"),
            ]
        )
        if row["note"]:
            notes.append(f"- {row['name']}: {row['note']}")
    title = f"{name}: {found['description']} (rounds: {found['rounds']})"
    return "\n".join([title, "", markdown(lines), *[""] * bool(notes), *notes])


def markdown(lines: list[list[str]]) -> str:
    """A table whose first line is its header, with all columns but the first set to the right."""
    widths = [max(2, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(
        "| " + " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) + " |"
        for first, *rest in [lines[0], rule, *lines[1:]]
    )


def print_table(lines: Iterable[list[str]], *, text_columns: int = 1) -> None:
    """Print a header and then each line as it comes. The later columns are set to the right."""
    for index, cells in enumerate(lines):
        print(f"| {' | '.join(cells)} |", flush=True)
        if index == 0:
            print("|---" * text_columns + "|---:" * (len(cells) - text_columns) + "|")


def _figure(value: float | None, scale: float = 1.0, *, spec: str | None = None) -> str:
    if value is None:
        return ""
    value *= scale
    return format(value, spec or (".0f" if value >= 100 else "#.3g"))
