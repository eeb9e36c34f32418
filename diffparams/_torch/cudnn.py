"""Keep cuDNN's attention from inventing a gradient.

Autograd runs a node even if the nodes after it have given it no gradient. The backward pass of
cuDNN's attention then returns uninitialised memory, where other nodes return nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import Node

from diffparams._torch import engine, graphs
from diffparams._torch.engine import FunctionContext

_ATTENTION_NODE = "ScaledDotProductCudnnAttentionBackward"
_VISITED = "diffparams.cudnn"
"""The key, in a node's metadata, that says that it and all nodes before it are guarded."""


def guard_attention_of(output: Tensor, *, since: int) -> None:
    """Guard the call of attention that made `output`, and whose first node has this number."""
    for node in graphs.nodes([output], since=since):
        _guard(node)


def guard_unreached_inputs(ctx: FunctionContext, grads: Sequence[Tensor | None]) -> None:
    """Guard every attention behind the inputs to which a Function's `backward` returns None.

    Args:
        grads: What it returns for its first arguments that are tensors.
    """
    pairs = zip(ctx.next_functions, grads, strict=False)
    pending = [node for (node, _), grad in pairs if grad is None and node is not None]
    pending = list(filter(engine.will_run, pending))
    while pending:
        node = pending.pop()
        if node is not None and _VISITED not in node.metadata:
            node.metadata[_VISITED] = True
            _guard(node)
            pending.extend(parent for parent, _ in node.next_functions)


def _guard(node: Node) -> None:
    if node.name().startswith(_ATTENTION_NODE):
        node.register_hook(_drop_invented_grads)


def _drop_invented_grads(
    input_grads: Sequence[Tensor | None], output_grads: Sequence[Tensor | None]
) -> tuple[None, ...] | None:
    if output_grads[0] is None:
        return (None,) * len(input_grads)
    return None
