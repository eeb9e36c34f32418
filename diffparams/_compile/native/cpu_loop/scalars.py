"""Have each scalar written to memory. Inlined, Adam's bias corrections cost a third of a step."""

from __future__ import annotations

from torch import fx

from diffparams._compile import inlining
from diffparams._compile.partition import behind_views, is_pointwise
from diffparams._torch import faking

_SPREAD = 64
"""A value counts as a scalar if an op uses it for this many elements."""


def store_scalars(module: fx.GraphModule) -> None:
    graph = module.graph
    scalars = {
        [*behind_views(operand)][-1]: None
        for node in filter(is_pointwise, graph.nodes)
        for operand in node.all_input_nodes
        if _SPREAD * faking.fake_value(operand).numel() <= faking.fake_value(node).numel()
    }
    inlining.store(module, filter(is_pointwise, scalars))
