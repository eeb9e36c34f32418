"""Cut the joint graph of a function and its backward pass into graphs that run apart.

A *residual* is a tensor that the forward graph computes and a backward graph reads.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import fx

from diffparams._compile import bundles, gates, nodes
from diffparams._compile.bundles import Bundle
from diffparams._torch import faking

aten = torch.ops.aten


class BackwardGraph(NamedTuple):
    """A backward graph, and for each gradient of the joint graph whether it returns that."""

    graph: fx.GraphModule
    has_gradient: list[bool]


class Partition:
    """A forward graph that also returns residuals, and the backward graphs that take them.

    Args:
        joint: Maps `(*inputs, *cotangents)` to `(*outputs, *gradients)`. It is changed in place.

    Attributes:
        saved_inputs: The indices of the inputs that a backward graph reads.
        checks: The ops of the forward pass that have no result, and only raise.
    """

    def __init__(self, joint: fx.GraphModule, *, output_count: int, cotangent_count: int) -> None:
        _simplify(joint.graph)
        self._joint = joint

        placeholders = joint.graph.find_nodes(op="placeholder")
        input_count = len(placeholders) - cotangent_count
        self._inputs = placeholders[:input_count]
        self._cotangents = placeholders[input_count:]

        results = nodes.value_inputs(joint.graph.output_node())
        self._outputs = results[:output_count]
        self._gradients = results[output_count:]

        self.checks = [node for node in joint.graph.nodes if self._is_forward_check(node)]
        saved = self._choose_saved()
        self.saved_inputs = [index for index, node in enumerate(self._inputs) if node in saved]
        residuals = saved.difference(self._inputs)
        self._bundles = bundles.group([node for node in joint.graph.nodes if node in residuals])

    def forward(self) -> fx.GraphModule:
        """Return the graph from the inputs to the outputs, the residuals and what `checks` read."""
        extraction = _Extraction(self._joint, inputs=[[node] for node in self._inputs])
        checked = [[check.all_input_nodes[0]] for check in self.checks]
        return extraction.finish(results=self._outputs, residuals=self._bundles + checked)

    def backward(self, present: Sequence[bool]) -> BackwardGraph:
        """Return the graph from the saved inputs, the residuals and the `present` cotangents.

        Like autograd, it skips what only the absent cotangents would feed: zero times inf is NaN.
        """
        skipped = self._skipped_nodes(present)
        saved_inputs = [[self._inputs[index]] for index in self.saved_inputs]
        cotangents = [[node] for node in itertools.compress(self._cotangents, present)]
        inputs = saved_inputs + self._bundles + cotangents
        extraction = _Extraction(self._joint, inputs=inputs, zeros=skipped)

        has_gradient = [node not in skipped for node in self._gradients]
        gradients = list(itertools.compress(self._gradients, has_gradient))
        return BackwardGraph(graph=extraction.finish(results=gradients), has_gradient=has_gradient)

    def whole(self, present: Sequence[bool]) -> BackwardGraph:
        """Return one graph from the inputs and the `present` cotangents, which needs no residuals.

        It gives the outputs and then the gradients, and leaves `checks` out.
        """
        skipped = self._skipped_nodes(present)
        inputs = [
            [node] for node in (*self._inputs, *itertools.compress(self._cotangents, present))
        ]
        extraction = _Extraction(self._joint, inputs=inputs, zeros=skipped)

        has_gradient = [node not in skipped for node in self._gradients]
        results = [*self._outputs, *itertools.compress(self._gradients, has_gradient)]
        return BackwardGraph(graph=extraction.finish(results=results), has_gradient=has_gradient)

    def output_dtype(self, index: int) -> torch.dtype:
        """Return the dtype of one of the outputs."""
        return faking.fake_tensor(self._outputs[index]).dtype

    def _is_forward_check(self, node: fx.Node) -> bool:
        if not faking.only_raises(node.target):
            return False
        return nodes.ancestors([node]).isdisjoint(self._cotangents)

    def _choose_saved(self) -> set[fx.Node]:
        """Choose the nodes to save: those that autograd would, less what is cheap to redo."""
        saved = self._read_by_backward()
        graph = self._joint.graph

        for node in reversed(graph.nodes):
            source = nodes.producer(node)
            if node in saved and (faking.is_view(source.target) or _is_cpu_mask(node)):
                saved.remove(node)
                saved.update(source.all_input_nodes)

        # A view or a pointwise op is run again if that needs nothing more to be saved.
        available = saved.union(self._inputs)
        for node in graph.nodes:
            is_cheap = node in saved and nodes.is_pointwise(node) and not nodes.is_random(node)
            if not (is_cheap or faking.is_view(node.target)):
                continue
            if available.issuperset(node.all_input_nodes):
                available.add(node)
                saved.discard(node)

        recomputed = nodes.ancestors(self._gradients, given=saved)
        return saved | recomputed.intersection(self._inputs)

    def _read_by_backward(self) -> set[fx.Node]:
        """Return the nodes of the forward pass that the rest of the graph reads."""
        forward = nodes.ancestors(self._outputs).union(self._inputs)
        # One result of a kernel cannot be had without running all of it again.
        for node in self._joint.graph.nodes:
            if node.target is operator.getitem and node.args[0] in forward:
                forward.add(node)

        read = set(self._gradients)
        for node in nodes.ancestors(self._gradients, given=forward):
            read.update(node.all_input_nodes)
        return forward & read

    def _skipped_nodes(self, present: Sequence[bool]) -> set[fx.Node]:
        """Return the nodes that autograd would not compute if only `present` had a gradient."""
        reached = set(itertools.compress(self._cotangents, present))
        skipped = set(self._cotangents) - reached
        for node in self._joint.graph.nodes:
            inputs = nodes.value_inputs(node)
            if gates.is_gate(node):
                if gates.is_open(node, present):
                    reached.add(node)
                else:
                    skipped.add(node)
            elif not reached.isdisjoint(inputs):
                reached.add(node)
            elif not skipped.isdisjoint(inputs):
                skipped.add(node)
        return skipped


class _Extraction:
    """A new graph, into which a part of the joint graph is copied.

    Args:
        inputs: The nodes of the joint graph that each of its placeholders stands for.
        zeros: The nodes that are not computed. Where one is read all the same, it is zero.
    """

    def __init__(
        self, joint: fx.GraphModule, *, inputs: list[Bundle], zeros: Collection[fx.Node] = ()
    ) -> None:
        self._joint = joint
        self._zeros = zeros
        self._graph = fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}
        placeholders = [self._graph.placeholder(f"input_{index}") for index in range(len(inputs))]
        for bundle, placeholder in zip(inputs, placeholders, strict=True):
            self._copies.update(bundles.unpack(self._graph, placeholder, bundle))

    def finish(
        self, *, results: Sequence[fx.Node], residuals: Sequence[Bundle] = ()
    ) -> fx.GraphModule:
        """Return the graph that computes `results` and then the packed `residuals`."""
        roots = itertools.chain(results, *residuals)
        needed = nodes.ancestors(roots, given=[*self._copies, *self._zeros])
        for node in self._joint.graph.nodes:
            if node in needed:
                self._copies[node] = self._copy(node)

        outputs = [self._fresh_result(node) for node in results]
        for bundle in residuals:
            members = [self._copy_of(node) for node in bundle]
            outputs.append(bundles.pack(self._graph, members))
        self._graph.output(tuple(outputs))
        return nodes.views_to_reshapes(fx.GraphModule(self._joint, self._graph))

    def _copy(self, node: fx.Node) -> fx.Node:
        if gates.is_gate(node):
            return self._copy_of(nodes.argument(node, 0))
        addend = _only_addend(node, self._zeros)
        if addend is not None:
            return self._copy_of(addend)
        return self._graph.node_copy(node, self._copy_of)

    def _copy_of(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            value = faking.fake_tensor(node)
            self._copies[node] = self._graph.call_function(
                aten.zeros.default,
                args=(list(value.shape),),
                kwargs={"dtype": value.dtype, "device": value.device},
            )
        return self._copies[node]

    def _fresh_result(self, node: fx.Node) -> fx.Node:
        """Make a result contiguous, with memory to itself. Inductor drops the needless copies."""
        return self._graph.call_function(
            aten.clone.default,
            args=(self._copy_of(node),),
            kwargs={"memory_format": torch.contiguous_format},
        )


def _simplify(graph: fx.Graph) -> None:
    """Drop the nodes that only mattered to autograd, and compute equal expressions once."""
    first_of: dict[tuple[object, str, str], fx.Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or nodes.is_random(node):
            continue
        if faking.is_lazy_zeros(node.target):
            # A native kernel would read their memory, which does not exist.
            node.target = aten.zeros.default

        if node.target in (aten.detach.default, aten.alias.default):
            replacement = nodes.argument(node, 0)
        else:
            expression = (node.target, repr(node.args), repr(node.kwargs))
            replacement = first_of.setdefault(expression, node)
        if replacement is not node:
            node.replace_all_uses_with(replacement)
            graph.erase_node(node)


def _is_cpu_mask(node: fx.Node) -> bool:
    """Return whether `node` tests one CPU tensor. Inductor stores bools one by one, very slowly."""
    if not nodes.is_pointwise(node) or len(node.all_input_nodes) != 1:
        return False
    value = faking.fake_tensor(node)
    return value.dtype == torch.bool and value.is_cpu


def _only_addend(node: fx.Node, zeros: Collection[fx.Node]) -> fx.Node | None:
    """Return `x` if `node` is `x + 0` or `0 + x` and has the shape and dtype of `x`."""
    if node.target is not aten.add.Tensor or node.kwargs:
        return None
    left, right = node.args
    if not isinstance(left, fx.Node) or not isinstance(right, fx.Node):
        return None
    if left in zeros:
        addend = right
    elif right in zeros:
        addend = left
    else:
        return None

    value = faking.fake_tensor(addend)
    total = faking.fake_tensor(node)
    if value.shape != total.shape or value.dtype != total.dtype:
        return None
    return addend
