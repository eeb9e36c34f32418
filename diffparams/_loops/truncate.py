"""Truncated backpropagation through time."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from diffparams._loops import stretches
from diffparams._loops.attach import attach
from diffparams._loops.loop import Loop, Method
from diffparams._loops.replay import Grads, Replay, Tensors, detached, inputs_of
from diffparams._loops.reverse import Reverse
from diffparams._loops.stretches import Mark, Unwinding
from diffparams._model.batches import checks
from diffparams._torch import functorch


@dataclasses.dataclass(frozen=True)
class Truncate(Method):
    """Cut the carry's gradient every `window` steps, counted from the end: biased, but cheap.

    Each output gets the gradient through its own window. Memory is that of one window.

    Example:
        >>> shift = torch.tensor(0.0, requires_grad=True)
        >>> def step(x, _, shift):
        ...     return x + shift, None
        >>> method = dp.methods.Truncate(3)
        >>> last, _ = dp.unroll(step, torch.ones(()), args=(shift,), length=10, method=method)
        >>> last.backward()
        >>> shift.grad
        tensor(3.)
    """

    window: int
    _by_programs = True

    def __post_init__(self) -> None:
        if self.window is None:
            raise TypeError("window must be an int. For no cut, use Reverse() or Checkpoint().")
        checks.check_count(self.window, "window", least=1)

    def _cuts_start(self, length: int) -> bool:
        return length > self.window

    def _run(self, loop: Loop) -> tuple[Any, Any]:
        if functorch.forward_mode_active():
            raise RuntimeError("Truncate has no forward-mode derivative. Use Reverse() under jvp.")
        if not torch.is_grad_enabled():
            return Reverse()._run(loop)
        replay, inputs = Replay(loop, self), inputs_of(loop)
        stops = list(range(loop.length, 0, -self.window))[::-1]
        late, marks = max(0, loop.length - self.window), {}

        def keep(mark: Mark) -> None:
            if mark.time in (0, late):
                marks[mark.time] = mark

        outputs = stretches.record(replay, detached(inputs), stops, keep)
        saved = stretches.evidence(replay, outputs) + (marks[late].carry if late else [])
        randoms = marks[0].random, marks[late].random

        def backward(inputs: Tensors, saved: Tensors, cotangents: Grads) -> Grads:
            unwinding = Unwinding(replay, inputs, saved[: len(cotangents)], cotangents)
            last, ys = cotangents[: replay.carried], cotangents[replay.carried :]
            mark = Mark(0, inputs[: replay.carried], randoms[0])
            if late and any(y is not None for y in ys):
                unwinding.expect(Mark(late, saved[len(cotangents) :], randoms[1]))
            elif late:
                mark = Mark(late, saved[len(cotangents) :], randoms[1])
            cut: Grads = [None] * replay.carried
            first = cut
            # The windows are independent, so they go in the order in which their states arise.
            with replay.bar("backward") as bar:
                bar.update(mark.time)
                for stop in (stop for stop in stops if stop > mark.time):
                    start = mark.time
                    onward = stop < replay.length
                    seeds = list(cut if onward else last)
                    carry, mark = unwinding.back(mark, stop, seeds, onward=onward)
                    first = first if start else carry
                    bar.update(stop - start)
            return unwinding.gradients(first)

        return attach(replay, inputs, outputs, saved, backward)
