"""What a cell leads with: quantiles, a histogram and short facts."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from diffparams._utils import wording
from diffparams._utils.cells.measures import Array
from diffparams._utils.cells.tree import Node

QUANTILES = {"min": 0.0, "25%": 0.25, "median": 0.5, "75%": 0.75, "max": 1.0}
_BINS = 24
_MOST_BARS = 40
_RANKED = 3


class Bar(NamedTuple):
    """One bar of a small chart, whose `height` lies between 0 and 1."""

    height: float
    title: str
    is_marked: bool = False


class Fact(NamedTuple):
    """One line of findings. Any `bars` stand between `text` and `after`."""

    label: str
    text: str
    bars: Sequence[Bar] = ()
    after: str = ""
    is_alarm: bool = False


class Findings(NamedTuple):
    """What was found in a Model or a record.

    Attributes:
        quantiles: For each quantity that every client has, its `QUANTILES`.
        main: The section that is shown first, and with each tensor's share of the squared norm.
        noun: What axis 0 counts.
    """

    title: str
    quantiles: Mapping[str, list[str]] = {}
    facts: Sequence[Fact] = ()
    main: str = ""
    noun: str = "client"


@functools.singledispatch
def findings(value: object, trees: Mapping[str, Node]) -> Findings:
    """Return the findings of `value`, given the tree of each of its sections that is not empty."""
    return Findings(type(value).__name__, main=next(iter(trees), ""))


def quantiles(named: Mapping[str, Array | None]) -> dict[str, list[str]]:
    """Return the quantiles of the finite entries of each vector that has some."""
    table = {}
    for name, values in named.items():
        if values is not None and np.isfinite(values).any():
            points = np.quantile(values[np.isfinite(values)], list(QUANTILES.values()))
            table[name] = [wording.number(point) for point in points]
    return table


def histogram(
    quantity: str, values: Array, noun: str, *, marked_above: float = np.inf
) -> list[Fact]:
    """Return a histogram of the finite values, unless they are all alike.

    Its bins are logarithmic, and it leaves zeros out, unless a value is negative.
    """
    values = values[np.isfinite(values)]
    is_log = not (values < 0).any()
    if is_log:
        values = values[values > 0]
    if _are_alike(values):
        return []

    spaced = np.geomspace if is_log else np.linspace
    edges = spaced(values.min(), values.max(), _BINS + 1)
    counts, _ = np.histogram(values, edges)
    bars = []
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        title = f"{wording.span(low, high)}: {wording.counted(int(count), noun)}"
        is_marked = (low + high) / 2 > marked_above
        bars.append(Bar(count / counts.max(), title, is_marked))
    after = f"{wording.number(edges[-1])} ({quantity}{', log scale' if is_log else ''})"
    return [Fact("histogram", wording.number(edges[0]), bars, after=after)]


def _are_alike(values: Array) -> bool:
    """Return whether the finite values, if there are any, all read the same."""
    values = values[np.isfinite(values)]
    return len(values) == 0 or wording.number(values.min()) == wording.number(values.max())


def curve(label: str, values: Array) -> list[Fact]:
    """Return a small chart of one value for each step, between the first and the last of them."""
    if len(values) == 0:
        return []
    first = wording.number(values[0])
    if len(values) == 1:
        return [Fact(label, first)]

    steps = np.linspace(0, len(values) - 1, min(len(values), _MOST_BARS)).round().astype(int)
    shown = values[steps]
    is_finite = np.isfinite(shown)
    heights = np.ones(len(shown))
    if is_finite.any():
        heights[is_finite] = _scaled(shown[is_finite])
    bars = [
        Bar(height, f"step {step}: {wording.number(value)}", is_marked=not np.isfinite(value))
        for step, value, height in zip(steps, shown, heights, strict=True)
    ]
    return [Fact(label, first, bars, after=wording.number(values[-1]))]


def _scaled(values: Array) -> Array:
    """Map values to the heights from 0.1 to 1, by their logarithms if all are positive."""
    if (values > 0).all():
        values = np.log(values)
    return np.asarray(np.interp(values, [values.min(), values.max()], [0.1, 1]))


def ranking(label: str, values: Array, noun: str, *, lowest: bool = False) -> list[Fact]:
    """Name the few clients with the largest finite values, or with the `lowest`."""
    order = np.argsort(values if lowest else -values, kind="stable")
    leaders = order[np.isfinite(values[order])][:_RANKED]
    if _are_alike(values):
        return []
    entries = [f"{noun} {index} ({wording.number(values[index])})" for index in leaders]
    return [Fact(label, ", ".join(entries))]


def flagged(label: str, mask: np.ndarray, noun: str, *, is_alarm: bool = False) -> list[Fact]:
    """Name the clients for which `mask` is true, if there are any."""
    if not mask.any():
        return []
    return [Fact(label, who(mask, noun), is_alarm=is_alarm)]


def who(mask: np.ndarray, noun: str, most: int = 8) -> str:
    """Return a phrase such as "clients 3, 7" or "all 8 clients"."""
    if len(mask) > 1 and mask.all():
        return f"all {wording.counted(len(mask), noun)}"
    return wording.numbered(noun, np.flatnonzero(mask).tolist(), most)
