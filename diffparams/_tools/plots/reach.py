"""Which of the named tensors a loss reaches, and its autograd graph folded into a few boxes.

Ops that depend on the same names fold into one box. A loop's steps soon all depend on the same
names, so the number of boxes does not grow with its length. An op depends on all that its inputs
depend on, so the boxes form no cycle.
"""

from __future__ import annotations

import collections
import enum
import graphlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from diffparams._model import trees
from diffparams._tools.plots.axes import paths
from diffparams._torch import engine, graphs

_MOST_COLUMNS, _MOST_BOXES = 3, 9
OPAQUE = {"diffparams._compile": "compiled code", "diffparams._loops": "a whole loop"}
"""What to call the one op that stands for many, by the package of its Function."""
Edge = tuple[Any, int]
"""An autograd node, and which of its outputs."""


class Status(enum.Enum):
    """What `loss.backward()` would do for a tensor."""

    REACHED = "reached"
    CUT = "not reached"
    CONSTANT = "requires no grad"
    UNKNOWN = "cannot tell"


class Item(NamedTuple):
    """One tensor under a name; `path` is empty if it is all that the name stands for."""

    path: str
    tensor: Tensor
    status: Status


class Folded(NamedTuple):
    """The folded graph. Its vertices are numbered: the names, the unnamed leaves, then the boxes.

    Attributes:
        unnamed: How many leaves the graph has besides the named ones.
        boxes: How often each op occurs in each box, in the order of their first use.
        edges: From each vertex to those that use it; the loss is the vertex after the last box.
    """

    unnamed: int
    boxes: list[collections.Counter[str]]
    edges: set[tuple[int, int]]


def trainable(name: str, value: Any) -> list[tuple[str, Tensor]]:
    """The tensors of `value` with their paths; of a module, those that are meant to be learned."""
    tensors, tree_spec = trees.split(value, as_models=True)
    if not tensors and not any(isinstance(leaf, trees.Opened) for leaf in tree_spec.leaves):
        raise TypeError(
            f"plot.graph() got {name}={type(value).__name__}, which holds no tensor. "
            "Name a tensor, a module, a Model, an updater or a pytree of them."
        )
    wanted = tree_spec.in_group("params", outside=True)
    found = zip(paths(tree_spec), tensors, wanted, strict=True)
    return [(path, t) for path, t, want in found if want or t.requires_grad]


def examine(
    loss: Tensor, named: Mapping[str, list[tuple[str, Tensor]]]
) -> tuple[dict[str, list[Item]], Folded]:
    """The status of each named tensor, and the folded graph."""
    parents = {node: _parents(node) for node in graphs.nodes([loss])}
    if loss.requires_grad:
        parents.setdefault(_edge(loss)[0], [])
    order = list(
        graphlib.TopologicalSorter(
            {n: [p for p, _ in e] for n, e in parents.items()}
        ).static_order()
    )
    tensors = [tensor for items in named.values() for _, tensor in items]
    statuses = iter(_statuses(loss, tensors, parents, order))
    cards = {
        name: [Item(path, tensor, next(statuses)) for path, tensor in items]
        for name, items in named.items()
    }
    return cards, _fold(loss, list(cards.values()), parents, order)


def _edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _parents(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _statuses(
    loss: Tensor, tensors: list[Tensor], parents: dict[Any, list[Edge]], order: list[Any]
) -> list[Status]:
    """An edge from a custom Function, such as compiled code, does not say that it is used."""
    start = {_edge(loss)} if loss.requires_grad else set()
    linked, certain = start.union(*parents.values()), set(start)
    sure_nodes = {node for node, _ in start}
    for node in reversed(order):
        if node in sure_nodes and engine.custom_function_of(node) is None:
            certain.update(parents[node])
            sure_nodes.update(parent for parent, _ in parents[node])

    # A reentrant checkpoint reaches its module's parameters with no edge to them.
    hidden = any(_op_name(node) == "CheckpointFunction" for node in order)
    edges = [_edge(t) if t.requires_grad else None for t in tensors]
    doubtful = [i for i, edge in enumerate(edges) if edge in linked and edge not in certain]
    asked = dict(zip(doubtful, _ask_autograd(loss, [tensors[i] for i in doubtful]), strict=True))

    def status(index: int) -> Status:
        if edges[index] is None:
            return Status.CONSTANT
        found = Status.REACHED if edges[index] in certain else asked.get(index, Status.CUT)
        return Status.UNKNOWN if hidden and found is Status.CUT else found

    return [status(index) for index in range(len(tensors))]


def _ask_autograd(loss: Tensor, tensors: list[Tensor]) -> list[Status]:
    """Send zeros backwards, which add nothing to a tap or a retained gradient on their way."""
    if not tensors:
        return []
    try:
        grads = torch.autograd.grad(
            loss, tensors, torch.zeros_like(loss), retain_graph=True, allow_unused=True
        )
    except RuntimeError:
        # An earlier backward pass has freed the graph, or a Function refuses this kind of pass.
        return [Status.UNKNOWN] * len(tensors)
    return [Status.CUT if grad is None else Status.REACHED for grad in grads]


def _fold(
    loss: Tensor, cards: list[list[Item]], parents: dict[Any, list[Edge]], order: list[Any]
) -> Folded:
    owners: dict[Edge, list[int]] = collections.defaultdict(list)
    for number, items in enumerate(cards):
        for item in items:
            if item.status is not Status.CONSTANT:
                cut = item.status is Status.CUT
                owners[_edge(item.tensor)] += [] if cut else [number]
    unnamed = [n for n in order if hasattr(n, "variable") and (n, 0) not in owners]
    owners |= {(node, 0): [len(cards)] for node in unnamed}

    # A vertex is a name's number, or for a box the set of such numbers that its ops depend on.
    box_of: dict[Any, frozenset[int]] = {}
    links: dict[Any, set[Any]] = collections.defaultdict(set)
    ops: dict[frozenset[int], collections.Counter[str]] = {}

    def sources(edges: Iterable[Edge]) -> set[Any]:
        found: set[Any] = set()
        for edge in edges:
            found.update(owners.get(edge, ()), [box_of[edge[0]]] if edge[0] in box_of else ())
        return found

    for node in order:
        if inputs := sources(parents[node]):
            box = box_of[node] = frozenset().union(*({s} if type(s) is int else s for s in inputs))
            links[box] |= inputs - {box}
            ops.setdefault(box, collections.Counter())[_op_name(node)] += 1

    number_of = _numbered(sorted(ops, key=len), links, first=len(cards) + 1)
    boxes: list[collections.Counter[str]] = [collections.Counter() for _ in set(number_of.values())]
    for box, counts in ops.items():
        boxes[number_of[box] - len(cards) - 1].update(counts)
    edges = {(number_of.get(s, s), number_of[box]) for box in ops for s in links[box]}
    last = sources([_edge(loss)] if loss.requires_grad else [])
    edges |= {(number_of.get(s, s), len(cards) + 1 + len(boxes)) for s in last}
    return Folded(len(unnamed), boxes, {(a, b) for a, b in edges if a != b})


def _numbered(boxes: list[Any], links: dict[Any, set[Any]], *, first: int) -> dict[Any, int]:
    """A number for each box. Where they are too many, the deepest share the last."""
    depth: dict[Any, int] = {}
    for box in boxes:
        depth[box] = 1 + max(depth.get(source, 0) for source in links[box])
    limit = _MOST_COLUMNS
    while len(kept := [box for box in boxes if depth[box] < limit]) >= _MOST_BOXES:
        limit -= 1
    own = {box: first + index for index, box in enumerate(kept)}
    return {box: own.get(box, first + len(kept)) for box in boxes}


def _op_name(node: Any) -> str:
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    function = engine.custom_function_of(node)
    package = getattr(function, "__module__", "").rpartition(".")[0]
    return OPAQUE.get(package, name)
