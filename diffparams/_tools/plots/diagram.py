"""Draw a small acyclic graph of text boxes, from left to right. All lengths are in points."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from diffparams._tools.plots.axes import PLAIN, axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FONT = 9.0
_LINE = 12.0
_PAD = 6.0
_COLUMN_GAP = 32.0
_ROW_GAP = 10.0
_POINTS_PER_INCH = 72
_CHARACTER = 0.64 * _FONT
"""The width of a character of the monospaced font that comes with matplotlib, hinted."""

Point = tuple[float, float]


class Cell(NamedTuple):
    """A place in a column: the box of a vertex, or a lane by which its edges cross the column."""

    column: int
    vertex: int


class Box(NamedTuple):
    """A box with lines of text, of which the first is bold."""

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
    """Draw the boxes, which are keyed by vertex. Each edge goes from a lower vertex to a higher."""
    edges = sorted(edges)
    columns = _assign_columns(list(boxes), edges)
    links = _links(edges, columns)
    placed = {Cell(columns[vertex], vertex): box for vertex, box in boxes.items()}

    widths = [0.0] * (max(columns.values()) + 1)
    for cell, box in placed.items():
        widths[cell.column] = max(widths[cell.column], box.width)
    lefts = [0.0, *itertools.accumulate(width + _COLUMN_GAP for width in widths)]
    centres = _vertical_centres(placed, links)
    top = min(y - _height(placed, cell) / 2 for cell, y in centres.items())
    bottom = max(y + _height(placed, cell) / 2 for cell, y in centres.items())
    right = lefts[-1] - _COLUMN_GAP
    ax, scale = _canvas(ax, left=-_PAD, right=right + _PAD, top=top - _PAD, bottom=bottom + _PAD)

    for cell, box in placed.items():
        _draw_box(ax, box, lefts[cell.column], centres[cell], widths[cell.column], scale)
    for source, target in links:
        start = (lefts[source.column] + widths[source.column], centres[source])
        end = (lefts[target.column], centres[target])
        lane = 0.0 if target in placed else widths[target.column]
        _draw_link(ax, start, end, lane, scale)
    return ax


def _assign_columns(vertices: list[int], edges: list[tuple[int, int]]) -> dict[int, int]:
    """Put each vertex to the right of its sources, and the last one to the right of the first."""
    columns: dict[int, int] = {}
    for vertex in vertices:
        column = 0
        if vertex == max(vertices) and len(vertices) > 1:
            column = 1
        for source, target in edges:
            if target == vertex:
                column = max(column, columns[source] + 1)
        columns[vertex] = column
    return columns


def _links(edges: list[tuple[int, int]], columns: dict[int, int]) -> list[tuple[Cell, Cell]]:
    """Cut the edges into links between neighbouring columns."""
    links: set[tuple[Cell, Cell]] = set()
    for source, target in edges:
        cells = [Cell(column, source) for column in range(columns[source], columns[target])]
        cells.append(Cell(columns[target], target))
        links.update(itertools.pairwise(cells))
    return sorted(links)


def _height(placed: dict[Cell, Box], cell: Cell) -> float:
    if cell in placed:
        return placed[cell].height
    return 0.0


def _vertical_centres(placed: dict[Cell, Box], links: list[tuple[Cell, Cell]]) -> dict[Cell, float]:
    """Place each cell level with what feeds it, as far as its neighbours leave room."""
    centres: dict[Cell, float] = {}
    cells = sorted({*placed, *itertools.chain(*links)})
    for _, column in itertools.groupby(cells, key=lambda cell: cell.column):
        ideal = {}
        for cell in column:
            sources = [centres[source] for source, target in links if target == cell]
            ideal[cell] = statistics.mean(sources or list(centres.values()) or [0.0])

        free_from = -float("inf")
        for cell in sorted(ideal, key=ideal.__getitem__):
            half = _height(placed, cell) / 2
            centres[cell] = max(ideal[cell], free_from + half)
            free_from = centres[cell] + half + _ROW_GAP

        # Making room has only pushed cells down, so the whole column moves back up.
        shift = statistics.mean(centres[cell] - ideal[cell] for cell in ideal)
        for cell in ideal:
            centres[cell] -= shift
    return centres


def _canvas(
    ax: Axes | None, *, left: float, right: float, top: float, bottom: float
) -> tuple[Axes, float]:
    """Return axes that show this area, and the factor by which text must shrink to fit in them."""
    width = right - left
    height = bottom - top
    is_new = ax is None
    ax = axes(ax, width / _POINTS_PER_INCH, height / _POINTS_PER_INCH)
    if is_new:
        ax.set_position((0, 0, 1, 1))

    pixels = ax.get_window_extent()
    across = pixels.width * _POINTS_PER_INCH / ax.figure.dpi
    down = pixels.height * _POINTS_PER_INCH / ax.figure.dpi
    scale = min(1.0, across / width, down / height)
    margin_x = (across / scale - width) / 2
    margin_y = (down / scale - height) / 2
    ax.set_xlim(left - margin_x, right + margin_x)
    ax.set_ylim(bottom + margin_y, top - margin_y)
    ax.set_axis_off()
    return ax, scale


def _draw_box(ax: Axes, box: Box, left: float, centre: float, width: float, scale: float) -> None:
    from matplotlib.patches import FancyBboxPatch

    top = centre - box.height / 2
    shape = "round,pad=0,rounding_size=4"
    ax.add_patch(FancyBboxPatch((left, top), width, box.height, shape, fc=box.fill, ec=box.border))
    for number, line in enumerate(box.lines):
        ax.text(
            left + _PAD,
            top + _PAD + _LINE * (number + 0.75),
            line,
            weight="bold" if number == 0 else "normal",
            family="DejaVu Sans Mono",
            size=_FONT * scale,
            color="#1a1a1a",
            **PLAIN,
        )


def _draw_link(ax: Axes, start: Point, end: Point, lane: float, scale: float) -> None:
    """Draw a curve that ends in an arrow, or that goes on through a lane of this length."""
    from matplotlib.patches import FancyArrowPatch
    from matplotlib.path import Path

    x0, y0 = start
    x1, y1 = end
    tip = x1 + lane
    style = "-"
    if lane == 0:
        x1 -= _PAD
        style = "-|>"
    middle = (x0 + x1) / 2
    points = [(x0, y0), (middle, y0), (middle, y1), (x1, y1), (tip, y1)]
    path = Path(points, [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4, Path.LINETO])
    arrow = FancyArrowPatch(
        path=path, arrowstyle=style, mutation_scale=10 * scale, ec="grey", fc="none"
    )
    ax.add_patch(arrow)
