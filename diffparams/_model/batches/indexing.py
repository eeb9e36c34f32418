"""What may stand in the brackets of `models[ids]` and `result[ids]`, and what it picks."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._model import named_grads, trees
from diffparams._model.model import Model, cut_off, unformed
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree

Index = int | slice | Tensor


def pick(tree: PyTree, index: Index) -> PyTree:
    """Index each tensor of `tree` that has the client axis. Factors stay factors."""
    tensors, tree_spec = trees.split(in_grad_mode(tree), keep_factors=True)
    picked = []
    for tensor, is_stacked in zip(tensors, tree_spec.mapped(tensors), strict=True):
        picked.append(tensor[index] if is_stacked else tensor)
    named_grads.inherit_unused(picked, tensors)
    return tree_spec.fill(picked)


def in_grad_mode(tree: PyTree) -> PyTree:
    """Return `tree` ready for its members to be picked, which under `no_grad` cuts the graph."""
    if torch.is_grad_enabled():
        return tree
    return pytrees.map_nodes(_cut_off_stacked, tree, Model)


def _cut_off_stacked(model: Model) -> Model:
    _, changes = unformed(model)
    return cut_off(model, [slot for slot, change in changes.items() if change.batch_shape])


def check_index(ids: Any, count: int) -> Index:
    """Return what picks `ids` along axis 0 of a tensor with `count` clients, and no other axis."""
    if isinstance(ids, slice):
        numbers = range(count)[ids]
        return ids if numbers.step > 0 else torch.tensor(numbers, dtype=torch.int64, device="cpu")
    try:
        if isinstance(ids, bool | str | tuple):
            raise TypeError
        if not isinstance(ids, Sequence) and getattr(ids, "ndim", 0) == 0:
            number = operator.index(ids)
            if not -count <= number < count:
                raise IndexError(
                    f"There are {count} members or clients, so none has the index {number}."
                )
            return number
        index = ids if isinstance(ids, Tensor) else torch.tensor(ids, device="cpu")
        if index.numel() == 0:
            index = index.long()
        if index.ndim != 1 or index.dtype not in (torch.bool, torch.int32, torch.int64):
            raise TypeError
    except (TypeError, ValueError):
        hint = " Parameters are in a dict, such as .params." if isinstance(ids, str) else ""
        raise TypeError(
            "An index must be a number, a slice, a list or vector of numbers, or a mask, "
            f"not {ids!r:.60}.{hint}"
        ) from None
    return index
