"""Go through a loop one segment at a time: forwards with no graph, and backwards by replay."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._loops.methods.owned import Owned
from diffparams._loops.methods.replay import Outputs, Replay
from diffparams._loops.methods.step_data import SegmentGrads
from diffparams._ops.derivatives import Grads
from diffparams._ops.recompute import BackwardPass
from diffparams._ops.replay_check import digest
from diffparams._utils.numerics import added
from diffparams._utils.random_state import RandomState


class LoopState(NamedTuple):
    """All that is needed to go on from the start of step `time`."""

    time: int
    carry: Owned[list[Tensor]]
    random_state: RandomState


def run_forwards(
    replay: Replay, inputs: list[Tensor], times: Collection[int], keep: Callable[[LoopState], None]
) -> Outputs:
    """Run the whole loop, and pass its state at the start of each of the `times` to `keep`."""
    stops = {*times, *range(0, replay.length, replay.stride), replay.length} - {0}
    carry = replay.divide(inputs).carry
    time = 0
    pieces = []
    with replay.progress_bar("forward", replay.length) as bar:
        for stop in sorted(stops):
            if time in times:
                keep(LoopState(time=time, carry=Owned(carry), random_state=replay.random_state()))
            carry, ys = replay.advance(inputs, carry, range(time, stop))
            pieces.append(ys)
            bar.update(stop - time)
            time = stop
    return Outputs(carry=carry, ys=[torch.cat(column) for column in zip(*pieces, strict=True)])


def skip_forwards(replay: Replay, inputs: list[Tensor], start: LoopState, stop: int) -> LoopState:
    """Return the state at step `stop`, from an earlier one."""
    start.random_state.restore()
    carry = start.carry.take()
    for time in range(start.time, stop, replay.stride):
        steps = range(time, min(stop, time + replay.stride))
        carry = replay.advance(inputs, carry, steps).carry
    return LoopState(time=stop, carry=Owned(carry), random_state=replay.random_state())


def first_run_summary(outputs: Outputs) -> list[Tensor]:
    """Return what a `BackwardSweep` needs of the first run, to check the replays against."""
    return [digest(tensor) for tensor in outputs.carry] + outputs.ys


class BackwardSweep:
    """Sums the gradients of the segments that it is given, in any order, and checks each replay.

    Args:
        backward: Its saved tensors start with the `first_run_summary`.

    Attributes:
        last_cotangents: The cotangents of the loop's last carry.
        y_cotangents: The cotangents of its stacked outputs.
        other_saved: The saved tensors after that summary.
    """

    def __init__(self, replay: Replay, backward: BackwardPass) -> None:
        self._replay = replay
        self._backward = backward
        output_count = len(backward.cotangents)
        self.last_cotangents, self.y_cotangents = replay.divide_outputs(backward.cotangents)
        self.other_saved = backward.saved[output_count:]

        last_digests, self._ys = replay.divide_outputs(backward.saved[:output_count])
        self._expected_digests = {replay.length: last_digests}
        self._check = replay.new_check()
        self._x_grads: list[SegmentGrads] = []
        self._shared_grads: Grads = [None] * len(replay.divide(backward.inputs).shared)

    def expect(self, time: int, carry: list[Tensor]) -> None:
        """Have the segment that ends at `time` compared with this `carry` of the first run."""
        self._expected_digests[time] = [digest(tensor) for tensor in carry]

    def pull_back(
        self, start: LoopState, stop: int, cotangents: Owned[Grads], *, keep_carry: bool = False
    ) -> tuple[Owned[Grads], LoopState]:
        """Replay the steps from `start` to `stop`, and go back through them.

        Args:
            cotangents: Those of the carry at `stop`.
            keep_carry: Whether the returned state has its carry.

        Returns:
            The cotangents of the carry at `start`, and the state at `stop`.
        """
        steps = range(start.time, stop)
        times = slice(start.time, stop)
        y_cotangents = [None if y is None else y[times] for y in self.y_cotangents]
        cotangents = Owned(cotangents.take() + y_cotangents)
        start.random_state.restore()
        segment = self._replay.pull_back(
            self._backward, start.carry, steps, cotangents, keep_carry=keep_carry
        )

        shared_start = len(segment.grads) - len(self._shared_grads)
        carry_grads, x_grads = self._replay.divide_outputs(segment.grads[:shared_start])
        self._x_grads.append(SegmentGrads(steps=steps, grads=x_grads))
        self._shared_grads = list(map(added, self._shared_grads, segment.grads[shared_start:]))

        expected_digests = self._expected_digests.pop(stop, [])
        self._replay.compare(self._check, segment.outputs.ys, [y[times] for y in self._ys])
        self._replay.compare(self._check, segment.carry_digests, expected_digests)
        end = LoopState(
            time=stop, carry=Owned(segment.outputs.carry), random_state=segment.random_state
        )
        return Owned(carry_grads), end

    def gradients(self, carry_grads: Grads) -> Grads:
        """Return the gradients of all inputs, given the first carry's, if all replays agreed."""
        step_data = self._replay.step_data
        step_data.verify()
        self._check.verify(wait=True)
        segments = sorted(self._x_grads, key=lambda segment: segment.steps.start)
        x_grads = step_data.join_grads(segments, self._replay.divide(self._backward.inputs).xs)
        return [*carry_grads, *x_grads, *self._shared_grads]
