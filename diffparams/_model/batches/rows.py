"""Take clients out of a stacked pytree, and put their results together again."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._model import compare, trees
from diffparams._model.trees import TreeSpec
from diffparams._utils import scope

Positions = Sequence[int]
"""Some clients' places in the order in which they were given."""
Part = tuple[Positions, Any]
"""Some clients, and a pytree that is stacked over them."""


def as_slice(positions: Positions) -> slice | None:
    """The positions as a slice, if they are consecutive."""
    run = range(positions[0], positions[0] + len(positions))
    return slice(run.start, run.stop) if positions == run or positions == list(run) else None


def as_index(positions: Positions, device: torch.device) -> Tensor:
    """The positions on a device. Indexing by a list would wait until the device is idle."""
    pinned = device.type == "cuda" and not scope.tracing()
    index = torch.tensor(positions, dtype=torch.int64, device="cpu", pin_memory=pinned)
    return index.to(device, non_blocking=True)


def with_copies(count: int, added: int) -> Positions:
    """So many clients, and then the last one again so many times."""
    return [*range(count), *[count - 1] * added]


def select(tree: Any, positions: Positions) -> Any:
    """Some clients of a stacked pytree."""
    tensors, tree_spec = trees.split(tree)
    if not any(flags := tree_spec.mapped(tensors)):
        return tree
    rows = as_slice(positions)
    pairs = zip(tensors, flags, strict=True)
    if rows:
        return tree_spec.fill([t[rows] if own else t for t, own in pairs])
    indices = {device: as_index(positions, device) for device in {t.device for t in tensors}}
    return tree_spec.fill([t.index_select(0, indices[t.device]) if own else t for t, own in pairs])


def replaced(tree: Any, positions: Positions, part: Any, *, in_place: bool = False) -> Any:
    """A stacked pytree with `part`, which is like `select(tree, positions)`, for those clients."""
    tensors, tree_spec = trees.split(tree)
    write = Tensor.index_copy_ if in_place else Tensor.index_copy
    indices = {device: as_index(positions, device) for device in {t.device for t in tensors}}
    table = zip(tensors, trees.split(part)[0], tree_spec.mapped(tensors), strict=True)
    new = [write(t, 0, indices[t.device], own.to(t.dtype)) if on else t for t, own, on in table]
    return tree_spec.fill(new)


def each(tree: Any) -> Iterator[Any]:
    """The clients of a stacked pytree, as views; without end if they share all of it."""
    tensors, tree_spec = trees.split(tree)
    if not any(flags := tree_spec.mapped(tensors)):
        return itertools.repeat(tree)
    pairs = zip(tensors, flags, strict=True)
    columns = [t.unbind() if own else itertools.repeat(t) for t, own in pairs]
    return map(tree_spec.fill, zip(*columns, strict=False))


def in_order(parts: Sequence[Part], name: str) -> Any:
    """One stacked pytree from parts that cover all the clients."""
    if len(parts) == 1 and as_slice(parts[0][0]):
        return parts[0][1]
    order, tree = joined(parts, name)
    tensors, tree_spec = trees.split(tree)
    if not tensors or (back := ordering(list(order), tensors[0].device)) is None:
        return tree
    return tree_spec.fill([tensor[back.to(tensor.device)] for tensor in tensors])


def joined(parts: Sequence[Part], name: str) -> Part:
    """The parts, one after another."""
    table, tree_spec = _aligned(parts, name, 1)
    order = [position for positions, _ in parts for position in positions]
    return order, tree_spec.fill([torch.cat(column) for column in zip(*table, strict=True)])


def stacked(singles: Sequence[Part], name: str) -> Any:
    """One pytree from those of single clients, with no client axis. One alone is not copied."""
    table, tree_spec = _aligned(singles, name, 0)
    if len(table) == 1:
        return tree_spec.fill([tensor.unsqueeze(0) for tensor in table[0]])
    return tree_spec.fill([torch.stack(column) for column in zip(*table, strict=True)])


def _aligned(parts: Sequence[Part], name: str, axes: int) -> tuple[list[list[Tensor]], TreeSpec]:
    """The tensors of each part, which must be like those of the first after so many `axes`."""
    first, tree_spec = trees.split(parts[0][1], as_models=True)
    table, kinds = [first], [(t.shape[axes:], t.dtype) for t in first]
    for positions, tree in parts[1:]:
        tensors, other = trees.split_like(tree, tree_spec.spec, as_models=True)
        how = compare.tree_spec_difference(tree_spec, other, name)
        if not how and kinds != [(t.shape[axes:], t.dtype) for t in tensors]:
            old, new = ([t[(0,) * axes] for t in row] for row in (first, tensors))
            how = compare.tensor_difference(old, new, other, name)
        if how:
            raise ValueError(
                f"The clients' results cannot be stacked: for client {positions[0]}, {how}. "
                "Give aux one shape for all, and return tensors, not item()."
            )
        table.append(tensors)
    return table, tree_spec


def ordering(order: list[int], device: torch.device) -> Tensor | None:
    """The index that sorts what was computed in this order; None if it is sorted."""
    places = list(range(len(order)))
    if order == places:
        return None
    return as_index(sorted(places, key=order.__getitem__), device)
