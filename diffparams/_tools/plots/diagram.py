"""Draw a small acyclic graph of text boxes, from left to right. All lengths are in points."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from diffparams._tools.plots.axes import PLAIN, axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FONT, _LINE, _PAD, _ACROSS, _DOWN = 9.0, 12.0, 6.0, 32.0, 10.0
_CHARACTER = 0.64 * _FONT
"""The width of a character of the monospaced font that comes with matplotlib, hinted."""

Slot = tuple[int, int]
"""A column and a vertex: the vertex's box, or in a later column the lane that its edges take."""


class Box(NamedTuple):
    """Lines of text, of which the first is bold."""

    lines: list[str]
    fill: str
    border: str

    @property
    def width(self) -> float:
        return _CHARACTER * max(map(len, self.lines)) + 2 * _PAD

    @property
    def height(self) -> float:
        return _LINE * len(self.lines) + 2 * _PAD


def draw(boxes: dict[int, Box], edges: Iterable[tuple[int, int]], ax: Axes | None) -> Axes:
    """Every edge goes from a lower number to a higher. The last box stands right of the first."""
    edges = sorted(edges)
    column: dict[int, int] = {}
    for vertex in boxes:
        least = int(vertex == max(boxes) != min(boxes))
        column[vertex] = max([least, *(column[a] + 1 for a, b in edges if b == vertex)])
    routes = [[*((c, a) for c in range(column[a], column[b])), (column[b], b)] for a, b in edges]
    links = sorted({link for route in routes for link in itertools.pairwise(route)})
    placed = {(column[vertex], vertex): box for vertex, box in boxes.items()}

    widths = [
        max(box.width for (c, _), box in placed.items() if c == number)
        for number in range(max(column.values()) + 1)
    ]
    lefts = [0.0, *itertools.accumulate(width + _ACROSS for width in widths)]
    y = _heights(placed, links)
    top = min(y[slot] - _height(placed, slot) / 2 for slot in y) - _PAD
    bottom = max(y[slot] + _height(placed, slot) / 2 for slot in y) + _PAD
    ax, scale = _canvas(ax, -_PAD, lefts[-1] - _ACROSS + _PAD, top, bottom)

    for slot, box in placed.items():
        _draw_box(ax, box, lefts[slot[0]], y[slot], widths[slot[0]], scale)
    for start, end in links:
        points = [(lefts[start[0]] + widths[start[0]], y[start]), (lefts[end[0]], y[end])]
        _draw_link(ax, points, 0 if end in placed else widths[end[0]], scale)
    return ax


def _height(placed: dict[Slot, Box], slot: Slot) -> float:
    return placed[slot].height if slot in placed else 0.0


def _heights(placed: dict[Slot, Box], links: list[tuple[Slot, Slot]]) -> dict[Slot, float]:
    """Each slot's centre: level with what feeds it, as far as its neighbours leave room."""
    y: dict[Slot, float] = {}
    slots = sorted({*placed, *itertools.chain(*links)})
    for _, members in itertools.groupby(slots, key=lambda slot: slot[0]):
        wanted = {
            slot: statistics.mean([y[a] for a, b in links if b == slot] or [*y.values()] or [0.0])
            for slot in members
        }
        floor = -float("inf")
        for slot in sorted(wanted, key=wanted.__getitem__):
            half = _height(placed, slot) / 2
            y[slot] = max(wanted[slot], floor + half)
            floor = y[slot] + half + _DOWN
        shift = statistics.mean(y[slot] - wanted[slot] for slot in wanted)
        y |= {slot: y[slot] - shift for slot in wanted}
    return y


def _canvas(
    ax: Axes | None, left: float, right: float, top: float, bottom: float
) -> tuple[Axes, float]:
    """Axes for this area, and how far the text must shrink to fit in them."""
    is_new, width, height = ax is None, right - left, bottom - top
    ax = axes(ax, width / 72, height / 72)
    if is_new:
        ax.set_position((0, 0, 1, 1))
    across, down = (pixels * 72 / ax.figure.dpi for pixels in ax.get_window_extent().size)
    scale = min(1.0, across / width, down / height)
    x, y = (across / scale - width) / 2, (down / scale - height) / 2
    ax.set(xlim=(left - x, right + x), ylim=(bottom + y, top - y))
    ax.set_axis_off()
    return ax, scale


def _draw_box(ax: Axes, box: Box, left: float, centre: float, width: float, scale: float) -> None:
    from matplotlib.patches import FancyBboxPatch

    top, shape = centre - box.height / 2, "round,pad=0,rounding_size=4"
    ax.add_patch(FancyBboxPatch((left, top), width, box.height, shape, fc=box.fill, ec=box.border))
    font: dict[str, Any] = {"family": "DejaVu Sans Mono", "size": _FONT * scale, "color": "#1a1a1a"}
    for number, line in enumerate(box.lines):
        y, weight = top + _PAD + _LINE * (number + 0.75), "normal" if number else "bold"
        ax.text(left + _PAD, y, line, weight=weight, **font, **PLAIN)


def _draw_link(ax: Axes, ends: list[tuple[float, float]], lane: float, scale: float) -> None:
    """A curve that ends in an arrow, or goes on through a lane of this length."""
    from matplotlib.patches import FancyArrowPatch
    from matplotlib.path import Path

    (x0, y0), (x1, y1) = ends
    tip, x1 = x1 + lane, x1 - (0 if lane else _PAD)
    points = [(x0, y0), ((x0 + x1) / 2, y0), ((x0 + x1) / 2, y1), (x1, y1), (tip, y1)]
    path = Path(points, [Path.MOVETO, *[Path.CURVE4] * 3, Path.LINETO])
    style = "-" if lane else "-|>"
    ax.add_patch(
        FancyArrowPatch(
            path=path, arrowstyle=style, mutation_scale=10 * scale, ec="grey", fc="none"
        )
    )
