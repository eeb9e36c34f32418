"""A compiled loop whose steps run in blocks, where its graphs are bare kernels."""

from __future__ import annotations

import dataclasses
import functools

import torch
from torch import Tensor

from diffparams._compile.accelerator import CPU_LOOP
from diffparams._compile.native.cpu_loop.blocks import (
    FEWEST_STEPS,
    BackwardInputs,
    StepBlock,
    capacity,
)
from diffparams._compile.native.cpu_loop.kernels import Kernels, check_equal, empty
from diffparams._compile.program import laid_out
from diffparams._compile.sweep import CompiledSweep, LoopInputs, SavedSteps, SweepGradients
from diffparams._utils.progress import ProgressBar

_LARGE_STEP_BYTES = 2**17
"""From so many bytes a step, copying all of a strided `xs` costs more than blocks save."""


class BlockSweep(CompiledSweep):
    """Runs many steps in each native call.

    The first block of each graph is tried on a few steps, against the same steps one by one.
    """

    def _sweep_forwards(
        self, inputs: LoopInputs[Tensor], length: int, tape: list[SavedSteps] | None
    ) -> list[Tensor]:
        first_x = laid_out([x[0] for x in inputs.xs])
        kernels = self.program.forward_runner(inputs._replace(xs=first_x).flat())
        step_by_step = super()._sweep_forwards
        if not isinstance(kernels, Kernels):
            return step_by_step(inputs, length, tape)
        if _blocks_pay(kernels, inputs.xs, length):
            natively = functools.partial(self._forwards_in_blocks, kernels, inputs, length, tape)
        elif tape is None and length >= FEWEST_STEPS:
            natively = functools.partial(self._forwards_in_turns, kernels, inputs, length)
        else:
            return step_by_step(inputs, length, tape)
        return CPU_LOOP.attempt(natively, lambda: step_by_step(inputs, length, tape))

    def _forwards_in_turns(
        self, kernels: Kernels, inputs: LoopInputs[Tensor], length: int
    ) -> list[Tensor]:
        """Take large steps that save nothing, in two sets of buffers that they use in turn.

        With new tensors for each step, the system would take their pages back and clear them anew.
        """
        output_sets = [empty(kernels.outputs), empty(kernels.outputs)]
        x_buffers = [x.new_empty(x.shape[1:]) for x in inputs.xs]
        first_ys = output_sets[0][self.carry_count : self.program.output_count]
        ys = [y.new_empty(length, *y.shape) for y in first_ys]
        carry = list(inputs.carry)
        with ProgressBar(length, "forward", shown=self.progress) as bar:
            for time in range(length):
                rows = zip(inputs.xs, x_buffers, strict=True)
                x = [_contiguous_in(buffer, stack[time]) for stack, buffer in rows]
                outputs = output_sets[time % 2]
                kernels.run_into([*carry, *x, *inputs.shared], outputs)
                carry = outputs[: self.carry_count]
                for stack, y in zip(ys, outputs[self.carry_count :], strict=False):
                    stack[time] = y
                bar.update()
        return carry + ys

    def _forwards_in_blocks(
        self,
        kernels: Kernels,
        inputs: LoopInputs[Tensor],
        length: int,
        tape: list[SavedSteps] | None,
    ) -> list[Tensor]:
        inputs = inputs._replace(xs=laid_out(inputs.xs))
        y_extents = kernels.outputs[self.carry_count : self.program.output_count]
        ys = [torch.empty(length, *y.shape, dtype=y.dtype, device="cpu") for y in y_extents]
        if not kernels.is_loop_checked:
            self._check_forwards(kernels, inputs, ys)
            kernels.is_loop_checked = True

        saved_inputs = None if tape is None else self.program.saved_inputs
        block_size = capacity(kernels.outputs)
        blocks = []
        with ProgressBar(length, "forward", shown=self.progress) as bar:
            for start in range(0, length, block_size):
                steps = range(start, min(length, start + block_size))
                block = StepBlock(kernels, inputs, ys, steps, saved_inputs)
                inputs = inputs._replace(carry=block.take_last_carry())
                if tape is not None:
                    blocks.append(block)
                bar.update(len(steps))
        # After a failure, the sweep starts again on a tape that must still be empty.
        if tape is not None:
            tape.extend(blocks)
        return inputs.carry + ys

    def _check_forwards(
        self, kernels: Kernels, inputs: LoopInputs[Tensor], ys: list[Tensor]
    ) -> None:
        tape: list[SavedSteps] = []
        quiet = dataclasses.replace(self, progress=False)
        few_inputs = inputs._replace(xs=[x[:FEWEST_STEPS] for x in inputs.xs])
        expected = CompiledSweep._sweep_forwards(quiet, few_inputs, FEWEST_STEPS, tape)

        block = StepBlock(kernels, inputs, ys, range(FEWEST_STEPS), self.program.saved_inputs)
        check_equal(block.take_last_carry() + [y[:FEWEST_STEPS] for y in ys], expected)
        for time, step in enumerate(tape):
            check_equal(block.saved_by(time), step.saved_by(time))

    def _step_backwards(self, tape: list[SavedSteps], time: int, gradients: SweepGradients) -> int:
        one_step_back = super()._step_backwards
        block = tape[-1]
        if not isinstance(block, StepBlock):
            return one_step_back(tape, time, gradients)

        def step_by_step() -> int:
            return one_step_back([block], time, gradients)

        def natively() -> int:
            return self._back_in_block(block, time, gradients) or step_by_step()

        step_count = CPU_LOOP.attempt(natively, step_by_step)
        if time - step_count < block.steps.start:
            tape.pop()
        return step_count

    def _back_in_block(self, block: StepBlock, time: int, gradients: SweepGradients) -> int:
        """Go back many steps at once, and return how many; 0 if no one graph serves them all."""
        indices, kernels = self.program.known_backward(gradients.carry + gradients.ys)
        if not isinstance(kernels, Kernels):
            return 0
        step_count = min(time + 1 - block.steps.start, capacity(kernels.outputs))
        inputs = self._backward_inputs(indices, gradients)
        if step_count < FEWEST_STEPS or inputs is None:
            return 0

        steps = range(time, time - step_count, -1)
        if not kernels.is_loop_checked:
            self._check_backwards(kernels, block, steps[:FEWEST_STEPS], inputs, gradients)
            kernels.is_loop_checked = True
        grads = block.run_backwards(kernels, steps, inputs)
        for index in grads:
            if index >= self.carry_count:
                grads[index] = grads[index].sum(0)
        self._add_step(grads, time, gradients)
        return step_count

    def _backward_inputs(
        self, indices: list[int], gradients: SweepGradients
    ) -> BackwardInputs | None:
        """Gather what a block needs, or return None if the next step would need another graph.

        Args:
            indices: The inputs whose gradients the present backward graph gives.
        """
        carry_cotangents = {}
        y_cotangents = []
        cotangents = gradients.carry + gradients.ys
        for index in self.program.differentiable:
            cotangent = cotangents[index]
            if cotangent is None:
                continue
            if index < self.carry_count:
                carry_cotangents[index] = cotangent
            else:
                y_cotangents.append(cotangent)

        carry_indices = {index for index in indices if index < self.carry_count}
        if carry_cotangents.keys() != carry_indices.intersection(self.program.differentiable):
            return None
        x_range = range(self.carry_count, self.carry_count + self.xs_count)
        x_indices = [index for index in indices if index in x_range]
        if not all(index in gradients.totals for index in x_indices):
            return None
        return BackwardInputs(
            indices=indices,
            carry_cotangents=carry_cotangents,
            y_cotangents=y_cotangents,
            x_grads={index: gradients.totals[index] for index in x_indices},
        )

    def _check_backwards(
        self,
        kernels: Kernels,
        block: StepBlock,
        steps: range,
        inputs: BackwardInputs,
        gradients: SweepGradients,
    ) -> None:
        actual = block.run_backwards(kernels, steps, inputs)
        for index, x_grad in inputs.x_grads.items():
            actual[index] = x_grad[list(steps)]

        rows = []
        for time in steps:
            rows.append(self._step_gradients(block.saved_by(time), time, gradients))
            carry = [rows[-1].get(index) for index in range(self.carry_count)]
            gradients = dataclasses.replace(gradients, carry=carry)
        for index in inputs.indices:
            if index < self.carry_count:
                expected = rows[-1][index]
            else:
                expected = torch.stack([row[index] for row in rows])
            check_equal([actual[index]], [expected])


def _contiguous_in(buffer: Tensor, tensor: Tensor) -> Tensor:
    """Return `tensor` if it is contiguous, or else `buffer` with its values."""
    return tensor if tensor.is_contiguous() else buffer.copy_(tensor)


def _blocks_pay(kernels: Kernels, xs: list[Tensor], length: int) -> bool:
    if min(length, capacity(kernels.outputs)) < FEWEST_STEPS:
        return False
    return all(x.is_contiguous() or x.nbytes < _LARGE_STEP_BYTES * length for x in xs)
