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
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from diffparams._model import trees
from diffparams._tools.plots.axes import paths
from diffparams._torch import engine, graphs
from diffparams._utils.pytrees import PyTree

_MOST_COLUMNS = 3
_MOST_BOXES = 9
OPAQUE_OPS = {"diffparams._compile": "compiled code", "diffparams._loops": "a whole loop"}
"""What to call the one op that stands for many, by the package of its Function."""
Edge = tuple[Node, int]
"""An autograd node, and which of its outputs."""
Parents = dict[Node, list[Edge]]
"""For each node of a graph, the edges to its inputs. A node comes after all of its inputs."""
BoxKey = frozenset[int]
"""A box of ops, known by the numbers of the names that those ops depend on."""
Vertex = int | BoxKey
"""The number of a name, or a box."""


class Status(enum.Enum):
    """What `loss.backward()` would do for a tensor."""

    REACHED = "reached"
    CUT = "not reached"
    CONSTANT = "requires no grad"
    UNKNOWN = "cannot tell"


class TensorStatus(NamedTuple):
    """One tensor under a name; `path` is empty if it is all that the name stands for."""

    path: str
    tensor: Tensor
    status: Status


class FoldedGraph(NamedTuple):
    """The folded graph. Its vertices are numbered: the names, the unnamed leaves, then the boxes.

    Attributes:
        unnamed: How many leaves the graph has besides the named ones.
        boxes: How often each op occurs in each box, in the order of their first use.
        edges: From each vertex to those that use it; the loss is the vertex after the last box.
    """

    unnamed: int
    boxes: list[collections.Counter[str]]
    edges: set[tuple[int, int]]


def trainable_tensors(name: str, value: PyTree) -> list[tuple[str, Tensor]]:
    """Return the tensors of `value` with their paths. A module's constants are left out."""
    tensors, tree_spec = trees.split(value, as_models=True)
    has_module = any(isinstance(leaf, trees.Opened) for leaf in tree_spec.leaves)
    if not tensors and not has_module:
        raise TypeError(
            f"plot.graph() got {name}={type(value).__name__}, which holds no tensor. "
            "Name a tensor, a module, a Model, an updater or a pytree of them."
        )
    flags = tree_spec.in_group("params", outside=True)
    return [
        (path, tensor)
        for path, tensor, is_trainable in zip(paths(tree_spec), tensors, flags, strict=True)
        if is_trainable or tensor.requires_grad
    ]


def examine(
    loss: Tensor, named: Mapping[str, list[tuple[str, Tensor]]]
) -> tuple[dict[str, list[TensorStatus]], FoldedGraph]:
    """Return the status of each named tensor, and the folded graph."""
    parents = _parents(loss)
    tensors = [tensor for pairs in named.values() for _, tensor in pairs]
    statuses = iter(_statuses(loss, tensors, parents))
    items = {}
    for name, pairs in named.items():
        items[name] = [TensorStatus(path, tensor, next(statuses)) for path, tensor in pairs]
    return items, _fold(loss, list(items.values()), parents)


def _edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _parents(loss: Tensor) -> Parents:
    parents: Parents = {}
    for node in graphs.nodes([loss]):
        edges = node.next_functions
        parents[node] = [(parent, output) for parent, output in edges if parent is not None]
    for node, _ in _root_edges(loss):
        parents.setdefault(node, [])

    inputs = {node: [parent for parent, _ in edges] for node, edges in parents.items()}
    return {node: parents[node] for node in graphlib.TopologicalSorter(inputs).static_order()}


def _root_edges(loss: Tensor) -> list[Edge]:
    if loss.requires_grad:
        return [_edge(loss)]
    return []


def _certain_edges(loss: Tensor, parents: Parents) -> set[Edge]:
    """Return the edges that a gradient is sure to take.

    An edge from a custom Function, such as compiled code, does not say that it is used.
    """
    edges = set(_root_edges(loss))
    reached_nodes = {node for node, _ in edges}
    for node in reversed(parents):
        if node in reached_nodes and engine.custom_function_of(node) is None:
            edges.update(parents[node])
            reached_nodes.update(parent for parent, _ in parents[node])
    return edges


def _statuses(loss: Tensor, tensors: list[Tensor], parents: Parents) -> list[Status]:
    """Read each tensor's status from the graph, and ask autograd where that leaves a doubt."""
    linked = set(_root_edges(loss)).union(*parents.values())
    certain = _certain_edges(loss, parents)
    statuses = [Status.CUT] * len(tensors)
    doubtful = []
    for index, tensor in enumerate(tensors):
        if not tensor.requires_grad:
            statuses[index] = Status.CONSTANT
        elif _edge(tensor) in certain:
            statuses[index] = Status.REACHED
        elif _edge(tensor) in linked:
            doubtful.append(index)

    answers = _ask_autograd(loss, [tensors[index] for index in doubtful])
    for index, status in zip(doubtful, answers, strict=True):
        statuses[index] = status

    # A reentrant checkpoint reaches its module's parameters with no edge to them.
    if any(_op_name(node) == "CheckpointFunction" for node in parents):
        for index, status in enumerate(statuses):
            if status is Status.CUT:
                statuses[index] = Status.UNKNOWN
    return statuses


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


def _name_numbers(names: list[list[TensorStatus]]) -> dict[Edge, list[int]]:
    """Map the edge of each named tensor to the numbers of the names under which it is reached."""
    numbers: dict[Edge, list[int]] = {}
    for number, items in enumerate(names):
        for item in items:
            if item.status is Status.CONSTANT:
                continue
            entry = numbers.setdefault(_edge(item.tensor), [])
            if item.status is not Status.CUT:
                entry.append(number)
    return numbers


def _fold(loss: Tensor, names: list[list[TensorStatus]], parents: Parents) -> FoldedGraph:
    """Put the ops that depend on the same names into one box."""
    name_numbers = _name_numbers(names)
    leaves = [node for node in parents if hasattr(node, "variable")]
    unnamed = [node for node in leaves if (node, 0) not in name_numbers]
    for node in unnamed:
        name_numbers[node, 0] = [len(names)]

    box_of: dict[Node, BoxKey] = {}

    def vertices_of(edges: Iterable[Edge]) -> set[Vertex]:
        vertices: set[Vertex] = set()
        for node, output in edges:
            vertices.update(name_numbers.get((node, output), ()))
            if node in box_of:
                vertices.add(box_of[node])
        return vertices

    sources: dict[BoxKey, set[Vertex]] = collections.defaultdict(set)
    op_counts: dict[BoxKey, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for node, edges in parents.items():
        inputs = vertices_of(edges)
        if inputs:
            box = _box_key(inputs)
            box_of[node] = box
            sources[box] |= inputs - {box}
            op_counts[box][_op_name(node)] += 1

    first_box = len(names) + 1
    numbers = _number_vertices(sources, first_box)
    box_count = len({numbers[box] for box in sources})
    boxes = [collections.Counter[str]() for _ in range(box_count)]
    for box, counts in op_counts.items():
        boxes[numbers[box] - first_box].update(counts)

    links = {(numbers[source], numbers[box]) for box in sources for source in sources[box]}
    for source in vertices_of(_root_edges(loss)):
        links.add((numbers[source], first_box + box_count))
    links = {(source, target) for source, target in links if source != target}
    return FoldedGraph(unnamed=len(unnamed), boxes=boxes, edges=links)


def _box_key(inputs: set[Vertex]) -> BoxKey:
    numbers: set[int] = set()
    for vertex in inputs:
        if isinstance(vertex, int):
            numbers.add(vertex)
        else:
            numbers.update(vertex)
    return frozenset(numbers)


def _number_vertices(sources: dict[BoxKey, set[Vertex]], first_box: int) -> dict[Vertex, int]:
    """Give each vertex a number. If the boxes are too many, the deepest share the last one."""
    boxes = sorted(sources, key=len)
    depths: dict[Vertex, int] = {}
    for box in boxes:
        depths[box] = 1 + max(depths.get(source, 0) for source in sources[box])

    for depth_limit in range(_MOST_COLUMNS, 0, -1):
        separate = [box for box in boxes if depths[box] < depth_limit]
        if len(separate) < _MOST_BOXES:
            break

    numbers: dict[Vertex, int] = {number: number for number in range(first_box)}
    for box in boxes:
        numbers[box] = first_box + len(separate)
    for number, box in enumerate(separate, start=first_box):
        numbers[box] = number
    return numbers


def _op_name(node: Node) -> str:
    function = engine.custom_function_of(node)
    module = getattr(function, "__module__", "")
    for package, name in OPAQUE_OPS.items():
        if module.startswith(package):
            return name
    return re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
