"""Let clients whose steps differ in number or shape take those of one shape together.

Each client takes its own steps in their order. Clients are independent, so one may wait for others.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from diffparams._map.clients import Client
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import Listed
from diffparams._utils.pytrees import PyTreeSpec


class Stage(NamedTuple):
    """The clients at these `places` each take so many `steps`, from their `starts` on."""

    places: list[int]
    starts: list[int]
    steps: int


class _Run(NamedTuple):
    """A client's next steps, all of one kind."""

    kind: tuple[Any, ...]
    start: int
    stop: int


def step_spec(client: Client) -> PyTreeSpec | None:
    """The structure of each batch of a client's `steps`, if that is one, of tensors alone."""
    spec = client.tree_spec.spec
    if spec.type is not Listed or any(client.tree_spec.leaves):
        return None
    first, *others = spec.child(0).children()
    return first if first.type is not MicroBatches and all(s == first for s in others) else None


def step_count(client: Client) -> int:
    """Of a `per_step`, or of `steps`."""
    spec = client.tree_spec.spec
    return spec.child(0).num_children if spec.type is Listed else len(client.tensors[0])


def _runs(client: Client) -> list[_Run]:
    """The last run comes first."""
    count = step_count(client)
    if client.tree_spec.spec.type is PerStep:
        return [_Run((), 0, count)]
    facts, width = [(t.shape, t.dtype) for t in client.tensors], len(client.tensors) // count
    runs = [_Run((), 0, 0)]
    for kind, like in itertools.groupby(zip(*[iter(facts)] * width, strict=True)):
        runs.append(_Run(kind, runs[-1].stop, runs[-1].stop + len(list(like))))
    return runs[:0:-1]


def schedule(members: Sequence[Client]) -> Iterator[Stage]:
    """A kind goes on while anyone wants it, so a short batch waits until the epoch has ended."""
    runs = list(map(_runs, members))
    waiting: dict[tuple[Any, ...], list[int]] = {}
    for place, own in enumerate(runs):
        waiting.setdefault(own[-1].kind, []).append(place)
    kind: Any = None
    while waiting:
        kind = kind if kind in waiting else next(iter(waiting))
        places = sorted(waiting.pop(kind))
        due = [runs[place].pop() for place in places]
        steps = min(run.stop - run.start for run in due)
        yield Stage(places, [run.start for run in due], steps)
        for place, run in zip(places, due, strict=True):
            if run.start + steps < run.stop:
                runs[place].append(run._replace(start=run.start + steps))
            if runs[place]:
                waiting.setdefault(runs[place][-1].kind, []).append(place)


def company(members: Sequence[Client]) -> float:
    """How many clients take a step together, on average."""
    return sum(map(step_count, members)) / sum(stage.steps for stage in schedule(members))


class Stages:
    """The batches of such clients."""

    def __init__(self, members: Sequence[Client]) -> None:
        self._members = members
        self.steps = list(map(step_count, members))

    def __iter__(self) -> Iterator[tuple[list[int], PerStep]]:
        """Each stage's places among the clients, and its batches, which are stacked only now."""
        spec = step_spec(self._members[0])
        for places, starts, steps in schedule(self._members):
            own = [(self._members[p].tensors, at) for p, at in zip(places, starts, strict=True)]
            if spec is None:
                table = [[t[at : at + steps] for t in tensors] for tensors, at in own]
                columns = list(map(torch.stack, zip(*table, strict=True)))
                yield places, self._members[0].tree_spec.fill(columns)
                continue
            width = spec.num_leaves
            flat = [t for tensors, at in own for t in tensors[at * width : (at + steps) * width]]
            columns = [torch.stack(flat[i::width]).unflatten(0, (-1, steps)) for i in range(width)]
            yield places, PerStep(spec.unflatten(columns))
