"""Cut a graph's kernels out of Inductor's C++, to be compiled on several cores."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Collection, Sequence

from diffparams._torch import inductor

_MAX_PARTS = 4
_DEFINITION = re.compile(
    r'^extern "C"\s+void\s+(?P<name>\w+)\([^)]*\)'
    r"(?: \{ [^\n]* \}$"  # The body is on the same line,
    r"|\s*^\{$.*?^\}$)",  # or between braces that have lines to themselves.
    re.MULTILINE | re.DOTALL,
)
_TEMPLATE_COST = 4000
"""A kernel of one line calls a template, which takes as long to compile as so many characters."""


def split_kernels(source: str, names: Collection[str]) -> list[str] | None:
    """Return C++ sources that define the named kernels, or None if `source` lacks one.

    There is one for each core, and they take about equally long to compile.
    """
    definitions = {
        match["name"]: match[0] for match in _DEFINITION.finditer(source) if match["name"] in names
    }
    if len(definitions) < len(names):
        return None

    part_count = min(_usable_cores(), _MAX_PARTS, len(definitions))
    parts: list[list[str]] = [[] for _ in range(part_count)]
    for definition in sorted(definitions.values(), key=_cost, reverse=True):
        cheapest = min(parts, key=lambda part: sum(map(_cost, part)))
        cheapest.append(definition)
    preamble = inductor.preamble(source)
    return ["\n".join([preamble, *part, ""]) for part in parts]


def find_kernel(libraries: Sequence[ctypes.CDLL], name: str) -> inductor.CFunction:
    """Return the kernel called `name`, from whichever of `libraries` has it."""
    return next(library[name] for library in libraries if hasattr(library, name))


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cost(definition: str) -> int:
    return len(definition) if "\n" in definition else _TEMPLATE_COST
