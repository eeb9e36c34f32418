"""Backpropagate through a loop one replayed stretch at a time, and check each replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from diffparams._loops import digests
from diffparams._loops.replay import Grads, Replay, Tensors
from diffparams._loops.timeline import Pieces
from diffparams._torch import functorch
from diffparams._utils.numerics import added

STRIDE = 64
"""The most steps that run in one go where memory must not grow with the length."""


class Mark(NamedTuple):
    """All that is needed to go on from a step."""

    time: int
    carry: Tensors
    random: Tensors


def record(
    replay: Replay, inputs: Tensors, stops: Sequence[int], keep: Callable[[Mark], object]
) -> Tensors:
    """The outputs of the whole loop. `keep` gets the mark at the start of each stretch."""
    mark, pieces = Mark(0, inputs[: replay.carried], replay.replay_context.random_state()), []
    with replay.bar("forward") as bar:
        for stop in stops:
            keep(mark)
            bar.update(stop - mark.time)
            mark, ys = _advanced(replay, inputs, mark, stop)
            pieces.append(ys)
    return [*mark.carry, *map(torch.cat, zip(*pieces, strict=True))]


def skip(replay: Replay, inputs: Tensors, mark: Mark, stop: int) -> Mark:
    """The mark at `stop`, from an earlier one."""
    replay.replay_context.set_random_state(mark.random)
    while mark.time < stop:
        mark, _ = _advanced(replay, inputs, mark, min(stop, mark.time + STRIDE))
    return mark


def _advanced(replay: Replay, inputs: Tensors, mark: Mark, stop: int) -> tuple[Mark, Tensors]:
    outputs = replay.advance(inputs, mark.carry, range(mark.time, stop))
    random = replay.replay_context.random_state()
    return Mark(stop, outputs[: replay.carried], random), outputs[replay.carried :]


def evidence(replay: Replay, outputs: Tensors) -> Tensors:
    """What an `Unwinding` needs of the loop's outputs."""
    return [*map(digests.digest, outputs[: replay.carried]), *outputs[replay.carried :]]


class Unwinding:
    """Sums the gradients of the stretches that it is given, in any order.

    Args:
        first: The `evidence` of the first run.
    """

    def __init__(self, replay: Replay, inputs: Tensors, first: Tensors, cotangents: Grads) -> None:
        replay.check_surroundings()
        self._replay, self._inputs, size = replay, inputs, replay.carried
        self._ys, self._y_cotangents = first[size:], cotangents[size:]
        self._known = {replay.length: first[:size]}
        self._x_grads: Pieces = []
        self._totals: Grads = [None] * len(replay.parts(inputs)[2])
        self._differences: Tensors = []

    def expect(self, mark: Mark) -> None:
        """Have the stretch that ends at this mark of the first run compared with it."""
        self._known[mark.time] = list(map(digests.digest, mark.carry))

    def back(
        self, mark: Mark, stop: int, cotangents: Grads, *, onward: bool = False
    ) -> tuple[Grads, Mark]:
        """The cotangents of the carry at `mark`, from those at `stop`; and the mark at `stop`.

        It empties `mark.carry` and `cotangents`. The new mark has a carry only with `onward`.
        """
        replay, steps = self._replay, range(mark.time, stop)
        replay.replay_context.set_random_state(mark.random)
        cotangents += [None if c is None else c[mark.time : stop] for c in self._y_cotangents]
        found = replay.pull_back(self._inputs, mark.carry, steps, cotangents, onward=onward)
        size, edge = replay.carried, len(found.grads) - len(self._totals)
        self._x_grads.append((steps, found.grads[size:edge]))
        self._totals = list(map(added, self._totals, found.grads[edge:]))
        flags = replay.differences(found.ys, [y[mark.time : stop] for y in self._ys])
        flags += replay.differences(found.digests, self._known.pop(stop, []))
        if flags:
            self._differences = [functorch.on_plain(digests.any_of, *flags, *self._differences)]
        return found.grads[:size], Mark(stop, found.carry, found.random)

    def gradients(self, carry: Grads) -> Grads:
        """Those of all inputs, given the first carry's."""
        replay = self._replay
        replay.timeline.check()
        digests.check_replayed(replay.method, self._differences)
        pieces = sorted(self._x_grads, key=lambda piece: piece[0].start)
        xs = replay.timeline.gradients(pieces, replay.parts(self._inputs)[1])
        return [*carry, *xs, *self._totals]
