"""Arrange a section's leaves by the parts of their names, as the module that they came from."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from diffparams._utils.cells.leaves import Leaf, Path, Section
from diffparams._utils.cells.measures import Array, Measure, measure


@dataclasses.dataclass(eq=False)
class Node:
    """A leaf, or all the leaves whose names begin alike.

    Attributes:
        label: The parts of the name that its parent does not have.
        path: The whole name within the section.
        measure: For several leaves, the size and the norms of all together, and their common
            traits.
        leaf: None for a node that has children.
    """

    label: Path
    path: Path
    measure: Measure
    leaf: Leaf | None = None
    children: list[Node] = dataclasses.field(default_factory=list)

    def leaf_nodes(self) -> Iterator[Node]:
        """Yield the leaves below this node, in their order."""
        if self.leaf is not None:
            yield self
        for child in self.children:
            yield from child.leaf_nodes()


def grow(section: Section) -> Node:
    """Measure the leaves of a section, and return their tree."""
    nodes = [
        Node(leaf.path, leaf.path, measure(leaf.value, stacked=leaf.stacked), leaf=leaf)
        for leaf in section.leaves
    ]
    if len(nodes) == 1 and not nodes[0].path:
        return dataclasses.replace(nodes[0], label=(section.name,))
    children = _branches(nodes, depth=0)
    return Node((section.name,), (), _joint(children), children=children)


def _branches(nodes: list[Node], depth: int) -> list[Node]:
    """Group leaves whose names agree in `depth` parts by the next one."""
    groups: dict[str | Node, list[Node]] = {}
    for node in nodes:
        ends_here = len(node.path) == depth + 1
        groups.setdefault(node if ends_here else node.path[depth], []).append(node)
    return [_branch(group, depth) for group in groups.values()]


def _branch(nodes: list[Node], depth: int) -> Node:
    """Return the node of one group. A chain of only children becomes one node."""
    path = nodes[0].path
    if len(nodes) == 1:
        return dataclasses.replace(nodes[0], label=path[depth:])
    children = _branches(nodes, depth + 1)
    if len(children) == 1:
        return dataclasses.replace(children[0], label=children[0].path[depth:])
    return Node((path[depth],), path[: depth + 1], _joint(children), children=children)


def _joint(nodes: list[Node]) -> Measure:
    measures = [node.measure for node in nodes]
    all_traits = [measure.traits for measure in measures if measure.size]
    common = [
        trait
        for trait in next(iter(all_traits), ())
        if all(trait in traits for traits in all_traits)
    ]
    return Measure(
        size=sum(measure.size for measure in measures),
        traits=tuple(common),
        norms=joint_norms([measure.norms for measure in measures if measure.norms is not None]),
    )


def joint_norms(parts: list[Array]) -> Array | None:
    """Return the norms of several tensors together, or None if their clients are not the same."""
    if not parts or len({part.shape for part in parts if part.ndim}) > 1:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(functools.reduce(np.hypot, parts))


def share(part: Array | None, whole: Array | None) -> float | None:
    """Return the part's share of the squared norm, as a mean over the clients that have one."""
    if part is None or whole is None:
        return None
    part, whole = np.broadcast_arrays(part, whole)
    counts = np.isfinite(whole) & (whole > 0)
    if not counts.any():
        return None
    return float(np.mean((part[counts] / whole[counts]) ** 2))
