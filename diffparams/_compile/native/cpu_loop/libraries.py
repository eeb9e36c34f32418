"""Compile a graph's kernels alone, on several cores, without the wrapper that they came in."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Collection

from diffparams._torch import inductor

_MOST_PARTS = 4
_DEFINITION = re.compile(
    r'^extern "C"\s+void\s+(\w+)\([^)]*\)(?: \{ [^\n]* \}$|\s*^\{$.*?^\}$)',
    re.MULTILINE | re.DOTALL,
)
_TEMPLATE = 4000
"""A kernel of one line calls a template, which takes as long to compile as so much plain text."""


def sources(wrapper: str, wanted: Collection[str]) -> list[str] | None:
    """The `wanted` kernels, in parts that take about equally long; None if one is not found."""
    found = {match[1]: match[0] for match in _DEFINITION.finditer(wrapper) if match[1] in wanted}
    if len(found) < len(wanted):
        return None
    parts: list[list[str]] = [[] for _ in range(min(cores(), _MOST_PARTS, len(found)))]
    for definition in sorted(found.values(), key=_cost, reverse=True):
        min(parts, key=lambda part: sum(map(_cost, part))).append(definition)
    return ["\n".join([inductor.preamble(wrapper), *part, ""]) for part in parts]


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cost(definition: str) -> int:
    return len(definition) if "\n" in definition else _TEMPLATE


def kernel(libraries: list[ctypes.CDLL], name: str) -> ctypes._NamedFuncPointer:
    return next(library[name] for library in libraries if hasattr(library, name))
