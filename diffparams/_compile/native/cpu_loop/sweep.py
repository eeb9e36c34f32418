"""A compiled loop whose steps run in blocks, where its graphs are bare kernels."""

from __future__ import annotations

from itertools import islice

import torch
from torch import Tensor

from diffparams._compile.native.cpu_loop import blocks
from diffparams._compile.native.cpu_loop.blocks import FEWEST_STEPS, Block
from diffparams._compile.native.cpu_loop.kernels import Kernels, check_equal
from diffparams._compile.program import laid_out
from diffparams._loops.loop import times
from diffparams._loops.sweep import Gradients, Inputs, Sweep, Tape
from diffparams._utils.accelerators import CPU_LOOP

_LARGE_X = 2**17
"""From so many bytes a step, copying all of a strided `xs` costs more than blocks save."""


class BlockSweep(Sweep):
    """The first block of each graph is tried on a few steps, against the same steps one by one."""

    def advance(self, inputs: Inputs, length: int, tape: Tape | None) -> list[Tensor]:
        carry, xs, shared = inputs
        kernels = self.program.forward_runner([*carry, *laid_out([x[0] for x in xs]), *shared])
        stepwise = super().advance
        if (
            not isinstance(kernels, Kernels)
            or min(length, blocks.capacity(kernels.outputs)) < FEWEST_STEPS
            or any(not x.is_contiguous() and x.nbytes >= _LARGE_X * length for x in xs)
        ):
            return stepwise(inputs, length, tape)
        return CPU_LOOP.attempt(
            lambda: self._in_blocks(kernels, inputs._replace(xs=laid_out(xs)), length, tape),
            lambda: stepwise(inputs, length, tape),
        )

    def _in_blocks(
        self, kernels: Kernels, inputs: Inputs, length: int, tape: Tape | None
    ) -> list[Tensor]:
        outputs = kernels.outputs[self.carried : self.program.outputs]
        ys = [torch.empty(length, *y.shape, dtype=y.dtype, device="cpu") for y in outputs]
        if not kernels.repeated:
            self._try_forwards(kernels, inputs, ys)
        saved = None if tape is None else self.program.saved_inputs
        clock, size, made = iter(times(length, self.progress)), blocks.capacity(kernels.outputs), []
        for time in clock:
            block = Block(kernels, inputs, ys, range(time, min(length, time + size)), saved)
            inputs = inputs._replace(carry=block.take_last())
            if tape is not None:
                made.append(block)
            next(islice(clock, size - 1, size - 1), None)
        if tape is not None:
            tape += made
        return inputs.carry + ys

    def _try_forwards(self, kernels: Kernels, inputs: Inputs, ys: list[Tensor]) -> None:
        tape: Tape = []
        plain = Sweep(self.program, self.constants, self.carried, self.scanned, progress=False)
        few = inputs._replace(xs=[x[:FEWEST_STEPS] for x in inputs.xs])
        expected = plain.advance(few, FEWEST_STEPS, tape)
        block = Block(kernels, inputs, ys, range(FEWEST_STEPS), self.program.saved_inputs)
        check_equal(block.take_last() + [y[:FEWEST_STEPS] for y in ys], expected)
        for time, saved in enumerate(tape):
            check_equal(block.saved(time), saved)
        kernels.repeated = True

    def retreat(self, tape: Tape, time: int, state: Gradients) -> int:
        stepwise = super().retreat
        if not (tape and isinstance(block := tape[-1], Block)):
            return stepwise(tape, time, state)
        count = CPU_LOOP.attempt(
            lambda: self._back(block, time, state) or stepwise([block.saved(time)], time, state),
            lambda: stepwise([block.saved(time)], time, state),
        )
        if time - count < block.steps.start:
            tape.pop()
        return count

    def _back(self, block: Block, time: int, state: Gradients) -> int:
        """Go back many steps at once, if one backward graph serves from `time` on."""
        carried, grads = self.carried, state.carry + state.ys
        indices, kernels = self.program.known_backward(grads)
        if not isinstance(kernels, Kernels):
            return 0
        given = {i: grad for i in self.program.differentiable if (grad := grads[i]) is not None}
        carry = {index: given.pop(index) for index in list(given) if index < carried}
        moving = {i for i in indices if i < carried and i in self.program.differentiable}
        xs = [index for index in indices if carried <= index < carried + self.scanned]
        count = min(time + 1 - block.steps.start, blocks.capacity(kernels.outputs))
        if carry.keys() != moving or count < FEWEST_STEPS or not state.totals.keys() >= set(xs):
            return 0
        steps = range(time, time - count, -1)
        job = (carry, list(given.values()), indices, [state.totals[index] for index in xs])
        if not kernels.repeated:
            few = steps[:FEWEST_STEPS]
            found = block.reverse(kernels, few, *job) | {i: state.totals[i][list(few)] for i in xs}
            check_equal([found[index] for index in indices], self._stepwise(block, few, state))
            kernels.repeated = True
        found = block.reverse(kernels, steps, *job)
        self.absorb({i: g if i < carried else g.sum(0) for i, g in found.items()}, time, state)
        return count

    def _stepwise(self, block: Block, steps: range, state: Gradients) -> list[Tensor]:
        """The gradients of the earliest carry, then each step's of the other inputs."""
        rows = []
        for time in steps:
            rows.append(self.step_back(block.saved(time), time, state))
            state = state._replace(carry=list(map(rows[-1].get, range(self.carried))))
        return [
            last if index < self.carried else torch.stack([row[index] for row in rows])
            for index, last in rows[-1].items()
        ]
