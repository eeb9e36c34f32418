"""Decide whether a verb that keeps no graph by default must record one."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diffparams._map.clients import Client, Clients
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.model import Model, functional, tensors_of
from diffparams._torch import functorch, graphs
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree

_REARRANGING_OPS = frozenset(
    {"Stack", "Unbind", "Select", "Slice", "Index", "IndexSelect", "Expand", "ToCopy", "Clone"}
)
"""The ops by which `stack`, `unstack`, `take` and `to` pass a module's parameters on unchanged."""


def keeps_graph(
    create_graph: bool, model: Model | nn.Module, batches: PyTree, *others: PyTree
) -> bool:
    """Return whether the verb's result must carry a gradient.

    It must if the user asks, if an enclosing verb or transform may differentiate it, or if an input
    requires grad. A module's own parameters do not count, just as `torch.autograd.grad` gives them
    no graph unasked. Weights that a network or some training has made do count.

    Args:
        others: The verb's other inputs, such as `args`.
    """
    checks.check_flags(create_graph=create_graph)
    if not torch.is_grad_enabled():
        return False
    if create_graph or call_context.keeps_graphs() or functorch.transforms_active():
        return True
    if _has_made_weights(tensors_of(functional(model))):
        return True
    if isinstance(batches, Clients):
        if any(_needs_graph(client.tensors, client.tree_spec) for client in batches.listed or ()):
            return True
    elif _needs_graph(*trees.split(batches)):
        return True
    return any(tensor.requires_grad for tensor in trees.tensors_in(others))


def refuse_data_grad(client: Client) -> None:
    """Refuse a generator's batch that requires grad, in a call that has begun without a graph."""
    if _needs_graph(client.tensors, client.tree_spec):
        raise RuntimeError(
            f"{client.name} requires grad, but the call keeps no graph and would drop its "
            "gradient. Pass clients() a list, which is looked at in advance; or pass "
            "create_graph=True, or detach the batch."
        )


def _needs_graph(tensors: Sequence[Tensor], tree_spec: trees.TreeSpec) -> bool:
    """Return whether a batch has a tensor that requires grad and is no module's parameter."""
    if not any(tensor.requires_grad for tensor in tensors):
        return False
    in_models = tree_spec.in_group("params", outside=False)
    for tensor, is_in_model in zip(tensors, in_models, strict=True):
        if tensor.requires_grad and not is_in_model:
            return True
    return _has_made_weights(tensors)


def _has_made_weights(tensors: Sequence[Tensor]) -> bool:
    """Return whether any tensor is more than a rearrangement of `nn.Parameter`s or a constant."""
    candidates = [t for t in tensors if t.requires_grad and not isinstance(t, nn.Parameter)]
    if not candidates:
        return False
    for node in graphs.nodes(candidates):
        op_name, _, _ = node.name().partition("Backward")
        if node.next_functions and op_name not in _REARRANGING_OPS:
            return True
    return not all(isinstance(leaf, nn.Parameter) for leaf in graphs.leaves(candidates))
