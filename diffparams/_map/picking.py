"""`take` and `put`: some clients of a stack, for state that outlives a round."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable

import torch
from torch import Tensor

from diffparams._map import shared_inputs
from diffparams._map.clients import Clients
from diffparams._model import compare, trees
from diffparams._model.batches import checks, indexing, rows
from diffparams._model.trees import TreeSpec
from diffparams._utils.pytrees import PyTree


def take(tree: PyTree, ids: Iterable[int] | Tensor) -> PyTree:
    """Copy some clients of a stacked pytree, in the order of `ids`. It keeps the graph.

    Args:
        tree: Any pytree with the clients along axis 0, such as a `stack` of models or a state. A
            list counts as a pytree too, so each of its items must hold all the clients.
        ids: The clients' numbers, from 0.

    Returns:
        A pytree like `tree`, each of whose tensors has the shape `[len(ids), ...]`.

    Example:
        >>> dp.take({"bias": torch.tensor([10, 11, 12])}, [2, 0])
        {'bias': tensor([12, 10])}
    """
    tree = indexing.in_grad_mode(tree)
    tensors, tree_spec = trees.split(tree, as_models=True, keep_factors=True)
    positions = _check_ids(ids, _count_clients(tree, tensors, tree_spec))
    indices = rows.index_per_device(positions, tensors)
    for index, is_stacked in enumerate(tree_spec.mapped(tensors)):
        if is_stacked:
            tensors[index] = tensors[index][indices[tensors[index].device]]
    return tree_spec.fill(tensors)


def put(tree: PyTree, ids: Iterable[int] | Tensor, part: PyTree) -> PyTree:
    """Copy a stacked pytree, with `part` in place of the clients `ids`. It keeps the graph.

    Args:
        tree: Any pytree with the clients along axis 0.
        ids: The clients' numbers, from 0, each at most once.
        part: A pytree like `take(tree, ids)`, or `shared(...)` of one client's value.

    Returns:
        A pytree with the structure and shapes of `tree`.

    Example:
        >>> dp.put(torch.zeros(3), [2, 0], torch.tensor([5.0, 7.0]))
        tensor([7., 0., 5.])
    """
    tensors, tree_spec = trees.split(tree, as_models=True)
    positions = _check_ids(ids, _count_clients(tree, tensors, tree_spec))
    for position, count in collections.Counter(positions).items():
        if count > 1:
            raise ValueError(
                f"ids has {position} more than once, and put() would lose all but one."
            )

    part = shared_inputs.expanded(part, len(positions))
    new_tensors, part_spec = trees.split_like(part, tree_spec.spec, as_models=True)
    difference = compare.tree_spec_difference(tree_spec, part_spec, "part")
    if difference:
        raise ValueError(f"part must be like take(tree, ids), but {difference}.")
    checks.check_devices(tree=tree, part=part)
    _check_new_tensors(tensors, new_tensors, tree_spec, len(positions))
    return rows.replaced(tree_spec.fill(tensors), positions, part_spec.fill(new_tensors))


def _check_new_tensors(
    tensors: list[Tensor], new_tensors: list[Tensor], tree_spec: TreeSpec, count: int
) -> None:
    """Check that the tensors of `part` fit `count` rows of those of `tree`."""
    stacked = tree_spec.mapped(tensors)
    for index, (old, new, is_stacked) in enumerate(zip(tensors, new_tensors, stacked, strict=True)):
        needed = tuple(old.shape)
        if is_stacked:
            needed = (count, *old.shape[1:])
        if new.shape != needed or not torch.can_cast(new.dtype, old.dtype):
            path = tree_spec.paths("part")[index]
            raise ValueError(
                f"{path} is {new.dtype} with shape {tuple(new.shape)}, but for {count} ids "
                f"it must be {old.dtype} with shape {needed}."
            )
        if not is_stacked and new is not old and not torch.equal(new, old):
            path = tree_spec.paths("part")[index]
            raise ValueError(f"{path} differs from that of tree, whose clients all share it.")


def _count_clients(tree: PyTree, tensors: list[Tensor], tree_spec: TreeSpec) -> int:
    try:
        return checks.axis_length(tensors, tree_spec, "tree", "clients")
    except (TypeError, ValueError) as error:
        if not isinstance(tree, list | Clients):
            raise
        raise type(error)(
            "tree must hold tensors with the clients along axis 0. If you have a list with an item "
            "for each client, pick from it with [items[i] for i in ids]."
        ) from error


def _check_ids(ids: Iterable[int] | Tensor, count: int) -> list[int]:
    """Return `ids` as a list, each of whose numbers is that of one of `count` clients."""
    try:
        given = list(ids.tolist() if hasattr(ids, "tolist") else ids)
        if any(isinstance(number, bool) for number in given):
            raise TypeError
        positions = [operator.index(number) for number in given]
    except TypeError:
        raise TypeError(
            f"ids must be a sequence of whole numbers, not {ids!r:.60}. For a mask, pass "
            "mask.nonzero()[:, 0]."
        ) from None
    for position in positions:
        if not 0 <= position < count:
            raise IndexError(f"ids has {position}, but the {count} clients are 0 to {count - 1}.")
    return positions
