"""A compiled loop: one program for the step, which is swept forwards and then backwards."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from diffparams._compile import cache
from diffparams._compile.accelerator import CPU_LOOP
from diffparams._compile.program import Program, laid_out, laid_out_grads, single_backward
from diffparams._model.trees import TreeSpec
from diffparams._ops.derivatives import Grads
from diffparams._torch import cudnn, engine, functorch, internals
from diffparams._torch.dynamo import opaque
from diffparams._torch.engine import FunctionContext
from diffparams._utils.progress import ProgressBar
from diffparams._utils.pytrees import PyTree

Item = TypeVar("Item")


class LoopInputs(NamedTuple, Generic[Item]):
    """One item, such as a tensor or its gradient, for each input tensor of a loop.

    Attributes:
        carry: For the carry before the first step.
        xs: For the data that differ from step to step.
        shared: For what all steps read.
    """

    carry: list[Item]
    xs: list[Item]
    shared: list[Item]

    def flat(self) -> list[Item]:
        """Return all items in one list."""
        return [*self.carry, *self.xs, *self.shared]


def divide_inputs(items: Sequence[Item], *, carry_count: int, xs_count: int) -> LoopInputs[Item]:
    """Undo `LoopInputs.flat`."""
    shared_start = carry_count + xs_count
    return LoopInputs(
        carry=list(items[:carry_count]),
        xs=list(items[carry_count:shared_start]),
        shared=list(items[shared_start:]),
    )


class SavedSteps(Protocol):
    """What some consecutive steps have saved for the backward pass."""

    def saved_by(self, time: int) -> list[Tensor]:
        """Return the tensors that step `time` saved."""


class _SavedStep(NamedTuple):
    tensors: list[Tensor]

    def saved_by(self, time: int) -> list[Tensor]:
        return self.tensors


@dataclasses.dataclass
class SweepGradients:
    """The gradients that a backward sweep has computed so far.

    Attributes:
        carry: The cotangents of the carry that the sweep has reached.
        ys: The cotangents of the stacked outputs.
        totals: The gradients of the inputs after the carry, by their index.
        length: The number of steps.
    """

    carry: Grads
    ys: Grads
    totals: dict[int, Tensor]
    length: int


def find_sweep(
    traced_step: Callable[..., PyTree],
    tensors: list[Tensor],
    tree_spec: TreeSpec,
    *,
    name: str,
    progress: bool,
) -> CompiledSweep | None:
    """Return the sweep of a loop, or None if its step must run uncompiled.

    Args:
        traced_step: Maps `(carry, x, *shared)` to `(carry, y)`. Every tensor that it returns must
            be a new one, so that the program has an output for each.
        tensors, tree_spec: The split `(carry, xs, *shared)`.
        name: What messages call the user's code.
        progress: Whether each sweep shows a progress bar.
    """
    if not cache.can_run_compiled():
        return None
    carry_count, xs_count, *_ = tree_spec.sizes()
    inputs = divide_inputs(tensors, carry_count=carry_count, xs_count=xs_count)
    templates = inputs._replace(xs=[x[0] for x in inputs.xs]).flat()
    while True:
        bound = cache.find(traced_step, templates, tree_spec, name)
        if bound is None:
            return None
        keeps_carry = bound.program.tree_spec.spec.child(0) == tree_spec.spec.child(0)
        late_indices = _carry_that_gains_grad(bound.program, templates[:carry_count])
        if not keeps_carry or not late_indices:
            break
        # One program serves all steps, so it is traced again as if they required grad at the start.
        for index in late_indices:
            templates[index] = templates[index].detach().requires_grad_()

    native = CPU_LOOP.get()
    sweep_class = CompiledSweep
    if native is not None:
        sweep_class = native.BlockSweep
    return sweep_class(
        program=bound.program,
        constants=bound.constants,
        carry_count=carry_count,
        xs_count=xs_count,
        keeps_carry=keeps_carry,
        progress=progress,
    )


def _carry_that_gains_grad(program: Program, carry: list[Tensor]) -> list[int]:
    """Return the indices of the carried tensors that require grad only after the step."""
    return [
        index
        for index in program.differentiable
        if index < len(carry) and not carry[index].requires_grad
    ]


@dataclasses.dataclass(frozen=True)
class CompiledSweep:
    """Runs one program for every step of a loop, on flat lists of tensors.

    The program's inputs are the carry, one `x`, what all steps share, and then its constants. Its
    outputs are the new carry, and then `y`.

    Attributes:
        keeps_carry: Whether the new carry has the structure of the old one. If it has not, only
            `run_first_step` can be used.
    """

    program: Program
    constants: list[Tensor]
    carry_count: int
    xs_count: int
    keeps_carry: bool
    progress: bool

    def run(self, inputs: list[Tensor], length: int) -> tuple[PyTree, PyTree]:
        """Return the last carry and the stacked outputs, as one op of autograd's."""
        if self.program.differentiable:
            with engine.without_autocast():
                outputs = _SweepFunction.apply(self, length, *inputs)
        else:
            outputs = self.forward(inputs, length, None)
        return self.program.tree_spec.fill(outputs)

    def run_first_step(self, inputs: list[Tensor]) -> tuple[PyTree, PyTree]:
        """Return the carry after one step, and that step's `y`."""
        parts = self._divide(inputs)
        step_inputs = parts._replace(xs=[x[0] for x in parts.xs]).flat()
        return self.program(step_inputs, self.constants)

    def forward(
        self, inputs: Sequence[Tensor], length: int, tape: list[SavedSteps] | None
    ) -> list[Tensor]:
        """Return the last carry and the stacked outputs, with no graph.

        Args:
            tape: Is extended by what the steps save, unless it is None.
        """
        parts = self._divide(inputs)
        with torch.no_grad(), engine.without_autocast():
            program_inputs = LoopInputs(
                carry=laid_out(parts.carry),
                xs=[internals.written_out(x) for x in parts.xs],
                shared=laid_out(parts.shared + self.constants),
            )
            return self._sweep_forwards(program_inputs, length, tape)

    def backward(
        self, tape: list[SavedSteps], cotangents: Sequence[Tensor | None], length: int, count: int
    ) -> Grads:
        """Return the gradients of the first `count` inputs. It uses `tape` up.

        Grad mode and autocast must be off.
        """
        cotangents = laid_out_grads(cotangents)
        gradients = SweepGradients(
            carry=cotangents[: self.carry_count],
            ys=cotangents[self.carry_count :],
            totals={},
            length=length,
        )
        time = length - 1
        with ProgressBar(length, "backward", shown=self.progress) as bar:
            while time >= 0:
                step_count = self._step_backwards(tape, time, gradients)
                bar.update(step_count)
                time -= step_count
        others = [gradients.totals.get(index) for index in range(self.carry_count, count)]
        return gradients.carry + others

    def _divide(self, inputs: Sequence[Tensor]) -> LoopInputs[Tensor]:
        return divide_inputs(inputs, carry_count=self.carry_count, xs_count=self.xs_count)

    def _sweep_forwards(
        self, inputs: LoopInputs[Tensor], length: int, tape: list[SavedSteps] | None
    ) -> list[Tensor]:
        carry = inputs.carry
        columns = [x.unbind() for x in inputs.xs]
        ys = []
        with ProgressBar(length, "forward", shown=self.progress) as bar:
            for time in range(length):
                # A copy of one `x` at a time stays in the cache.
                x = [column[time].contiguous() for column in columns]
                outputs, saved = self.program.forward([*carry, *x, *inputs.shared])
                carry = list(outputs[: self.carry_count])
                ys.append(outputs[self.carry_count :])
                if tape is not None:
                    tape.append(_SavedStep(saved))
                bar.update()
        return carry + [torch.stack(column) for column in zip(*ys, strict=True)]

    def _step_backwards(self, tape: list[SavedSteps], time: int, gradients: SweepGradients) -> int:
        """Take `gradients` back from the end of step `time`, and return by how many steps."""
        step_grads = self._step_gradients(tape.pop().saved_by(time), time, gradients)
        self._add_step(step_grads, time, gradients)
        return 1

    def _step_gradients(
        self, saved: list[Tensor], time: int, gradients: SweepGradients
    ) -> dict[int, Tensor]:
        """Return the gradients of one step's inputs, by their index."""
        y_cotangents = [None if y is None else y[time] for y in gradients.ys]
        return dict(self.program.backward(saved, gradients.carry + y_cotangents))

    def _add_step(
        self, step_grads: dict[int, Tensor], time: int, gradients: SweepGradients
    ) -> None:
        """Add the gradients of the inputs of step `time` to `gradients`."""
        gradients.carry = [step_grads.get(index) for index in range(self.carry_count)]
        totals = gradients.totals
        for index, grad in step_grads.items():
            if index < self.carry_count:
                continue
            if index < self.carry_count + self.xs_count:
                if index not in totals:
                    totals[index] = grad.new_zeros(gradients.length, *grad.shape)
                totals[index][time] = grad
            elif index in totals:
                totals[index].add_(grad)
            else:
                totals[index] = grad


class _SweepFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionContext, sweep: CompiledSweep, length: int, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.sweep = sweep
        ctx.length = length
        ctx.input_count = len(inputs)
        ctx.tape = []
        outputs = sweep.forward(inputs, length, ctx.tape)
        # The tape is ours to free, step by step. Autograd still watches these for in-place changes.
        program_inputs = [*inputs, *sweep.constants]
        ctx.save_for_backward(*[program_inputs[index] for index in sweep.program.saved_inputs])
        return sweep.program.describe_outputs(ctx, outputs)

    @staticmethod
    @opaque
    def backward(ctx: FunctionContext, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # Reading them makes autograd raise if one has been written to.
        _ = ctx.saved_tensors
        tape = ctx.tape
        if tape is None:
            raise RuntimeError(
                "Trying to backward through a compiled loop a second time, after its saved "
                "tensors were freed. Pass retain_graph=True to the first backward()."
            )
        is_retained = engine.graph_is_retained()
        is_mapped = functorch.transforms_active() or functorch.in_legacy_vmap()

        def pull_back(cotangents: Sequence[Tensor | None]) -> Grads:
            if not is_retained:
                ctx.tape = None
            steps = tape
            if is_retained or is_mapped:
                # A backward sweep uses its tape up, and another will need this one.
                steps = list(tape)
            return ctx.sweep.backward(steps, cotangents, ctx.length, ctx.input_count)

        grads = single_backward(pull_back, cotangents)
        cudnn.guard_unreached_inputs(ctx, grads)
        return None, None, *grads
