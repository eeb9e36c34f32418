"""Pass small residuals from the forward to the backward graph as one vector.

Making a tensor, and saving it for autograd, costs more than copying a small one's data.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import fx

from diffparams._torch.faking import fake_tensor

aten = torch.ops.aten

Bundle = list[fx.Node]
"""Residuals that travel together. A bundle of one travels as it is."""

_MAX_NUMEL = 2**14


def group(residuals: list[fx.Node]) -> list[Bundle]:
    """Put the small `residuals` of each dtype and device into one bundle, and the rest apart."""
    bundles: dict[Hashable, Bundle] = {}
    for node in residuals:
        value = fake_tensor(node)
        if 0 < value.numel() <= _MAX_NUMEL and value.is_contiguous():
            bundles.setdefault((value.dtype, value.device), []).append(node)
        else:
            bundles[node] = [node]
    # The largest come first, which keeps them aligned for vector loads.
    return [sorted(bundle, key=_numel, reverse=True) for bundle in bundles.values()]


def _numel(node: fx.Node) -> int:
    return fake_tensor(node).numel()


def pack(graph: fx.Graph, members: list[fx.Node]) -> fx.Node:
    """Add the ops that join `members`, which are nodes of `graph`, and return the last."""
    if len(members) == 1:
        return members[0]
    vectors = [graph.call_function(aten.reshape.default, (node, [-1])) for node in members]
    return graph.call_function(aten.cat.default, (vectors,))


def unpack(graph: fx.Graph, packed: fx.Node, bundle: Bundle) -> dict[fx.Node, fx.Node]:
    """Add the ops that split `packed`, and return the node of `graph` for each of `bundle`."""
    if len(bundle) == 1:
        return {bundle[0]: packed}
    members = {}
    start = 0
    for node in bundle:
        stop = start + _numel(node)
        piece = graph.call_function(aten.slice.Tensor, (packed, 0, start, stop))
        shape = list(fake_tensor(node).shape)
        members[node] = graph.call_function(aten.reshape.default, (piece, shape))
        start = stop
    return members
