"""Decide whether a verb that keeps no graph by default must record one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from diffparams._map.clients import Client, Clients
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.model import Model, functional, spec_of
from diffparams._torch import functorch, graphs
from diffparams._utils import call_context, reachability
from diffparams._utils.pytrees import PyTree

_REARRANGING_OPS = frozenset(
    {"Stack", "Unbind", "Select", "Slice", "Index", "IndexSelect", "Expand", "ToCopy", "Clone"}
)
"""The ops by which `stack`, `unstack`, `take` and `to` pass a module's parameters on unchanged."""
_MOST_SEARCHED = 256
"""How many of the objects that a loss closes over are looked at, the nearest first."""


def keeps_graph(
    create_graph: bool, loss: object, model: Model | nn.Module, batches: PyTree, *others: PyTree
) -> bool:
    """Return whether the verb's result must carry a gradient.

    It must if the user asks, if an enclosing verb or transform may differentiate it, or if an input
    requires grad. A module's own parameters do not count, just as `torch.autograd.grad` gives them
    no graph unasked. Weights that a network or some training has made do count.

    Args:
        loss: The user's function, which may be a module or close over further inputs.
        others: The verb's other inputs, such as `args`.
    """
    checks.check_flags(create_graph=create_graph)
    if not torch.is_grad_enabled():
        return False
    if create_graph or call_context.keeps_graphs() or functorch.transforms_active():
        return True
    model = functional(model)
    if _needs_graph(*trees.split(model, keep_factors=True)):
        return True
    if isinstance(batches, Clients):
        if any(_needs_graph(client.tensors, client.tree_spec) for client in batches.listed or ()):
            return True
    elif _needs_graph(*trees.split(batches, keep_factors=True)):
        return True
    if any(tensor.requires_grad for tensor in trees.tensors_in((loss, others))):
        return True
    return _closes_over_variable(loss, model)


def _closes_over_variable(loss: object, model: Model) -> bool:
    """Return whether `loss` reaches a tensor that requires grad, and is no module's parameter."""
    reached = list(reachability.reachable([loss], _MOST_SEARCHED))
    variables = [value for value in reached if isinstance(value, Tensor) and value.requires_grad]
    if not variables:
        return False

    parameter_ids: set[int] = set()
    for value in (model, *reached):
        if isinstance(value, nn.Module):
            parameter_ids.update(map(id, value.parameters()))
        elif isinstance(value, Model):
            parameter_ids.update(id(source()) for source in spec_of(value).sources)
    for variable in variables:
        if _is_made(variable, variable.shape):
            return True
        if not parameter_ids.issuperset(map(id, graphs.leaves([variable]))):
            return True
    return False


def refuse_data_grad(client: Client) -> None:
    """Refuse a generator's batch that requires grad, in a call that has begun without a graph."""
    if _needs_graph(client.tensors, client.tree_spec):
        raise RuntimeError(
            f"{client.name} requires grad, but the call keeps no graph and would drop its "
            "gradient. Pass clients() a list, which is looked at in advance; or pass "
            "create_graph=True, or detach the batch."
        )


def _needs_graph(tensors: Sequence[Tensor], tree_spec: trees.TreeSpec) -> bool:
    """Return whether a tree has a tensor that requires grad and is no module's parameter."""
    if not any(tensor.requires_grad for tensor in tensors):
        return False
    for tensor, shape in zip(tensors, _parameter_shapes(tree_spec), strict=True):
        if tensor.requires_grad and (shape is None or _is_made(tensor, shape)):
            return True
    return False


def _parameter_shapes(tree_spec: trees.TreeSpec) -> Iterator[torch.Size | None]:
    """Yield for each tensor its shape in one model, or None if it is no model's parameter."""
    for leaf in tree_spec.leaves:
        if leaf is None:
            yield None
        elif isinstance(leaf, trees.Opened):
            parameter_count = leaf.module_spec.frozen.stop
            changed_slots = () if leaf.factors is None else leaf.factors.tree_spec.spec.entries()
            for slot, shape in enumerate(leaf.module_spec.shapes[:parameter_count]):
                # A weight with factors added is made, as their sum would be.
                yield None if slot in changed_slots else shape
            yield from [None] * (leaf.size - parameter_count)


def _is_made(weight: Tensor, shape: torch.Size) -> bool:
    """Return whether `weight` is more than a rearrangement of `nn.Parameter`s that have `shape`.

    A parameter of another shape, such as a table with a row for each client, is not the module's.
    """
    if weight.grad_fn is None:
        return not (isinstance(weight, nn.Parameter) and weight.shape == shape)
    for node in graphs.nodes([weight]):
        op_name, _, _ = node.name().partition("Backward")
        if node.next_functions and op_name not in _REARRANGING_OPS:
            return True
    return any(_is_made(leaf, shape) for leaf in graphs.leaves([weight]))
