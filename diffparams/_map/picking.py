"""`take` and `put`: some clients of a stack, for state that outlives a round."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from diffparams._map.clients import Clients
from diffparams._model import compare, trees
from diffparams._model.batches import checks, rows


def take(tree: Any, ids: Iterable[int] | Tensor) -> Any:
    """A copy of some clients of a stacked pytree, in the order of `ids`. It keeps the graph.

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
    tensors, tree_spec = trees.split(tree, as_models=True)
    chosen = _checked(ids, _count(tree, tensors, tree_spec))
    pairs = zip(tensors, tree_spec.mapped(tensors), strict=True)
    return tree_spec.fill([t[rows.as_index(chosen, t.device)] if own else t for t, own in pairs])


def put(tree: Any, ids: Iterable[int] | Tensor, part: Any) -> Any:
    """A copy of a stacked pytree, with `part` in place of the clients `ids`. It keeps the graph.

    Args:
        tree: Any pytree with the clients along axis 0.
        ids: The clients' numbers, from 0, each at most once.
        part: A pytree like `take(tree, ids)`.

    Returns:
        A pytree with the structure and shapes of `tree`.

    Example:
        >>> dp.put(torch.zeros(3), [2, 0], torch.tensor([5.0, 7.0]))
        tensor([7., 0., 5.])
    """
    tensors, tree_spec = trees.split(tree, as_models=True)
    chosen = _checked(ids, _count(tree, tensors, tree_spec))
    for twice in (number for number, count in collections.Counter(chosen).items() if count > 1):
        raise ValueError(f"ids has {twice} more than once, and put() would lose all but one.")
    new, shape = trees.split_like(part, tree_spec.spec, as_models=True)
    if how := compare.tree_spec_difference(tree_spec, shape, "part"):
        raise ValueError(f"part must be like take(tree, ids), but {how}.")
    checks.check_devices(tree=tree, part=part)
    table = zip(tensors, new, tree_spec.mapped(tensors), tree_spec.paths("part"), strict=True)
    for old, own, stacked, path in table:
        needed = (len(chosen), *old.shape[1:]) if stacked else tuple(old.shape)
        if own.shape != needed or not torch.can_cast(own.dtype, old.dtype):
            raise ValueError(
                f"{path} is {own.dtype} with shape {tuple(own.shape)}, but for {len(chosen)} ids "
                f"it must be {old.dtype} with shape {needed}."
            )
        if not (stacked or own is old or torch.equal(own, old)):
            raise ValueError(f"{path} differs from that of tree, whose clients all share it.")
    return rows.replaced(tree_spec.fill(tensors), chosen, shape.fill(new))


def _count(tree: Any, tensors: list[Tensor], tree_spec: trees.TreeSpec) -> int:
    try:
        return checks.axis_length(tensors, tree_spec, "tree", "clients")
    except (TypeError, ValueError) as error:
        if not isinstance(tree, list | Clients):
            raise
        raise type(error)(
            "tree must hold tensors with the clients along axis 0. If you have a list with an item "
            "for each client, pick from it with [items[i] for i in ids]."
        ) from error


def _checked(ids: Any, count: int) -> list[int]:
    try:
        given = list(ids.tolist() if hasattr(ids, "tolist") else ids)
        if any(isinstance(number, bool) for number in given):
            raise TypeError
        numbers = list(map(operator.index, given))
    except TypeError:
        raise TypeError(
            f"ids must be a sequence of whole numbers, not {ids!r:.60}. For a mask, pass "
            "mask.nonzero()[:, 0]."
        ) from None
    for wrong in (number for number in numbers if not 0 <= number < count):
        raise IndexError(f"ids has {wrong}, but the {count} clients are 0 to {count - 1}.")
    return numbers
