"""Exact gradients from a few stored states, by replay."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from diffparams._loops.method import Method, Reverse
from diffparams._loops.methods import segments, stores
from diffparams._loops.methods.attach import any_needs_grad
from diffparams._loops.methods.owned import Owned
from diffparams._loops.methods.replay import Outputs, Replay
from diffparams._loops.methods.segments import BackwardSweep, LoopState
from diffparams._loops.scan import Loop
from diffparams._model.batches import checks
from diffparams._ops.derivatives import Grads, detached
from diffparams._ops.recompute import BackwardPass
from diffparams._torch import engine, functorch
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree
from diffparams._utils.random_state import RandomState


@dataclasses.dataclass(frozen=True)
class Checkpoint(Method):
    """The gradient of `Reverse`, from few stored states: the backward pass replays the steps.

    Args:
        slots: By default `sqrt(length)` states are stored, and each step runs twice. Otherwise at
            most this many are, beside the first, and steps run as seldom as that allows.
        store: Where the states wait: `"cpu"` for host memory, or a folder, in which each call
            writes and removes files of its own. Without `slots`, every state is then stored.

    Example:
        >>> rate = torch.tensor(1.001, requires_grad=True)
        >>> def step(x, _, rate):
        ...     return rate * x, None
        >>> method = dp.methods.Checkpoint()
        >>> last, _ = dp.unroll(step, torch.ones(()), args=(rate,), length=100, method=method)
        >>> last.backward()
        >>> round(rate.grad.item(), 1)
        110.4
    """

    slots: int | None = None
    store: stores.Place = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        checks.check_count(self.slots, "slots", least=1)
        stores.check_place(self.store)

    def __repr__(self) -> str:
        store = "" if self.store is None else f", store={self.store!r}"
        return f"Checkpoint(slots={self.slots}{store})"

    def _run(self, loop: Loop) -> tuple[PyTree, PyTree]:
        if not torch.is_grad_enabled() or functorch.forward_mode_active():
            return Reverse()._run(loop)
        replay = Replay(loop, self)
        inputs, _ = loop.split()
        if any_needs_grad(inputs):
            states = _StoredStates(replay, self._times(loop.length), stores.new_store(self.store))
        else:
            states = _StoredStates(replay, [], stores.new_store(None))
        outputs = states.run_and_store(detached(inputs))

        saved = segments.first_run_summary(outputs)
        # A transform gives a backward pass new wrappers, but only of the tensors that were saved.
        saves_states = self.store is None and not call_context.is_eager()
        if saves_states:
            saved += states.take_all()

        def schedule(backward: BackwardPass) -> Grads:
            sweep = BackwardSweep(replay, backward)
            if saves_states:
                states.put_all(sweep.other_saved)
            retain = not saves_states and engine.graph_is_retained()
            with states.in_use(backward.inputs, retain=retain):
                starts = states.descending(backward.inputs, self.slots, retain=retain)
                return _go_back(replay, sweep, starts, states.times)

        return replay.result(inputs, outputs, saved, schedule)

    def _times(self, length: int) -> list[int]:
        """Return the steps before which the first run stores the state."""
        if self.slots is not None:
            return list(_binomial_times(length, self.slots))
        if self.store is not None:
            return list(range(1, length))
        spacing = math.isqrt(length - 1) + 1
        return list(range(spacing, length, spacing))


def _go_back(
    replay: Replay, sweep: BackwardSweep, starts: Iterator[LoopState], first_run_times: list[int]
) -> Grads:
    """Pull the cotangents back through the segments that begin at the descending `starts`."""
    from_first_run = set(first_run_times)
    cotangents = Owned(sweep.last_cotangents)
    stop = replay.length
    with replay.progress_bar("backward", replay.length) as bar:
        for start in starts:
            if start.time in from_first_run:
                sweep.expect(start.time, start.carry.peek())
            cotangents, _ = sweep.pull_back(start, stop, cotangents)
            bar.update(stop - start.time)
            stop = start.time
    return sweep.gradients(cotangents.take())


class _StoredStates:
    """The states of one loop. The first carry is among the loop's inputs, and is never stored.

    Attributes:
        times: The later steps before which the first run stores the state.
    """

    def __init__(self, replay: Replay, times: list[int], store: stores.Store) -> None:
        self.times = times
        self._replay = replay
        self._store = store
        self._random_states: dict[int, RandomState] = {}

    def run_and_store(self, inputs: list[Tensor]) -> Outputs:
        """Run the loop, and store its states as they arise."""
        try:
            return segments.run_forwards(self._replay, inputs, {0, *self.times}, self._keep)
        except BaseException:
            self._store.clear()
            raise

    def _keep(self, state: LoopState) -> None:
        self._random_states[state.time] = state.random_state
        if state.time > 0:
            self._store.put(state.time, state.carry.take())

    def take_all(self) -> list[Tensor]:
        """Empty the store, and return the tensors of all its states."""
        tensors = [tensor for time in self.times for tensor in self._store.get(time)]
        self._store.clear()
        return tensors

    def put_all(self, tensors: list[Tensor]) -> None:
        """Undo `take_all`."""
        if not self.times:
            return
        size = len(tensors) // len(self.times)
        for index, time in enumerate(self.times):
            self._store.put(time, tensors[index * size : (index + 1) * size])

    @contextlib.contextmanager
    def in_use(self, inputs: list[Tensor], *, retain: bool) -> Iterator[None]:
        """Enclose a backward pass, and then drop the states unless asked to `retain` them."""
        try:
            if not all(time in self._store for time in self.times):
                # An earlier backward pass has failed.
                self._random_states[0].restore()
                self.run_and_store(inputs)
            yield
        except BaseException:
            self._store.clear()
            raise
        if not retain:
            self._store.clear()

    def descending(
        self, inputs: list[Tensor], slots: int | None, *, retain: bool
    ) -> Iterator[LoopState]:
        """Yield the states to replay from, the latest first.

        With `slots`, every segment is one step. The states before those come from running on from
        the latest stored one, and some are stored on the way while there are free slots.
        """
        random_states = dict(self._random_states)

        def load(time: int) -> LoopState:
            if time == 0:
                carry = self._replay.divide(inputs).carry
            else:
                carry = self._store.get(time)
            return LoopState(time=time, carry=Owned(carry), random_state=random_states[time])

        stored_times = [0, *self.times]
        stop = self._replay.length
        while stored_times:
            latest = stored_times[-1]
            state = load(latest)
            if slots is None or stop == latest + 1:
                # The next segment starts at the latest stored state, which is then not needed.
                stop = stored_times.pop()
                del random_states[latest]
                if latest > 0 and not (retain and latest in self._random_states):
                    self._store.drop(latest)
                yield state
            elif len(stored_times) <= slots:
                # Run on, and store one more state.
                free_slots = slots + 1 - len(stored_times)
                time = latest + _binomial_split(stop - latest, free_slots)
                state = segments.skip_forwards(self._replay, inputs, state, time)
                self._store.put(time, state.carry.take())
                random_states[time] = state.random_state
                stored_times.append(time)
            else:
                # No slot is free, so run on to the last step that is left.
                stop -= 1
                yield segments.skip_forwards(self._replay, inputs, state, stop)


def _binomial_split(steps: int, free_slots: int) -> int:
    """Return how many of the `steps` to take before storing a state, by Griewank's schedule.

    With `s` stored states and `r` runs of each step, `comb(s + r, s)` steps can be reversed.
    """
    states = free_slots + 1
    runs = 1
    while math.comb(states + runs, states) < steps:
        runs += 1
    most_before = math.comb(states + runs - 1, states)
    least_after = math.comb(states + runs - 2, states - 1)
    return max(1, min(most_before, steps - least_after))


def _binomial_times(length: int, slots: int) -> Iterator[int]:
    time = 0
    for free_slots in range(slots, 0, -1):
        if length - time <= 1:
            return
        time += _binomial_split(length - time, free_slots)
        yield time
