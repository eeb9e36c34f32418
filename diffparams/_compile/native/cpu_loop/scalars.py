"""Have each scalar written to memory. Inlined, Adam's bias corrections cost a third of a step."""

from __future__ import annotations

from torch import fx

from diffparams._compile import inlining, nodes
from diffparams._torch.faking import fake_tensor

_MIN_BROADCAST = 64
"""A value counts as a scalar if an op uses each of its entries so many times."""


def store_scalars(module: fx.GraphModule) -> None:
    """Keep Inductor from inlining the pointwise values that another op broadcasts."""
    scalars = []
    for node in filter(nodes.is_pointwise, module.graph.nodes):
        for operand in node.all_input_nodes:
            if _MIN_BROADCAST * fake_tensor(operand).numel() <= fake_tensor(node).numel():
                scalars.append(nodes.view_base(operand))
    distinct = dict.fromkeys(scalars)
    inlining.store(module, filter(nodes.is_pointwise, distinct))
