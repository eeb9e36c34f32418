"""Sort clients into groups that can run together, because their batches have equal shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from diffparams._map import stages
from diffparams._map.clients import Client
from diffparams._model import trees
from diffparams._model.batches import checks, rows
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.rows import Positions
from diffparams._model.batches.stacking import stack
from diffparams._utils.pytrees import PyTree


class ClientGroup(NamedTuple):
    """Some clients that can run together.

    Attributes:
        positions: Their places in the order in which the user gave them.
        stacked: Their batches, if the user gave them stacked.
        members: Otherwise their batches one by one, as `clients(...)` holds them.
        in_stages: Whether the members may differ in the number and the shapes of their steps.
    """

    positions: Positions
    stacked: PyTree = None
    members: Sequence[Client] = ()
    in_stages: bool = False

    @property
    def size(self) -> int:
        """The number of clients."""
        return len(self.positions)

    @property
    def has_unequal_steps(self) -> bool:
        """Whether the members do differ in the number or the shapes of their steps."""
        if not self.in_stages:
            return False
        first_kind = self.members[0].kind()
        return any(member.kind() != first_kind for member in reversed(self.members))

    @property
    def has_tensor_subclasses(self) -> bool:
        """Whether a member holds a tensor whose class would be lost if it were stacked."""
        classes = {type(tensor) for member in self.members for tensor in member.tensors}
        return not classes <= {torch.Tensor, torch.nn.Parameter}

    def chunks(self, size: int) -> Iterator[ClientGroup]:
        """Cut the group into smaller ones of at most `size` clients."""
        if size >= self.size:
            yield self
            return
        starts = range(0, self.size, size)
        for start, stacked in zip(starts, rows.split(self.stacked, size), strict=False):
            stop = start + size
            yield self._replace(
                positions=self.positions[start:stop],
                stacked=stacked,
                members=self.members[start:stop],
            )

    def first_batch(self) -> PyTree:
        """Return the batch of the first client."""
        if self.members:
            return self.members[0].batch
        return next(rows.each(rows.select(self.stacked, range(1))))

    def each_batch(self) -> Iterator[PyTree]:
        """Iterate over the clients' batches."""
        if self.members:
            return (member.batch for member in self.members)
        return rows.each(self.stacked)

    def stack_batches(self) -> PyTree:
        """Return the batches stacked, which copies the members; or as `Stages`, if they differ."""
        if not self.members:
            return self.stacked
        if self.has_unequal_steps:
            return stages.Stages(self.members)
        tree_spec = self.members[0].tree_spec
        if any(isinstance(leaf, trees.Opened) for leaf in tree_spec.leaves):
            return stack(member.batch for member in self.members)
        if self.size == 1:
            return tree_spec.fill([tensor[None] for tensor in self.members[0].tensors])
        columns = zip(*(member.tensors for member in self.members), strict=True)
        return tree_spec.fill([torch.stack(column) for column in columns])


def group_of(members: Sequence[Client], *, in_stages: bool = False) -> ClientGroup:
    """Return the group that has these members."""
    positions = [member.position for member in members]
    return ClientGroup(positions, members=members, in_stages=in_stages)


def example_count(client: Client) -> int:
    """Return the length of axis 0 of a client's batch."""
    return client.tensors[0].shape[0]


def group_by_shapes(clients: Sequence[Client]) -> list[ClientGroup]:
    """Group the clients whose batches have equal shapes."""
    return [group_of(members) for members in _sort_into(clients, Client.kind).values()]


def group_by_example(clients: Sequence[Client]) -> list[ClientGroup]:
    """Group the clients that differ only in their numbers of examples, the largest first."""
    by_kind = _sort_into(clients, lambda client: _kind_after_axis_0(client, "examples"))
    return [
        group_of(sorted(members, key=example_count, reverse=True)) for members in by_kind.values()
    ]


def group_by_step(clients: Sequence[Client]) -> list[ClientGroup]:
    """Group the clients that can take their steps in stages, the one with the most steps first.

    Their steps may differ in number and, unless they come from `per_step`, in shape.
    """
    groups = []
    for members in _sort_into(clients, _kind_of_steps).values():
        first = members[0]
        if first.tree_spec.spec.type is PerStep or stages.step_spec(first) is not None:
            longest_first = sorted(members, key=stages.step_count, reverse=True)
            groups.append(group_of(longest_first, in_stages=True))
        else:
            groups.append(group_of(members))
    return groups


def _sort_into(
    clients: Sequence[Client], kind_of: Callable[[Client], Hashable]
) -> dict[Hashable, list[Client]]:
    by_kind: dict[Hashable, list[Client]] = {}
    for client in clients:
        by_kind.setdefault(kind_of(client), []).append(client)
    return by_kind


def _kind_of_steps(client: Client) -> Hashable:
    if client.tree_spec.spec.type is PerStep:
        return _kind_after_axis_0(client, "steps")
    step_spec = stages.step_spec(client)
    if step_spec is None:
        return client.kind()
    return step_spec


def _kind_after_axis_0(client: Client, unit: str) -> Hashable:
    lengths = {tensor.shape[:1] for tensor in client.tensors}
    if len(lengths) > 1 or () in lengths:
        # This names the tensor that is at fault.
        checks.axis_length(client.tensors, client.tree_spec, client.name, unit)
    return client.kind(first_axis=1)
