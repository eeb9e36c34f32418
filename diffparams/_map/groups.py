"""Cohorts: clients whose batches have equal shapes, so that they can run together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from diffparams._map import stages
from diffparams._map.clients import Client
from diffparams._model import trees
from diffparams._model.batches import checks, rows
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.rows import Positions
from diffparams._model.batches.stacking import stack


class ClientGroup(NamedTuple):
    """Its clients' places in the given order, and their batches: `stacked`, or one by one."""

    positions: Positions
    stacked: Any = None
    members: Sequence[Client] = ()
    in_stages: bool = False

    def parts(self, size: int) -> Iterator[ClientGroup]:
        """The clients, so many at a time."""
        count = len(self.positions)
        for start in range(0, count, size):
            own = slice(start, start + size)
            whole = self.members or size >= count
            stacked = self.stacked if whole else rows.select(self.stacked, range(count)[own])
            yield ClientGroup(self.positions[own], stacked, self.members[own], self.in_stages)

    def filled(self, size: int) -> ClientGroup:
        """With copies of the last client, up to so many."""
        if (count := len(self.positions)) == size:
            return self
        places = rows.with_copies(count, size - count)
        members = [self.members[place] for place in places if self.members]
        positions = [self.positions[place] for place in places]
        return ClientGroup(positions, rows.select(self.stacked, places), members, self.in_stages)

    @property
    def is_staged(self) -> bool:
        """Whether the clients differ in the number or the shapes of their steps."""
        return self.in_stages and len({member.kind() for member in self.members}) > 1

    def apart(self) -> Iterator[Any]:
        """Each client's batch."""
        return (m.batch for m in self.members) if self.members else rows.each(self.stacked)

    def together(self) -> Any:
        """The batches stacked, which only now copies them; or their `Stages`."""
        if not self.members:
            return self.stacked
        return stages.Stages(self.members) if self.is_staged else _stacked(self.members)


def _stacked(members: Sequence[Client]) -> Any:
    tree_spec = members[0].tree_spec
    if any(isinstance(leaf, trees.Opened) for leaf in tree_spec.leaves):
        return stack(member.batch for member in members)
    if len(members) == 1:
        return tree_spec.fill([tensor[None] for tensor in members[0].tensors])
    columns = zip(*(member.tensors for member in members), strict=True)
    return tree_spec.fill([torch.stack(column) for column in columns])


def length(client: Client) -> int:
    """Of axis 0."""
    return len(client.tensors[0])


def client_groups(window: Sequence[Client], *, unequal: str | None = None) -> list[ClientGroup]:
    """The clients by their shapes.

    They may have `unequal` numbers of "examples" along axis 0; or `unequal` "steps", in number
    and, unless they are `per_step`, in shape. The longest comes first.
    """
    kinds: dict[Any, list[Client]] = {}
    for client in window:
        spec = stages.step_spec(client) if unequal == "steps" else None
        along = unequal == "examples" or (unequal and client.tree_spec.spec.type is PerStep)
        if along and not all(t.ndim and len(t) == len(client.tensors[0]) for t in client.tensors):
            checks.axis_length(client.tensors, client.tree_spec, client.name, str(unequal))
        size = length if along else None if spec is None else stages.step_count
        kind = client.kind(int(bool(along))) if spec is None else spec
        kinds.setdefault((size, kind), []).append(client)
    found = []
    for (size, _), members in kinds.items():
        members = sorted(members, key=size, reverse=True) if size else members
        staged = bool(size) and unequal == "steps"
        found.append(ClientGroup([client.position for client in members], None, members, staged))
    return found
