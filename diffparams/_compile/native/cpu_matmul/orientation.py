"""Compute `(b.mT @ a.mT).mT` wherever `a @ b` is only ever read transposed.

Autograd gives a linear layer's gradient that way round, and the copy costs more than the product.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx

from diffparams._compile.native.cpu_matmul.products import DECOMPOSITIONS
from diffparams._torch import faking

aten = torch.ops.aten


def orient(module: fx.GraphModule) -> None:
    """Flip, in place, each product of the graph that is only read transposed."""
    for node in list(module.graph.nodes):
        if node.target in (aten.mm.default, aten.bmm.default) and _is_read_transposed(node):
            _flip(module.graph, node)
    module.recompile()


def _flip(graph: fx.Graph, product: fx.Node) -> None:
    def transposed(node: fx.node.Argument) -> fx.Node:
        return graph.call_function(aten.transpose.int, (node, -2, -1))

    assert callable(product.target)
    with graph.inserting_before(product):
        left, right = map(transposed, product.args)
        flipped = graph.call_function(product.target, (right, left))
        product.replace_all_uses_with(transposed(flipped))
    graph.erase_node(product)


def _is_read_transposed(product: fx.Node) -> bool:
    """Return whether the ops that read `product`, but for products, all step across its rows."""
    is_read = False
    pending = [product]
    seen = {product}
    while pending:
        node = pending.pop()
        for user in node.users:
            if _keeps_layout(user):
                if user not in seen:
                    seen.add(user)
                    pending.append(user)
            elif user.op != "output" and user.target not in DECOMPOSITIONS:
                if not _is_column_major(faking.fake_tensor(node)):
                    return False
                is_read = True
    return is_read


def _is_column_major(tensor: Tensor) -> bool:
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    strides = [stride for stride, size in axes if size > 1]
    return len(strides) > 1 and strides[-1] != 1 and strides[-2] == 1


def _keeps_layout(node: fx.Node) -> bool:
    """Return whether `node` is a view, or a pointwise op whose operands and result lie alike."""
    if not isinstance(faking.fake_value(node), Tensor):
        return False
    if faking.is_view(node.target):
        return True
    if not faking.has_tag(node.target, torch.Tag.pointwise):
        return False
    values = [faking.fake_value(other) for other in (node, *node.all_input_nodes)]
    tensors = [value for value in values if isinstance(value, Tensor) and value.numel() > 1]
    return len({(tensor.shape, tensor.stride()) for tensor in tensors}) == 1
