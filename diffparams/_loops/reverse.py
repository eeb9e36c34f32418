"""Ordinary backpropagation through every step."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from diffparams._compile import function
from diffparams._loops import sweep, timeline
from diffparams._loops.loop import Loop, Method, Step, like_first, pure_step, take_step, times
from diffparams._model import binding, trees
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._utils import scope

_LONGEST_INLINED = 64


@dataclasses.dataclass(frozen=True)
class Reverse(Method):
    """Backpropagate through every step: exact, with memory that grows with the length.

    Without `compile` it is an ordinary Python loop, whose step may close over any tensor.
    """

    _by_programs = True

    def _run(self, loop: Loop) -> tuple[Any, Any]:
        if scope.tracing() and loop.length > _LONGEST_INLINED:
            raise RuntimeError(
                f"a loop of {loop.length} steps would be written out in one graph. "
                "Pass compile=True to the loop, which compiles its step once."
            )
        if loop.compile and timeline.is_ragged(loop.xs):
            args = (loop.step, loop.args, loop.name)
            return plain_loop(loop._replace(step=compiled_step, args=args))
        result = sweep.run(loop) if loop.compile else None
        return result or plain_loop(loop)


def compiled_step(carry: Any, x: Any, step: Step, args: Any, name: str) -> tuple[Any, Any]:
    """One step, by the program for the shapes of its `x`."""
    if isinstance(x, MicroBatches):
        # A program would hold the graphs of all the pieces at once.
        return pure_step(carry, x, step, args)
    return function.call(pure_step, carry, x, step, args, name=name)


def plain_loop(loop: Loop) -> tuple[Any, Any]:
    """An ordinary Python loop."""
    carry = trees.split(loop.carry)
    xs = timeline.each(loop.xs, loop.length)
    ys: list[list[Tensor]] = []
    backward = _BackwardBar(loop.length) if loop.progress and scope.is_eager() else None
    with contextlib.nullcontext() if loop.is_ours else binding.rewritten_under_transforms():
        step, args = trees.isolated((loop.step, loop.args))
        for time in times(loop.length, loop.progress):
            carry, y = take_step(step, carry, next(xs), args, resizes=loop.is_ours)
            if backward:
                backward.watch(carry[0], time)
            if not time:
                first, like = trees.split(y, as_models=True)
            ys.append(like_first(y, first, like, f"at step {time}, ") if time else first)
    stacked = [torch.stack(column) for column in zip(*ys, strict=True)]
    return carry[1].fill(carry[0]), like.fill(stacked)


class _BackwardBar:
    """Follows autograd's own backward pass, by the carries that it reaches."""

    def __init__(self, length: int) -> None:
        self._length, self._bar = length, None

    def watch(self, carry: list[Tensor], time: int) -> None:
        for tensor in carry:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self._reach, time))

    def _reach(self, time: int, _: Any) -> None:
        bar: Any = tqdm(total=self._length, desc="backward") if self._bar is None else self._bar
        self._bar = bar
        bar.update(max(0, self._length - time - bar.n))
        if not time:
            bar.close()
