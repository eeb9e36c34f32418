"""Stack, split, copy and flatten pytrees of tensors, Models and modules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._model import compare
from diffparams._model.batches import checks, rows
from diffparams._model.model import Model
from diffparams._model.trees import split, split_like
from diffparams._torch.dynamo import opaque


@opaque
def stack(trees: Iterable[Any]) -> Any:
    """Stack like modules, Models or batches along a new axis 0, keeping the graph.

    Modules become a Model. A frozen parameter that is one object in all inputs is not copied.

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
    first, tree_spec = split(items[0], as_models=True)
    table = [first]
    for index, item in enumerate(items[1:], 1):
        tensors, other = split_like(item, tree_spec.spec, as_models=True)
        name = f"trees[{index}]"
        if how := compare.tree_spec_difference(tree_spec, other, name):
            raise ValueError(
                f"stack() needs trees that differ only in their tensors' values, but {how}. "
                "Hold what varies in a tensor or a buffer."
            )
        if how := compare.tensor_difference(first, tensors, tree_spec, name):
            hint = " For unequal batches, use steps(); for unequal clients, use clients()."
            hint *= not isinstance(item, (Model, nn.Module))
            raise ValueError(f"stack() needs tensors like those of trees[0], but {how}.{hint}")
        table.append(tensors)

    frozen = tree_spec.in_group("frozen", outside=False)
    attributes = tree_spec.in_group("attributes", outside=False)

    def join(column: tuple[Tensor, ...], is_frozen: bool, is_attribute: bool) -> Tensor:
        head = column[0]
        if (is_frozen or is_attribute) and all(t is head for t in column):
            return head
        if is_attribute and all(not t.requires_grad and torch.equal(t, head) for t in column):
            return head
        return torch.stack(column)

    columns = list(zip(*table, strict=True))
    joined = list(map(join, columns, frozen, attributes))
    if not any(tree_spec.mapped(joined)):
        joined = [torch.stack(column) for column in columns]
    return tree_spec.fill(joined)


def unstack(tree: Any) -> list[Any]:
    """Split a pytree along axis 0 into views: the inverse of `stack`.

    Returns:
        A list with one pytree for each entry along axis 0.

    Example:
        >>> dp.unstack({"x": torch.tensor([1, 2])})
        [{'x': tensor(1)}, {'x': tensor(2)}]
    """
    tensors, tree_spec = split(tree, as_models=True)
    if tensors and not any(tree_spec.mapped(tensors)):
        raise ValueError("unstack() got a model that is not stacked: its batch_shape is ().")
    checks.axis_length(tensors, tree_spec, "tree", "clients")
    return list(rows.each(tree_spec.fill(tensors)))


@opaque
def detach(tree: Any) -> Any:
    """Copy a pytree without its graph: a snapshot, or a cut between two unrolls.

    Modules become Models, whose `params` are still the ones that verbs differentiate by. Frozen
    parameters are shared, and not copied.

    Returns:
        A pytree of the same structure and shapes.

    Example:
        >>> dp.detach(nn.Linear(1, 1)).params["bias"].requires_grad
        False
    """
    tensors, tree_spec = split(tree, as_models=True)
    pairs = zip(tensors, tree_spec.in_group("frozen", outside=False), strict=True)
    return tree_spec.fill([t.detach() if frozen else t.detach().clone() for t, frozen in pairs])


def ravel(tree: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """Join a pytree's tensors into one vector; also return the differentiable inverse.

    Of a Model or a module, only the trainable parameters go into the vector.

    Returns:
        The vector, of shape `[numbers]`, and a function from such a vector to a pytree like `tree`.

    Example:
        >>> vector, unravel = dp.ravel(nn.Linear(3, 2))
        >>> vector.shape, unravel(torch.arange(8.0)).params["bias"]
        (torch.Size([8]), tensor([6., 7.]))
    """
    tensors, tree_spec = split(tree, as_models=True)
    chosen = [i for i, on in enumerate(tree_spec.in_group("params", outside=True)) if on]
    if not chosen:
        raise ValueError("ravel() got a tree with no tensor or trainable parameter.")
    checks.check_devices(tree=tree)
    dtype = functools.reduce(torch.promote_types, (tensors[i].dtype for i in chosen))
    sizes = [tensors[i].numel() for i in chosen]

    def unravel(vector: Tensor) -> Any:
        if vector.shape != (sum(sizes),):
            raise ValueError(
                f"unravel() takes a vector of shape ({sum(sizes)},), not {tuple(vector.shape)}."
            )
        new = list(tensors)
        for index, piece in zip(chosen, vector.split(sizes), strict=True):
            piece = piece.reshape(tensors[index].shape)
            new[index] = piece if tensors[index].dtype == dtype else piece.to(tensors[index].dtype)
        return tree_spec.fill(new)

    return torch.cat([tensors[i].reshape(-1).to(dtype) for i in chosen]), unravel
