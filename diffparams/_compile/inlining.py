"""Keep Inductor from inlining a value where that has it computed, or compiled, again and again."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor, fx

from diffparams._compile import nodes
from diffparams._torch import faking, inductor

_MAX_EXPRESSION_SIZE = 100


def cut_chains(module: fx.GraphModule) -> None:
    """Bound each inlined expression. Where steps use a value twice, it doubles with every step."""
    sizes: dict[fx.Node, int] = {}
    cuts = []
    for node in filter(nodes.is_pointwise, module.graph.nodes):
        size = 1
        for operand in node.args:
            if isinstance(operand, fx.Node):
                size += sizes.get(nodes.view_base(operand), 1)
        if size > _MAX_EXPRESSION_SIZE:
            cuts.append(node)
            size = 1
        sizes[node] = size
    store(module, cuts)


def store(module: fx.GraphModule, values: Iterable[fx.Node]) -> None:
    """Have each of `values` written to memory, by an identity that Inductor may not inline."""
    for node in values:
        with module.graph.inserting_after(node):
            stored = module.graph.call_function(_stored_op(), (node,))
        node.replace_all_uses_with(stored)
        # That has replaced the identity's argument too.
        stored.args = (node,)
        stored.meta.update(node.meta)
    module.recompile()


@functools.cache
def _stored_op() -> faking.Op:
    def stored(tensor: Tensor) -> Tensor:
        return tensor.clone()

    definition = torch.library.custom_op("diffparams::stored", stored, mutates_args=())
    definition.register_fake(torch.empty_like)
    op = torch.ops.diffparams.stored.default
    inductor.lower_to_buffer(op)
    return op
