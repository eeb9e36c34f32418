"""`examples`: each row of a batch, or of a loader's batches, as a client of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from diffparams._map.clients import READ_AHEAD_BYTES, Client, Clients
from diffparams._model import trees
from diffparams._model.batches import checks, rows, shared
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.shared import Shared
from diffparams._model.batches.steps import Steps
from diffparams._model.model import Model
from diffparams._torch.dynamo import opaque
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree

_READ_AHEAD_EXAMPLES = 4096
"""A loader's batches of one shape are joined up to this many rows, which then share a plan."""


@opaque
def examples(source: PyTree | Iterable[PyTree], /) -> PyTree:
    """Make each row of a batch a client, whose own batch has just that row.

    Args:
        source: One batch, which is any pytree with the examples along axis 0. Or a DataLoader or
            another iterable of batches, which a call reads a part at a time. A list counts as one
            batch, so wrap a list of batches in `iter()`.

    Returns:
        What to pass as a verb's `batches`, `support` or `query`. For one batch, that is a pytree
        of views with the shape `[examples, 1, ...]`.

    Example:
        >>> x = torch.tensor([[3.0, 4.0], [6.0, 8.0]])
        >>> net = nn.Linear(2, 1, bias=False)
        >>> dp.client_stats(lambda net, x: net(x).sum(), net, dp.examples(x)).norms
        tensor([ 5., 10.])
    """
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        raise TypeError("examples() takes batches, and a Dataset has none. Pass a DataLoader.")
    if _is_loader(source):
        return LoadedExamples(source)
    _count_rows(shared.unshared_part(source), "batch")
    return _with_one_row_each(source)


def _is_loader(source: object) -> bool:
    if not isinstance(source, Iterable) or isinstance(source, Tensor | np.ndarray | Model | str):
        return False
    _, spec = pytrees.flatten(source)
    return spec.is_leaf() and not isinstance(source, Steps)


def _count_rows(batch: PyTree, name: str) -> int:
    if isinstance(batch, Clients | MicroBatches | PerStep | Steps):
        raise TypeError(
            f"examples() takes a plain batch or a loader of them, but {name} is already marked as "
            "clients, steps or pieces."
        )
    return checks.axis_length(*trees.split(batch), name, "examples")


def _with_one_row_each(batch: PyTree) -> PyTree:
    def add_axis(node: Tensor | Shared) -> Tensor | Shared:
        return node if isinstance(node, Shared) else node[:, None]

    kinds: Any = (Tensor, Shared)
    return pytrees.map_nodes(add_axis, batch, kinds)


class Block(NamedTuple):
    """Consecutive examples of a loader, stacked as clients."""

    positions: range
    stacked: PyTree


class LoadedExamples(Clients):
    """The result of `examples` for a loader, each item of which holds several clients."""

    def __init__(self, loader: Iterable[PyTree]) -> None:
        super().__init__(iter(()), separable=False)
        self._source = loader

    def __repr__(self) -> str:
        return "examples(read lazily)"

    def with_source(self, source: Iterable[PyTree]) -> LoadedExamples:
        return LoadedExamples(source)

    def each_batch(self) -> Iterator[PyTree]:
        for batch in self._checked_batches():
            yield from rows.each(_with_one_row_each(batch.batch))

    def held(self) -> LoadedExamples:
        return LoadedExamples([trees.map_tensors(torch.clone, batch) for batch in self.read()])

    def first_part(self, size: int | None) -> LoadedExamples:
        first = next(self.blocks(size))
        return LoadedExamples([trees.map_tensors(lambda tensor: tensor[:, 0], first.stacked)])

    def blocks(
        self, size: int | None, check: Callable[[Client], None] | None = None
    ) -> Iterator[Block]:
        """Yield all examples in order, with consecutive batches of one kind joined.

        Args:
            size: The number of examples at which a block is full, if that is not the default.
            check: Sees each batch as it is read, before it is copied.
        """
        most = size or _READ_AHEAD_EXAMPLES
        pending: list[Client] = []
        held_bytes = 0
        for batch in self._checked_batches():
            if check is not None:
                check(batch)
            if pending and batch.kind(first_axis=1) != pending[0].kind(first_axis=1):
                yield _joined(pending)
                pending = []
                held_bytes = 0
            # A source may refill the same tensors.
            pending.append(batch._replace(tensors=[tensor.clone() for tensor in batch.tensors]))
            held_bytes += sum(tensor.numel() * tensor.itemsize for tensor in batch.tensors)
            if len(_positions(pending)) >= most or held_bytes >= READ_AHEAD_BYTES:
                yield _joined(pending)
                pending = []
                held_bytes = 0
        if pending:
            yield _joined(pending)

    def _checked_batches(self) -> Iterator[Client]:
        """Yield each batch that has rows, with the position of its first one."""
        position = 0
        for number, batch in enumerate(self.read()):
            name = f"the loader's batch {number}"
            tensors, tree_spec = trees.split(batch)
            if shared.holds_shared(batch) or any(
                isinstance(leaf, trees.Opened) for leaf in tree_spec.leaves
            ):
                raise TypeError(f"{name} holds shared() or a model. Pass those in args.")
            count = _count_rows(batch, name)
            if count > 0:
                yield Client(position, tensors, tree_spec)
            position += count
        if position == 0:
            raise ValueError("The loader has no examples. If it is a generator, it may be spent.")


def _positions(batches: Sequence[Client]) -> range:
    last = batches[-1]
    return range(batches[0].position, last.position + len(last.tensors[0]))


def _joined(batches: Sequence[Client]) -> Block:
    tensors = batches[0].tensors
    if len(batches) > 1:
        columns = zip(*(batch.tensors for batch in batches), strict=True)
        tensors = [torch.cat(column) for column in columns]
    stacked = batches[0].tree_spec.fill([tensor[:, None] for tensor in tensors])
    return Block(_positions(batches), stacked)
