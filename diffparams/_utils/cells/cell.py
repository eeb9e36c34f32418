"""`Cell`: all that is shown of a value, as text that only lacks a layout."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from diffparams._utils import wording
from diffparams._utils.cells import tree
from diffparams._utils.cells.findings import Findings, findings, who
from diffparams._utils.cells.leaves import name_of, sections
from diffparams._utils.cells.measures import is_tensor, values_of
from diffparams._utils.cells.tree import Node

_LONGEST_NAME = 200
_OPEN_ROWS = 32
"""The main section unfolds, a level at a time, for as long as it has no more rows than this."""
_MOST_FOR_VALUES = 2**25
"""A section with more numbers than this is read only once, for its norms."""


class Columns(NamedTuple):
    """The texts of a row. The names of the fields are the headings."""

    shape: str
    norm: str
    share: str
    values: str
    notes: str


@dataclasses.dataclass
class Row:
    """A node of the tree as it is shown.

    Attributes:
        name: The whole name, of which `label` is the end.
        share: The number in `columns.share`.
        is_alarm: Whether the notes say that something is not finite.
        is_open: Whether the children show before the reader unfolds anything.
    """

    label: str
    name: str
    columns: Columns
    share: float | None
    is_alarm: bool
    children: list[Row]
    is_open: bool = False

    def walk(self) -> Iterator[Row]:
        """Yield this row and all below it."""
        yield self
        for child in self.children:
            yield from child.walk()


class Cell(NamedTuple):
    """The findings, and the root of each section's tree."""

    findings: Findings
    roots: list[Row]


def describe(value: object) -> Cell:
    """Read a Model or a record, and return what to show of it."""
    trees = {section.name: tree.grow(section) for section in sections(value) if section.leaves}
    with np.errstate(all="ignore"):
        found = findings(value, trees)
        roots = []
        for name in sorted(trees, key=lambda name: name != found.main):
            is_main = name == found.main
            writer = _RowWriter(root=trees[name], noun=found.noun, has_shares=is_main)
            roots.append(writer.row(trees[name], said=()))
            if is_main:
                _unfold(roots[-1])
    return Cell(found, roots)


def _unfold(root: Row) -> None:
    level = [root]
    visible = 0
    while level:
        below = [child for row in level for child in row.children]
        visible += len(below)
        if visible > _OPEN_ROWS:
            return
        for row in level:
            row.is_open = True
        level = below


class _RowWriter(NamedTuple):
    """Puts the nodes of one section into words."""

    root: Node
    noun: str
    has_shares: bool

    def row(self, node: Node, said: tuple[str, ...]) -> Row:
        """Return the row of `node`, without the traits that a row above it has `said`."""
        share = None
        if self.has_shares and node is not self.root:
            share = tree.share(node.measure.norms, self.root.measure.norms)
        alarm = self._alarm(node)
        traits = ", ".join(trait for trait in node.measure.traits if trait not in said)
        columns = Columns(
            shape=_shape(node),
            norm=self._norm(node),
            share="" if share is None else wording.percent(share),
            values=self._values(node),
            notes="; ".join(filter(None, [alarm, traits])),
        )
        return Row(
            label=wording.shortened(name_of(node.label), _LONGEST_NAME),
            name=wording.shortened(name_of(node.path), 2 * _LONGEST_NAME),
            columns=columns,
            share=share,
            is_alarm=bool(alarm),
            children=[self.row(child, said=node.measure.traits) for child in node.children],
        )

    def _alarm(self, node: Node) -> str:
        norms = node.measure.norms
        if norms is None or np.isfinite(norms).all():
            return ""
        if norms.ndim == 0:
            return "not finite"
        return f"not finite: {who(~np.isfinite(norms), self.noun, most=2)}"

    def _norm(self, node: Node) -> str:
        norms = node.measure.norms
        if norms is None or not np.isfinite(norms).any():
            return ""
        is_one_number_each = node.measure.size == norms.size
        if node is self.root and is_one_number_each:
            return ""
        finite = norms[np.isfinite(norms)]
        return wording.span(finite.min(), finite.max())

    def _values(self, node: Node) -> str:
        if node.leaf is None:
            return ""
        value = node.leaf.value
        if not node.measure.shape:
            return values_of(value)
        if is_tensor(value) and self.root.measure.size <= _MOST_FOR_VALUES:
            return values_of(value)
        return ""


def _shape(node: Node) -> str:
    if node.leaf is not None:
        return node.measure.shape
    leaves = list(node.leaf_nodes())
    are_tensors = all(leaf.measure.shape for leaf in leaves)
    return wording.counted(len(leaves), "tensor" if are_tensors else "item")
