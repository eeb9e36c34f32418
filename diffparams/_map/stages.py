"""Let clients whose steps differ in number or shape take those of one shape together.

Each client takes its steps in their order. Clients are independent, so one may wait for others.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from diffparams._map import thresholds
from diffparams._map.clients import Client
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import ListedSteps
from diffparams._utils.pytrees import PyTreeSpec

_shape_and_dtype = operator.attrgetter("shape", "dtype")


class Stage(NamedTuple):
    """Some steps that some clients take together.

    Attributes:
        places: The clients' places in their group.
        starts: For each of those clients, the number of its first step in the stage.
        steps: How many steps each of them takes.
        shapes: What the batches of those steps have in common.
    """

    places: list[int]
    starts: list[int]
    steps: int
    shapes: Hashable


class _EqualSteps(NamedTuple):
    """A client's steps from `start` to `stop`, whose batches all have these `shapes`."""

    shapes: Hashable
    start: int
    stop: int


class Stages:
    """The batches of a group of clients with unequal steps.

    Attributes:
        steps: Each client's number of steps.
    """

    def __init__(self, members: Sequence[Client]) -> None:
        self._members = members
        self.steps = [step_count(member) for member in members]

    def __iter__(self) -> Iterator[tuple[list[int], PerStep, bool]]:
        """Yield each stage's places in the group, and its batches, which are stacked only now.

        A flag follows, which says whether their shape is common enough to be worth compiling.
        """
        spec = step_spec(self._members[0])
        stages = list(schedule(self._members))
        batch_counts: collections.Counter[Hashable] = collections.Counter()
        for stage in stages:
            batch_counts[stage.shapes] += len(stage.places) * stage.steps
        enough = min(thresholds.COMPILED_CLIENTS, max(batch_counts.values()))
        for stage in stages:
            if spec is None:
                batches = self._stack_per_step(stage)
            else:
                batches = self._stack_listed(stage, spec)
            yield stage.places, batches, batch_counts[stage.shapes] >= enough

    def _stack_per_step(self, stage: Stage) -> PerStep:
        table = []
        for place, start in zip(stage.places, stage.starts, strict=True):
            stop = start + stage.steps
            table.append([tensor[start:stop] for tensor in self._members[place].tensors])
        columns = [torch.stack(column) for column in zip(*table, strict=True)]
        return self._members[0].tree_spec.fill(columns)

    def _stack_listed(self, stage: Stage, spec: PyTreeSpec) -> PerStep:
        # A client's tensors are those of its first batch, then those of its second, and so on.
        per_batch = spec.num_leaves
        tensors = []
        for place, start in zip(stage.places, stage.starts, strict=True):
            stop = start + stage.steps
            tensors += self._members[place].tensors[start * per_batch : stop * per_batch]
        columns = [torch.stack(tensors[index::per_batch]) for index in range(per_batch)]
        by_client = [column.unflatten(0, (-1, stage.steps)) for column in columns]
        return PerStep(spec.unflatten(by_client))


def step_spec(client: Client) -> PyTreeSpec | None:
    """Return the one structure of the batches in a client's `steps`, if they hold only tensors."""
    spec = client.tree_spec.spec
    if spec.type is not ListedSteps or any(client.tree_spec.leaves):
        return None
    first, *others = spec.child(0).children()
    if first.type is MicroBatches or any(other != first for other in others):
        return None
    return first


def step_count(client: Client) -> int:
    """Return the number of steps of a client whose batch is `per_step(...)` or `steps(...)`."""
    spec = client.tree_spec.spec
    if spec.type is ListedSteps:
        return spec.child(0).num_children
    return len(client.tensors[0])


def schedule(members: Sequence[Client]) -> Iterator[Stage]:
    """Yield the stages in which the members take all their steps.

    One shape goes on while any client wants it, so a short batch waits until the epoch has ended.
    """
    remaining = [_equal_steps(member)[::-1] for member in members]
    waiting: dict[Hashable, list[int]] = {}

    def queue(place: int) -> None:
        if remaining[place]:
            waiting.setdefault(remaining[place][-1].shapes, []).append(place)

    for place in range(len(members)):
        queue(place)
    shapes: Hashable = None
    while waiting:
        if shapes not in waiting:
            shapes = next(iter(waiting))
        places = sorted(waiting.pop(shapes))
        due = [remaining[place].pop() for place in places]
        steps = min(equal.stop - equal.start for equal in due)
        yield Stage(
            places=places, starts=[equal.start for equal in due], steps=steps, shapes=shapes
        )
        for place, equal in zip(places, due, strict=True):
            if equal.start + steps < equal.stop:
                remaining[place].append(_EqualSteps(shapes, equal.start + steps, equal.stop))
            queue(place)


def mean_clients_per_step(members: Sequence[Client]) -> float:
    """Return how many of the members take a step together, on average."""
    client_steps = sum(step_count(member) for member in members)
    return client_steps / sum(stage.steps for stage in schedule(members))


def _equal_steps(client: Client) -> list[_EqualSteps]:
    """Cut a client's steps wherever the shapes of their batches change."""
    count = step_count(client)
    if client.tree_spec.spec.type is PerStep:
        return [_EqualSteps(shapes=(), start=0, stop=count)]

    per_batch = len(client.tensors) // count
    kinds = list(map(_shape_and_dtype, client.tensors))
    batches = zip(*(kinds[index::per_batch] for index in range(per_batch)), strict=True)
    sequences = []
    start = 0
    for shapes, equal in itertools.groupby(batches):
        stop = start + len(list(equal))
        sequences.append(_EqualSteps(shapes=shapes, start=start, stop=stop))
        start = stop
    return sequences
