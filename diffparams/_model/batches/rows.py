"""Take clients out of a stacked pytree, and put their results together again."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from diffparams._model import compare, trees
from diffparams._model.batches.shared import is_repeated
from diffparams._model.trees import TreeSpec
from diffparams._utils import memory
from diffparams._utils.pytrees import PyTree

Positions = Sequence[int]
"""The places of some clients in the order in which the user gave them."""

Part = tuple[Positions, PyTree]
"""The positions of some clients, and a pytree that is stacked over those clients."""


def as_slice(positions: Positions) -> slice | None:
    """Return the positions as a slice, or None if they are not consecutive."""
    consecutive = range(positions[0], positions[0] + len(positions))
    if positions == consecutive or positions == list(consecutive):
        return slice(consecutive.start, consecutive.stop)
    return None


def as_index(positions: Positions, device: torch.device) -> Tensor:
    """Return the positions as a tensor on `device`."""
    # Indexing by a list would wait until the device is idle.
    return memory.sent(torch.tensor(positions, dtype=torch.int64, device="cpu"), device)


def with_copies(count: int, added: int) -> Positions:
    """Return the positions of `count` clients, and then the last one `added` more times."""
    return list(range(count)) + [count - 1] * added


def select(tree: PyTree, positions: Positions) -> PyTree:
    """Return some clients of a stacked pytree: as views, if they are consecutive."""
    tensors, tree_spec = trees.split(tree, keep_factors=True)
    mapped = _mapped_indices(tensors, tree_spec)
    if not mapped:
        return tree
    consecutive = as_slice(positions)
    if consecutive is None:
        indices = index_per_device(positions, tensors)
        selected = [_pick(tensors[i], indices[tensors[i].device]) for i in mapped]
    else:
        selected = [tensors[i][consecutive] for i in mapped]
    return tree_spec.fill(trees.put(tensors, mapped, selected))


def _pick(tensor: Tensor, index: Tensor) -> Tensor:
    if is_repeated(tensor):
        return tensor[0].expand(len(index), *tensor.shape[1:])
    return tensor.index_select(0, index)


def split(tree: PyTree, size: int) -> Iterator[PyTree]:
    """Iterate over views of `size` clients each; without end, if they share all of `tree`."""
    tensors, tree_spec = trees.split(tree, keep_factors=True)
    mapped = _mapped_indices(tensors, tree_spec)
    if not mapped:
        return itertools.repeat(tree)
    pieces = zip(*[_split_tensor(tensors[i], size) for i in mapped], strict=True)
    return (tree_spec.fill(trees.put(tensors, mapped, piece)) for piece in pieces)


def _split_tensor(tensor: Tensor, size: int) -> Iterable[Tensor]:
    if tensor.requires_grad:
        # The backward pass of each single slice would make a gradient as large as the whole.
        return tensor.split(size)
    return (tensor[start : start + size] for start in range(0, len(tensor), size))


def each(tree: PyTree) -> Iterator[PyTree]:
    """Iterate over views of single clients; without end, if they share all of `tree`."""
    tensors, tree_spec = trees.split(tree, keep_factors=True)
    flags = tree_spec.mapped(tensors)
    if not any(flags):
        return itertools.repeat(tree)
    columns: list[Iterable[Tensor]] = []
    for tensor, is_mapped in zip(tensors, flags, strict=True):
        if is_mapped:
            columns.append(tensor.unbind())
        else:
            columns.append(itertools.repeat(tensor))
    return map(tree_spec.fill, zip(*columns, strict=False))


def replaced(tree: PyTree, positions: Positions, part: PyTree, *, in_place: bool = False) -> PyTree:
    """Return a stacked pytree with `part` in place of `select(tree, positions)`."""
    tensors, tree_spec = trees.split(tree)
    new_rows, _ = trees.split(part)
    indices = index_per_device(positions, tensors)
    write = Tensor.index_copy_ if in_place else Tensor.index_copy
    for i in _mapped_indices(tensors, tree_spec):
        old = tensors[i]
        tensors[i] = write(old, 0, indices[old.device], new_rows[i].to(old.dtype))
    return tree_spec.fill(tensors)


def in_order(parts: Sequence[Part], name: str) -> PyTree:
    """Return one stacked pytree, in the user's order, from parts that cover all the clients."""
    if len(parts) == 1:
        positions, tree = parts[0]
        if as_slice(positions):
            return tree
    positions, tree = joined(parts, name)
    tensors, tree_spec = trees.split(tree)
    if not tensors:
        return tree
    index = ordering(list(positions), tensors[0].device)
    if index is None:
        return tree
    return tree_spec.fill([tensor[index.to(tensor.device)] for tensor in tensors])


def ordering(positions: list[int], device: torch.device) -> Tensor | None:
    """Return the index that sorts rows with these positions, or None if they are sorted."""
    places = list(range(len(positions)))
    if positions == places:
        return None
    return as_index(sorted(places, key=positions.__getitem__), device)


def joined(parts: Sequence[Part], name: str) -> Part:
    """Concatenate the parts, which messages call `name`."""
    table, tree_spec = _tensors_of_each(parts, name, client_axes=1)
    all_positions = [position for positions, _ in parts for position in positions]
    columns = zip(*table, strict=True)
    return all_positions, tree_spec.fill([torch.cat(column) for column in columns])


def stacked(singles: Sequence[Part], name: str) -> PyTree:
    """Stack the pytrees of single clients, which have no client axis. One is not copied."""
    table, tree_spec = _tensors_of_each(singles, name, client_axes=0)
    if len(table) == 1:
        return tree_spec.fill([tensor.unsqueeze(0) for tensor in table[0]])
    columns = zip(*table, strict=True)
    return tree_spec.fill([torch.stack(column) for column in columns])


def _tensors_of_each(
    parts: Sequence[Part], name: str, *, client_axes: int
) -> tuple[list[list[Tensor]], TreeSpec]:
    """Return each part's tensors and their common structure, or raise if the parts differ."""

    def kinds(tensors: list[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
        return [(tensor.shape[client_axes:], tensor.dtype) for tensor in tensors]

    def first_client(tensors: list[Tensor]) -> list[Tensor]:
        if client_axes == 0:
            return tensors
        return [tensor[0] for tensor in tensors]

    _, first_tree = parts[0]
    first, first_spec = trees.split(first_tree, as_models=True)
    first_kinds = kinds(first)
    table = [first]
    for positions, tree in parts[1:]:
        tensors, tree_spec = trees.split_like(tree, first_spec.spec, as_models=True)
        difference = compare.tree_spec_difference(first_spec, tree_spec, name)
        if not difference and kinds(tensors) != first_kinds:
            difference = compare.tensor_difference(
                first_client(first), first_client(tensors), tree_spec, name
            )
        if difference:
            raise ValueError(
                f"The clients' results cannot be stacked: for client {positions[0]}, {difference}. "
                "Give aux one shape for all, and return tensors, not item()."
            )
        table.append(tensors)
    return table, first_spec


def _mapped_indices(tensors: list[Tensor], tree_spec: TreeSpec) -> list[int]:
    """Return the indices of the tensors that have a client axis."""
    return [index for index, is_mapped in enumerate(tree_spec.mapped(tensors)) if is_mapped]


def index_per_device(positions: Positions, tensors: list[Tensor]) -> dict[torch.device, Tensor]:
    """Return `as_index(positions)` for each device of `tensors`."""
    devices = {tensor.device for tensor in tensors}
    return {device: as_index(positions, device) for device in devices}
