"""Give the `shared(...)` inputs of a verb the client axis that its other inputs have."""

from __future__ import annotations

import torch

from diffparams._map.client_job import NO_CLIENTS
from diffparams._map.clients import Clients
from diffparams._model import trees
from diffparams._model.batches import shared
from diffparams._model.batches.shared import Shared
from diffparams._model.batches.steps import read_whole
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree


def expand_shared(inputs: tuple[PyTree, ...], *others: PyTree) -> tuple[PyTree, ...]:
    """Return `inputs` with a client axis on each `shared(...)` in them, so that none is left.

    Args:
        inputs: Arguments of a verb that have the clients along axis 0, or are `clients(...)`.
        others: Further such arguments and Models, which only help to count the clients. They are
            asked first.
    """
    if not shared.holds_shared(inputs):
        return inputs
    count = 0
    if not any(tree is NO_CLIENTS for tree in inputs):
        count = _count_clients(shared.unshared_part((others, inputs)))
    # An input with nothing to expand stays the same object, by which `NO_CLIENTS` is known.
    return tuple(expanded(tree, count) for tree in inputs)


def expanded(tree: PyTree, count: int) -> PyTree:
    """Return `tree` with views that have an axis of `count` clients in place of `shared(...)`."""

    def expand(node: Shared) -> PyTree:
        value = read_whole(shared.unmarked(node))
        tensors, tree_spec = trees.split(value, as_models=True)
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise TypeError("A sparse tensor cannot be shared() in a verb. Pass it in args.")
        return tree_spec.fill([tensor.expand(count, *tensor.shape) for tensor in tensors])

    return pytrees.map_nodes(expand, tree, Shared)


def _count_clients(tree: PyTree) -> int:
    """Return the first length of a client axis in `tree`. The verb checks that all are equal."""
    tensors, tree_spec = trees.split(tree, as_models=True, keep_factors=True)
    for clients in pytrees.nodes_of_type(tree, Clients):
        if clients.count is not None:
            return int(clients.count)
    for tensor, is_mapped in zip(tensors, tree_spec.mapped(tensors), strict=True):
        if is_mapped and tensor.ndim > 0:
            return len(tensor)
    raise ValueError(
        "shared() gives each client the same value, but nothing says how many clients there are. "
        "Pass a stack of models, a tensor with a client axis, or clients() of a list."
    )
