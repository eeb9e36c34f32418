"""Lay out a `Cell` for `print`."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence

from diffparams._utils.cells.cell import Cell, Columns, Row
from diffparams._utils.cells.findings import QUANTILES, Fact, Findings

_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = " .:-=+*%#"
_OPEN_ROWS = 8
"""Text cannot unfold. It has all of the main section, and the others if they are this short."""


def as_text(cell: Cell) -> str:
    """Return the findings, and below them the trees."""
    lines = [cell.findings.title, *_findings(cell.findings)]
    table = [["", *Columns._fields]]
    for root in cell.roots:
        is_main = root.label == cell.findings.main
        if is_main or len(list(root.walk())) <= _OPEN_ROWS:
            table += _rows(root, depth=0)
        else:
            table.append([f"{root.label} ...", *root.columns])
    if cell.roots:
        used = [column for column in zip(*table, strict=True) if any(column[1:])]
        lines += ["", *_aligned(list(zip(*used, strict=True)))]
    return "\n".join(lines)


def _findings(findings: Findings) -> list[str]:
    table = [[label, *points] for label, points in findings.quantiles.items()]
    if table:
        table.insert(0, ["", *QUANTILES])
    labelled = list(
        zip([row[0] for row in table], _aligned([row[1:] for row in table]), strict=True)
    )
    labelled += [(fact.label, _fact(fact)) for fact in findings.facts]
    return _aligned(labelled)


def _fact(fact: Fact) -> str:
    if not fact.bars:
        return fact.text
    # `print` raises if its stream lacks a character, as a redirected one does on Windows.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    levels = _BLOCKS if encoding.lower().startswith("utf") else _ASCII_BLOCKS
    # Rounding up keeps a single client visible among thousands.
    blocks = [levels[math.ceil(bar.height * (len(levels) - 1))] for bar in fact.bars]
    return f"{fact.text} {''.join(blocks)} {fact.after}"


def _rows(row: Row, depth: int) -> Iterator[list[str]]:
    yield ["  " * depth + row.label, *row.columns]
    for child in row.children:
        yield from _rows(child, depth + 1)


def _aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
