"""Questions about the nodes of a traced graph, and small edits that several passes need."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import torch
from torch import Tensor, fx

from diffparams._torch import faking

aten = torch.ops.aten


def aten_name(node: fx.Node) -> str:
    """Return the name of the node's ATen op, such as "add.Tensor", or "" if it calls none."""
    if not faking.is_op(node.target) or node.target.namespace != "aten":
        return ""
    return str(node.target).removeprefix("aten.")


def argument(node: fx.Node, position: int) -> fx.Node:
    """Return the argument at `position`, which must be a node."""
    value = node.args[position]
    assert isinstance(value, fx.Node)
    return value


def is_pointwise(node: fx.Node) -> bool:
    """Return whether `node` computes one tensor, each entry from the same entry of its inputs."""
    if not faking.has_tag(node.target, torch.Tag.pointwise):
        return False
    return isinstance(faking.fake_value(node), Tensor)


def is_random(node: fx.Node) -> bool:
    """Return whether `node` draws random numbers."""
    return faking.has_tag(node.target, torch.Tag.nondeterministic_seeded)


def producer(node: fx.Node) -> fx.Node:
    """Return the op that computes `node`: another node if it only picks one of several results."""
    if node.target is operator.getitem:
        return argument(node, 0)
    return node


def view_base(node: fx.Node) -> fx.Node:
    """Return the node of which `node` is a view, through any number of views; or else itself."""
    while faking.is_view(producer(node).target):
        node = producer(node).all_input_nodes[0]
    return node


def value_inputs(node: fx.Node) -> list[fx.Node]:
    """Return the nodes whose values `node` reads, and not just their shapes."""
    name = aten_name(node).partition(".")[0]
    args = node.args
    if name.startswith("new_") or name.endswith("_like") or name in ("copy", "fill", "zero"):
        args = args[1:]
    inputs: list[fx.Node] = []
    fx.node.map_arg((args, node.kwargs), inputs.append)
    return inputs


def ancestors(roots: Iterable[fx.Node], given: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """Return the nodes that must be computed for `roots`, when those in `given` are there."""
    available = set(given)
    needed: set[fx.Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in needed and node not in available:
            needed.add(node)
            pending += node.all_input_nodes
    return needed


def views_to_reshapes(module: fx.GraphModule) -> fx.GraphModule:
    """Turn `view` into `reshape` in place, so that the graph holds for any memory layout."""
    for node in module.graph.nodes:
        if faking.is_reshaping_view(node.target):
            node.target = aten.reshape.default
    module.recompile()
    return module
