"""Exact gradients from a few stored states, by replay."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from diffparams._loops import stores, stretches
from diffparams._loops.attach import attach
from diffparams._loops.loop import Loop, Method
from diffparams._loops.replay import Grads, Replay, Tensors, detached, inputs_of
from diffparams._loops.reverse import Reverse
from diffparams._loops.stretches import STRIDE, Mark, Unwinding
from diffparams._model.batches import checks
from diffparams._torch import engine, functorch
from diffparams._utils import scope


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
    _by_programs = True

    def __post_init__(self) -> None:
        checks.check_count(self.slots, "slots", least=1)
        stores.check_place(self.store)

    def __repr__(self) -> str:
        store = "" if self.store is None else f", store={self.store!r}"
        return f"Checkpoint(slots={self.slots}{store})"

    def _run(self, loop: Loop) -> tuple[Any, Any]:
        if not torch.is_grad_enabled() or functorch.forward_mode_active():
            return Reverse()._run(loop)
        replay, inputs, length = Replay(loop, self), inputs_of(loop), loop.length
        if not any(map(functorch.needs_grad, inputs)):
            stops = [*range(STRIDE, length, STRIDE), length]
            outputs = stretches.record(replay, detached(inputs), stops, lambda mark: None)
            return replay.result.fill(outputs)
        states = _States(replay, self._starts(length), stores.at(self.store))
        outputs = states.record(detached(inputs))
        saved = stretches.evidence(replay, outputs)
        # A transform gives a backward pass other wrappers, but only of the tensors that were saved.
        wrapped = self.store is None and not scope.is_eager()
        if wrapped:
            saved += states.take_all()

        def backward(inputs: Tensors, saved: Tensors, cotangents: Grads) -> Grads:
            unwinding = Unwinding(replay, inputs, saved[: len(cotangents)], cotangents)
            if wrapped:
                states.put_all(saved[len(cotangents) :])
            again = not wrapped and engine.graph_is_retained()
            carry, stop = cotangents[: replay.carried], length
            with states.lent(inputs, again), replay.bar("backward") as bar:
                for mark in states.descending(inputs, self.slots, again):
                    if mark.time and mark.time in states.randoms:
                        unwinding.expect(mark)
                    carry, _ = unwinding.back(mark, stop, carry)
                    bar.update(stop - mark.time)
                    stop = mark.time
                return unwinding.gradients(carry)

        return attach(replay, inputs, outputs, saved, backward)

    def _starts(self, length: int) -> list[int]:
        """The steps before which the first run stores the state."""
        if self.slots is not None:
            return list(_first_splits(length, self.slots))
        apart = math.isqrt(length - 1) + 1 if self.store is None else 1
        return list(range(apart, length, apart))


class _States:
    """The marks of one loop. The first carry is among the loop's inputs, and is never stored.

    Attributes:
        randoms: The generators' states at the marks of the first run.
    """

    def __init__(self, replay: Replay, starts: list[int], store: stores.Store) -> None:
        self._replay, self._starts, self._store = replay, starts, store
        self.randoms: dict[int, Tensors] = {}

    def record(self, inputs: Tensors) -> Tensors:
        """Run the loop, and store its states as they arise."""
        length, starts = self._replay.length, set(self._starts)

        def keep(mark: Mark) -> None:
            if mark.time in starts:
                self._store.put(mark.time, mark.carry)
            if mark.time in starts or not mark.time:
                self.randoms[mark.time] = mark.random

        stops = sorted({*starts, *range(STRIDE, length, STRIDE), length})
        try:
            return stretches.record(self._replay, inputs, stops, keep)
        except BaseException:
            self._store.clear()
            raise

    def take_all(self) -> Tensors:
        tensors = [tensor for time in self._starts for tensor in self._store.get(time)]
        self._store.clear()
        return tensors

    def put_all(self, tensors: Tensors) -> None:
        size = self._replay.carried
        for index, time in enumerate(self._starts):
            self._store.put(time, tensors[index * size : (index + 1) * size])

    @contextlib.contextmanager
    def lent(self, inputs: Tensors, again: bool) -> Iterator[None]:
        """Encloses a backward pass, after which the states are gone unless it may run `again`."""
        try:
            if not all(time in self._store for time in self._starts):
                # An earlier backward pass has failed.
                self._replay.replay_context.set_random_state(self.randoms[0])
                self.record(inputs)
            yield
        except BaseException:
            self._store.clear()
            raise
        if not again:
            self._store.clear()

    def descending(self, inputs: Tensors, slots: int | None, again: bool) -> Iterator[Mark]:
        """The marks to replay from, the latest first. It holds none that it has given out."""
        replay, store, randoms = self._replay, self._store, dict(self.randoms)

        def mark(time: int, *, spent: bool = False) -> Mark:
            carry = store.get(time) if time else inputs[: replay.carried]
            if spent and time and not (again and time in self.randoms):
                store.drop(time)
            return Mark(time, carry, randoms.pop(time) if spent else randoms[time])

        held, stop = [0, *self._starts], replay.length
        while held:
            top = held[-1]
            if slots is None or stop == top + 1:
                stop = held.pop()
                yield mark(top, spent=True)
            elif free := slots + 1 - len(held):
                held.append(top + _split(stop - top, free))
                _, carry, randoms[held[-1]] = stretches.skip(replay, inputs, mark(top), held[-1])
                store.put(held[-1], carry)
                del carry
            else:
                stop -= 1
                yield stretches.skip(replay, inputs, mark(top), stop)


def _split(steps: int, free: int) -> int:
    """How far to go before storing a state (Griewank's binomial schedule).

    With `s` stored states and `r` runs of each step, `comb(s + r, s)` steps can be reversed.
    """
    states, runs = free + 1, 1
    while math.comb(states + runs, states) < steps:
        runs += 1
    most, least = math.comb(states + runs - 1, states), math.comb(states + runs - 2, states - 1)
    return max(1, min(most, steps - least))


def _first_splits(length: int, slots: int) -> Iterator[int]:
    time = 0
    while slots and length - time > 1:
        time += _split(length - time, slots)
        slots -= 1
        yield time
