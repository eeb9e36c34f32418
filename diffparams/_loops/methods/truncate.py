"""Truncated backpropagation through time."""

from __future__ import annotations

import dataclasses

import torch

from diffparams._loops.method import Method, Reverse
from diffparams._loops.methods.owned import Owned
from diffparams._loops.methods.replay import Replay
from diffparams._loops.methods.segments import (
    BackwardSweep,
    LoopState,
    first_run_summary,
    run_forwards,
)
from diffparams._loops.scan import Loop
from diffparams._model.batches import checks
from diffparams._ops.derivatives import Grads, detached
from diffparams._ops.recompute import BackwardPass
from diffparams._torch import functorch
from diffparams._utils.pytrees import PyTree
from diffparams._utils.random_state import RandomState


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

    def __post_init__(self) -> None:
        if self.window is None:
            raise TypeError("window must be an int. For no cut, use Reverse() or Checkpoint().")
        checks.check_count(self.window, "window", least=1)

    def _cuts_start(self, length: int) -> bool:
        return length > self.window

    def _run(self, loop: Loop) -> tuple[PyTree, PyTree]:
        if functorch.forward_mode_active():
            raise RuntimeError("Truncate has no forward-mode derivative. Use Reverse() under jvp.")
        if not torch.is_grad_enabled():
            return Reverse()._run(loop)
        replay = Replay(loop, self)
        inputs, _ = loop.split()

        states: list[LoopState] = []
        last_start = max(0, loop.length - self.window)
        outputs = run_forwards(replay, detached(inputs), {last_start}, states.append)
        last_window = states[0]
        saved = first_run_summary(outputs)
        if last_start > 0:
            saved += last_window.carry.peek()
        random_state = last_window.random_state

        def schedule(backward: BackwardPass) -> Grads:
            return self._backward(replay, backward, random_state)

        return replay.result(inputs, outputs, saved, schedule)

    def _backward(
        self, replay: Replay, backward: BackwardPass, last_random_state: RandomState
    ) -> Grads:
        """Go back through each window that has a cotangent.

        Args:
            last_random_state: The random state at the start of the last window.
        """
        sweep = BackwardSweep(replay, backward)
        first_carry = replay.divide(backward.inputs).carry
        state = LoopState(time=0, carry=Owned(first_carry), random_state=replay.random_state())
        last_start = replay.length - self.window
        if last_start > 0 and any(y is not None for y in sweep.y_cotangents):
            # Every window has cotangents, so all are replayed from the first carry.
            sweep.expect(last_start, sweep.other_saved)
        elif last_start > 0:
            # Only the last window has any, and its first carry was saved.
            carry = Owned(sweep.other_saved)
            state = LoopState(time=last_start, carry=carry, random_state=last_random_state)

        no_grads: Grads = [None] * len(first_carry)
        first_grads = no_grads
        with replay.progress_bar("backward", replay.length) as bar:
            bar.update(state.time)
            # The windows are independent, so they go in the order in which their states arise.
            for stop in reversed(range(replay.length, state.time, -self.window)):
                start = state.time
                is_last = stop == replay.length
                cotangents = Owned(no_grads)
                if is_last:
                    cotangents = Owned(sweep.last_cotangents)
                grads, state = sweep.pull_back(state, stop, cotangents, keep_carry=not is_last)
                if start == 0:
                    first_grads = grads.take()
                bar.update(stop - start)
        return sweep.gradients(first_grads)
