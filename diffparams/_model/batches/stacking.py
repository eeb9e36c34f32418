"""Stack, split, copy and flatten pytrees of tensors, Models and modules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from diffparams._model import compare
from diffparams._model.batches import checks, indexing, rows
from diffparams._model.batches.varied_numbers import with_numbers_as_buffers
from diffparams._model.model import Model, pin_frozen
from diffparams._model.trees import TreeSpec, split, split_like
from diffparams._torch.dynamo import opaque
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree


@opaque
def stack(trees: Iterable[PyTree]) -> PyTree:
    """Stack like modules, Models or batches along a new axis 0, keeping the graph.

    Modules become a Model. A frozen parameter that is one object in all inputs is not copied.
    Updaters may differ in their numbers, which become the stack's `buffers`.

    Returns:
        One pytree or Model, each of whose tensors has the shape `[len(trees), ...]`.

    Example:
        >>> workers = dp.stack([nn.Linear(3, 2) for _ in range(5)])
        >>> workers.batch_shape, workers.params["weight"].shape
        ((5,), torch.Size([5, 2, 3]))
    """
    items = list(trees)
    if not items:
        raise ValueError("stack() got no trees, and needs at least one.")
    items = with_numbers_as_buffers(items)
    first, tree_spec = split(items[0], as_models=True)
    table = [first]
    for index in range(1, len(items)):
        table.append(_split_like_first(items[index], first, tree_spec, f"trees[{index}]"))
    columns = list(zip(*table, strict=True))

    frozen = tree_spec.in_group("frozen", outside=False)
    attributes = tree_spec.in_group("attributes", outside=False)
    stacked = []
    for column, is_frozen, is_attribute in zip(columns, frozen, attributes, strict=True):
        if (is_frozen and _are_one_object(column)) or (is_attribute and _are_one_constant(column)):
            stacked.append(column[0])
        else:
            stacked.append(torch.stack(column))

    # If the trees shared everything, nothing would show how many they are.
    if not any(tree_spec.mapped(stacked)):
        stacked = [torch.stack(column) for column in columns]
    return _filled_and_pinned(tree_spec, stacked)


def _filled_and_pinned(tree_spec: TreeSpec, tensors: Sequence[Tensor]) -> PyTree:
    """Return the tree, whose Models raise once a frozen weight that they share has changed."""
    leaves, structure = pytrees.flatten(tree_spec.fill(tensors))
    leaves = [pin_frozen(leaf) if isinstance(leaf, Model) else leaf for leaf in leaves]
    return structure.unflatten(leaves)


def _split_like_first(
    tree: PyTree, first: list[Tensor], first_spec: TreeSpec, name: str
) -> list[Tensor]:
    """Return the tensors of `tree`, or raise if it differs from the first in more than values."""
    tensors, tree_spec = split_like(tree, first_spec.spec, as_models=True)
    difference = compare.tree_spec_difference(first_spec, tree_spec, name)
    if difference:
        raise ValueError(
            f"stack() needs trees that differ only in their tensors' values, but {difference}. "
            "Hold what varies in a tensor or a buffer."
        )
    difference = compare.tensor_difference(first, tensors, first_spec, name)
    if difference:
        message = f"stack() needs tensors like those of trees[0], but {difference}."
        if not isinstance(tree, (Model, nn.Module)):
            message += " For unequal batches, use steps(); for unequal clients, use clients()."
        raise ValueError(message)
    return tensors


def _are_one_object(tensors: Sequence[Tensor]) -> bool:
    return all(tensor is tensors[0] for tensor in tensors)


def _are_one_constant(tensors: Sequence[Tensor]) -> bool:
    if _are_one_object(tensors):
        return True
    return all(not tensor.requires_grad and torch.equal(tensor, tensors[0]) for tensor in tensors)


def unstack(tree: PyTree) -> list[PyTree]:
    """Split a pytree along axis 0 into views: the inverse of `stack`.

    Returns:
        A list with one pytree for each entry along axis 0.

    Example:
        >>> dp.unstack({"x": torch.tensor([1, 2])})
        [{'x': tensor(1)}, {'x': tensor(2)}]
    """
    tensors, tree_spec = split(tree, as_models=True, keep_factors=True)
    if tensors and not any(tree_spec.mapped(tensors)):
        raise ValueError("unstack() got a model that is not stacked: its batch_shape is ().")
    checks.axis_length(tensors, tree_spec, "tree", "clients")
    return list(rows.each(indexing.in_grad_mode(tree_spec.fill(tensors))))


@opaque
def detach(tree: PyTree) -> PyTree:
    """Copy a pytree without its graph: a snapshot, or a cut between two unrolls.

    Modules become Models, whose `params` are still the ones that verbs differentiate by. Frozen
    parameters are shared, and not copied: if the module changes one, using the copy raises.

    Returns:
        A pytree of the same structure and shapes.

    Example:
        >>> dp.detach(nn.Linear(1, 1)).params["bias"].requires_grad
        False
    """
    tensors, tree_spec = split(tree, as_models=True, keep_factors=True)
    copies = []
    for tensor, is_frozen in zip(tensors, tree_spec.in_group("frozen", outside=False), strict=True):
        if is_frozen:
            copies.append(tensor.detach())
        else:
            copies.append(tensor.detach().clone())
    return _filled_and_pinned(tree_spec, copies)


def ravel(tree: PyTree) -> tuple[Tensor, Callable[[Tensor], PyTree]]:
    """Join a pytree's tensors into one vector; also return the differentiable inverse.

    Of a Model or a module, only the trainable parameters go into the vector. A stack of models
    gives a row for each member, as its `flat()` does.

    Returns:
        The vector, of shape `[numbers]` or for a stack `[members, numbers]`, and a function from
        such a tensor to a pytree like `tree`.

    Example:
        >>> vector, unravel = dp.ravel(nn.Linear(3, 2))
        >>> vector.shape, unravel(torch.arange(8.0)).params["bias"]
        (torch.Size([8]), tensor([6., 7.]))
    """
    tensors, tree_spec = split(tree, as_models=True)
    flags = tree_spec.in_group("params", outside=True)
    chosen = [index for index, is_trainable in enumerate(flags) if is_trainable]
    if not chosen:
        raise ValueError("ravel() got a tree with no tensor or trainable parameter.")
    checks.check_devices(tree=tree)

    is_stacked = tree_spec.mapped(tensors, outside=False)
    batch_shape = _batch_shape_to_ravel(tree, holds_a_stack=any(is_stacked))
    for index in chosen:
        if batch_shape and not is_stacked[index]:
            tensors[index] = tensors[index].expand(*batch_shape, *tensors[index].shape)

    dtype = functools.reduce(torch.promote_types, (tensors[index].dtype for index in chosen))
    sizes = [tensors[index].shape[len(batch_shape) :].numel() for index in chosen]
    shape = (*batch_shape, sum(sizes))

    def unravel(vector: Tensor) -> PyTree:
        if vector.shape != shape:
            raise ValueError(
                f"unravel() takes a vector of shape {shape}, not {tuple(vector.shape)}."
            )
        new = list(tensors)
        for index, piece in zip(chosen, vector.split(sizes, dim=-1), strict=True):
            new[index] = piece.reshape(tensors[index].shape)
            if tensors[index].dtype != dtype:
                new[index] = new[index].to(tensors[index].dtype)
        return tree_spec.fill(new)

    pieces = []
    for index, size in zip(chosen, sizes, strict=True):
        pieces.append(tensors[index].reshape(*batch_shape, size).to(dtype))
    return torch.cat(pieces, dim=-1), unravel


def _batch_shape_to_ravel(tree: PyTree, *, holds_a_stack: bool) -> tuple[int, ...]:
    if isinstance(tree, Model):
        return tree.batch_shape
    if holds_a_stack:
        raise ValueError(
            "ravel() got a stack of models inside another tree, so it cannot give each member a "
            "row. Pass the stack on its own."
        )
    return ()
