"""Simplify a joint graph, and cut it into a forward and a backward graph."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor, fx

from diffparams._compile import gates, linearity
from diffparams._torch import faking

aten = torch.ops.aten

_BUNDLED = 2**14
_CHECKS = ("aten._linalg_check_errors.", "aten._assert_async.")
"""These ops have no result, and only raise."""
_IDENTITIES = (aten.detach.default, aten.alias.default)


def is_pointwise(node: fx.Node) -> bool:
    pointwise = faking.has_tag(node.target, torch.Tag.pointwise)
    return pointwise and isinstance(faking.fake_value(node), Tensor)


def is_random(node: fx.Node) -> bool:
    return faking.has_tag(node.target, torch.Tag.nondeterministic_seeded)


def reshaping(module: fx.GraphModule) -> fx.GraphModule:
    """Turn `view` into `reshape`, so that the graph holds for any layout of its tensors."""
    for node in module.graph.nodes:
        if faking.is_reshaping_view(node.target):
            node.target = aten.reshape.default
    module.recompile()
    return module


def simplify(graph: fx.Graph) -> None:
    """Drop the nodes that only mattered to autograd, and compute equal expressions once."""
    known: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        twin = node
        if node.target in _IDENTITIES:
            twin = node.args[0]
        elif not is_random(node):
            twin = known.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)


def _ancestors(roots: Iterable[fx.Node], given: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """The nodes to compute for `roots`, when those in `given` are there."""
    stop = set(given)
    found: set[fx.Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found and node not in stop:
            found.add(node)
            pending += node.all_input_nodes
    return found


class Partition:
    """A forward graph that also returns residuals, and backward graphs that take them.

    Attributes:
        inputs: The placeholders of the forward graph.
        saved_inputs: The indices of the inputs that the backward graph takes first.
            Then come the residuals, then the cotangents.
        checks: The ops that only raise. Their first arguments are the forward graph's last results.
    """

    def __init__(self, joint: fx.GraphModule, *, outputs: int, cotangents: int) -> None:
        simplify(joint.graph)
        self._joint = joint
        placeholders = joint.graph.find_nodes(op="placeholder")
        self.inputs = placeholders[: len(placeholders) - cotangents]
        self._cotangents = placeholders[len(self.inputs) :]
        results: Any = joint.graph.output_node().args[0]
        self.outputs, self._gradients = list(results[:outputs]), list(results[outputs:])
        checks = (node for node in joint.graph.nodes if str(node.target).startswith(_CHECKS))
        self.checks = [node for node in checks if _ancestors([node]).isdisjoint(self._cotangents)]
        saved = self._choose_saved()
        self.saved_inputs = [index for index, node in enumerate(self.inputs) if node in saved]
        residuals = [n for n in joint.graph.nodes if n in saved and n.op != "placeholder"]
        self._bundles = _bundles(residuals)

    def _choose_saved(self) -> set[fx.Node]:
        """Save what autograd would, but redo views and such pointwise ops as need no more."""
        forward = _ancestors(self.outputs) | set(self.inputs)
        # One output of a kernel cannot be had without running all of it again.
        forward |= {
            node
            for node in self._joint.graph.nodes
            if node.target is operator.getitem and node.args[0] in forward
        }
        backward = _ancestors(self._gradients, forward)
        used = [parent for node in backward for parent in node.all_input_nodes] + self._gradients
        saved = forward.intersection(used)
        for node in reversed(self._joint.graph.nodes):
            if node in saved and (faking.is_view(_producer(node).target) or _is_mask(node)):
                saved.remove(node)
                saved.update(_producer(node).all_input_nodes)
        available = saved | set(self.inputs)
        for node in self._joint.graph.nodes:
            cheap = node in saved and is_pointwise(node) and not is_random(node)
            if (cheap or faking.is_view(node.target)) and available >= set(node.all_input_nodes):
                available.add(node)
                saved.discard(node)
        needed = _ancestors(self._gradients, saved)
        return saved | needed.intersection(self.inputs)

    def forward(self) -> fx.GraphModule:
        """`inputs -> (*outputs, *residuals)`."""
        graph = fx.Graph()
        new = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(self.inputs)}
        checked = [node.all_input_nodes[:1] for node in self.checks]
        return self._extract(graph, new, self.outputs, self._bundles + checked, zeros=set())

    def backward(self, present: Sequence[bool]) -> tuple[fx.GraphModule, list[bool]]:
        """The backward graph for the cotangents that are `present`, and which gradients it gives.

        Like autograd, it skips what only the absent ones would feed: zero times inf is NaN.
        """
        given = [node for node, there in zip(self._cotangents, present, strict=True) if there]
        zeros = self._skipped(present)
        gives = [node not in zeros for node in self._gradients]
        inputs = [[self.inputs[index]] for index in self.saved_inputs]
        inputs += self._bundles + [[node] for node in given]
        graph = fx.Graph()
        placeholders = [graph.placeholder(f"input_{index}") for index in range(len(inputs))]
        new: dict[fx.Node, fx.Node] = {}
        for bundle, placeholder in zip(inputs, placeholders, strict=True):
            new |= _unpacked(graph, placeholder, bundle)
        gradients = [node for node in self._gradients if node not in zeros]
        module = self._extract(graph, new, gradients, [], zeros)
        module.meta = module.meta | {"is_backward": True}
        return module, gives

    def _skipped(self, present: Sequence[bool]) -> set[fx.Node]:
        """The nodes that autograd would not compute, or that are known to be zero."""
        live = set(compress(self._cotangents, present))
        zeros = set(self._cotangents) - live
        # The zeros that a custom backward pass is given, and may turn into something else.
        filled: set[fx.Node] = set()
        for node in self._joint.graph.nodes:
            parents = linearity.operands(node)
            if gates.is_gate(node):
                if not gates.is_open(node, present):
                    zeros.add(node)
                elif zeros.issuperset(parents):
                    zeros.add(node)
                    filled.add(node)
                else:
                    live.add(node)
            elif live.intersection(parents):
                live.add(node)
            elif filled.intersection(parents):
                if linearity.keeps_zero(node, zeros, zeros):
                    zeros.add(node)
                    filled.add(node)
                else:
                    live.add(node)
            elif zeros.intersection(parents):
                zeros.add(node)
        return zeros

    def _extract(
        self,
        graph: fx.Graph,
        new: dict[fx.Node, fx.Node],
        results: Sequence[fx.Node],
        bundles: list[list[fx.Node]],
        zeros: set[fx.Node],
    ) -> fx.GraphModule:
        """Finish `graph`, which has the joint graph's nodes in `new` already."""
        needed = _ancestors([*results, *chain(*bundles)], [*new, *zeros])

        def translate(node: fx.Node) -> fx.Node:
            if node not in new:
                like: Tensor = faking.fake_value(node)
                options: Any = {"dtype": like.dtype, "device": like.device}
                new[node] = graph.call_function(aten.zeros.default, (list(like.shape),), options)
            return new[node]

        for node in self._joint.graph.nodes:
            if node in needed:
                other = node.args[0] if gates.is_gate(node) else _other_addend(node, zeros)
                new[node] = translate(other) if other else graph.node_copy(node, translate)
        # Results are contiguous, and share memory with nothing. Inductor drops needless copies.
        layout: Any = {"memory_format": torch.contiguous_format}
        copies = [graph.call_function(aten.clone.default, (translate(n),), layout) for n in results]
        graph.output((*copies, *(_packed(graph, [*map(translate, b)]) for b in bundles)))
        return reshaping(fx.GraphModule(self._joint, graph))


def _bundles(residuals: list[fx.Node]) -> list[list[fx.Node]]:
    """Group the small residuals, to travel as one vector: a tensor costs more than their data."""
    groups: dict[Any, list[fx.Node]] = {}
    for node in residuals:
        value = faking.fake_value(node)
        small = 0 < value.numel() <= _BUNDLED and value.is_contiguous()
        groups.setdefault((value.dtype, value.device) if small else node, []).append(node)
    # The largest first, which keeps them aligned for vector loads.
    return [sorted(g, key=lambda n: -faking.fake_value(n).numel()) for g in groups.values()]


def _packed(graph: fx.Graph, nodes: list[fx.Node]) -> fx.Node:
    if len(nodes) == 1:
        return nodes[0]
    vectors = [graph.call_function(aten.reshape.default, (node, [-1])) for node in nodes]
    return graph.call_function(aten.cat.default, (vectors,))


def _unpacked(graph: fx.Graph, vector: fx.Node, bundle: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    if len(bundle) == 1:
        return {bundle[0]: vector}
    nodes, start = {}, 0
    for node in bundle:
        value = faking.fake_value(node)
        piece = graph.call_function(aten.slice.Tensor, (vector, 0, start, start + value.numel()))
        nodes[node] = graph.call_function(aten.reshape.default, (piece, list(value.shape)))
        start += value.numel()
    return nodes


def _producer(node: fx.Node) -> Any:
    return node.args[0] if node.target is operator.getitem else node


def _is_mask(node: fx.Node) -> bool:
    """Whether it tests one CPU tensor. Inductor stores bools one by one, slower than any step."""
    if not is_pointwise(node) or len(node.all_input_nodes) != 1:
        return False
    value = faking.fake_value(node)
    return value.dtype == torch.bool and value.is_cpu


def _other_addend(node: fx.Node, zeros: set[fx.Node]) -> Any:
    """For `x + 0`, the node `x`."""
    if node.target is aten.add.Tensor and not node.kwargs:
        for zero, other in (node.args, reversed(node.args)):
            if zero in zeros and isinstance(other, fx.Node):
                a, b = faking.fake_value(other), faking.fake_value(node)
                return other if (a.shape, a.dtype) == (b.shape, b.dtype) else None
    return None


def behind_views(node: fx.Node) -> Iterator[fx.Node]:
    """The node, and what it is a view of in turn."""
    yield node
    while faking.is_view(_producer(node).target):
        node = _producer(node).all_input_nodes[0]
        yield node
