"""Keep Inductor from computing a scalar anew for every element of the tensor that it scales."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, fx

from diffparams._compile.partition import behind_views
from diffparams._core import private

_SPREAD = 64
"""A value counts as a scalar if an op uses it for this many elements."""


def store_first(module: fx.GraphModule) -> None:
    """Have each scalar written to memory. Adam's bias corrections would else cost half a step."""
    graph = module.graph
    scalars = {
        [*behind_views(operand)][-1]: None
        for node in filter(_is_pointwise, graph.nodes)
        for operand in node.all_input_nodes
        if _SPREAD * private.fake_value(operand).numel() <= private.fake_value(node).numel()
    }
    for scalar in filter(_is_pointwise, scalars):
        with graph.inserting_after(scalar):
            stored = graph.call_function(_stored(), (scalar,))
        scalar.replace_all_uses_with(stored)
        stored.args = (scalar,)
    module.recompile()


@functools.cache
def _stored() -> Any:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.clone()

    op = torch.library.custom_op("diffparams::stored", copy, mutates_args=())
    op.register_fake(torch.empty_like)
    private.lower_to_buffer(torch.ops.diffparams.stored.default)
    return torch.ops.diffparams.stored.default


def _is_pointwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags and isinstance(private.fake_value(node), Tensor)
