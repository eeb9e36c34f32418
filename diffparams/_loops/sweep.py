"""A compiled loop: one program for the step, swept forwards and then backwards."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._compile import cache
from diffparams._compile.program import Program, laid_out, laid_out_grads, single_backward
from diffparams._loops.loop import Loop, Step, pure_step, times
from diffparams._model import trees
from diffparams._torch import engine, functorch, internals
from diffparams._torch.dynamo import opaque
from diffparams._utils.accelerators import CPU_LOOP

Tape = list[Any]
"""The tensors that each step saved, or what an accelerator keeps in their place."""


class Inputs(NamedTuple):
    carry: list[Tensor]
    xs: list[Tensor]
    shared: list[Tensor]


class Gradients(NamedTuple):
    """What a backward sweep has so far. `totals` is by index, for the inputs after the carry."""

    carry: list[Tensor | None]
    ys: list[Tensor | None]
    totals: dict[int, Tensor]
    length: int


def _body(carry: Any, x: Any, step: Step, args: tuple[Any, ...]) -> tuple[Any, Any]:
    """The step as it is traced: each tensor that it returns is an output of its own."""
    outputs, result = trees.split(pure_step(carry, x, step, args), as_models=True)
    return result.fill([tensor.clone() for tensor in outputs])


def run(loop: Loop) -> tuple[Any, Any] | None:
    """The loop's result, or None if its step must run uncompiled."""
    tensors, tree_spec = trees.split((loop.carry, loop.xs, loop.step, loop.args))
    if (sweep := find(tensors, tree_spec, loop)) is None:
        return None
    with engine.without_autocast():
        if sweep.program.differentiable:
            outputs = _Swept.apply(sweep, loop.length, *tensors)
        else:
            with torch.no_grad():
                outputs = sweep.forward(tensors, loop.length, None)
    return sweep.program.tree_spec.fill(outputs)


def find(tensors: list[Tensor], tree_spec: trees.TreeSpec, loop: Loop) -> Sweep | None:
    """The sweep for a split `(carry, xs, step, args)`; None if the step must run uncompiled."""
    if not cache.can_run_compiled():
        return None
    carried, scanned = tree_spec.sizes()[:2]
    like = list(tensors)
    like[carried : carried + scanned] = [x[0] for x in tensors[carried : carried + scanned]]
    # A carried tensor that needs a gradient after some step is traced as needing one in all.
    while found := cache.find(_body, like, tree_spec, loop.name):
        program, constants = found
        late = [i for i in program.differentiable if i < carried and not like[i].requires_grad]
        if not late:
            kind = fast.BlockSweep if (fast := CPU_LOOP.get()) else Sweep
            return kind(program, constants, carried, scanned, loop.progress)
        for index in late:
            like[index] = like[index].detach().requires_grad_()
    return None


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The program's inputs are the carry, one `x`, what all steps share, then its constants.

    Grad mode and autocast must be off while it runs.
    """

    program: Program
    constants: list[Tensor]
    carried: int
    scanned: int
    progress: bool

    def forward(self, inputs: Sequence[Tensor], length: int, tape: Tape | None) -> list[Tensor]:
        """The last carry and the stacked outputs. `tape` gets what the steps save."""
        edge = self.carried + self.scanned
        carry = laid_out(inputs[: self.carried])
        xs = list(map(internals.written_out, inputs[self.carried : edge]))
        shared = laid_out([*inputs[edge:], *self.constants])
        return self.advance(Inputs(carry, xs, shared), length, tape)

    def advance(self, inputs: Inputs, length: int, tape: Tape | None) -> list[Tensor]:
        carry, columns, ys = inputs.carry, [x.unbind() for x in inputs.xs], []
        for time in times(length, self.progress):
            # A copy of one `x` at a time stays in the cache.
            x = [column[time].contiguous() for column in columns]
            outputs, saved = self.program.forward([*carry, *x, *inputs.shared])
            carry = list(outputs[: self.carried])
            ys.append(outputs[self.carried :])
            if tape is not None and saved:
                tape.append(saved)
        return [*carry, *map(torch.stack, zip(*ys, strict=True))]

    def backward(
        self, tape: Tape, grads: Sequence[Tensor | None], length: int, size: int
    ) -> list[Tensor | None]:
        """The gradients of the `size` inputs, from those of the outputs. It uses `tape` up."""
        grads = laid_out_grads(grads)
        state = Gradients(grads[: self.carried], grads[self.carried :], {}, length)
        clock = iter(times(length, self.progress, backward=True))
        for time in clock:
            further = self.retreat(tape, time, state) - 1
            next(islice(clock, further, further), None)
        return state.carry + list(map(state.totals.get, range(self.carried, size)))

    def retreat(self, tape: Tape, time: int, state: Gradients) -> int:
        """Take `state` back from the end of step `time`, and return by how many steps."""
        self.absorb(self.step_back(tape.pop() if tape else [], time, state), time, state)
        return 1

    def step_back(self, saved: list[Tensor], time: int, state: Gradients) -> dict[int, Tensor]:
        outputs = state.carry + [None if y is None else y[time] for y in state.ys]
        return dict(self.program.backward(saved, outputs))

    def absorb(self, found: dict[int, Tensor], time: int, state: Gradients) -> None:
        state.carry[:] = map(found.get, range(self.carried))
        for index, grad in found.items():
            if index >= self.carried + self.scanned:
                total = state.totals.get(index)
                state.totals[index] = grad if total is None else total.add_(grad)
            elif index >= self.carried:
                if index not in state.totals:
                    state.totals[index] = grad.new_zeros(state.length, *grad.shape)
                state.totals[index][time] = grad


class _Swept(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sweep: Sweep, length: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.sweep, ctx.length, ctx.size, ctx.tape = sweep, length, len(inputs), []
        outputs = sweep.forward(inputs, length, ctx.tape)
        # The tape is ours to free, step by step. Autograd still watches these for in-place changes.
        watched = [*inputs, *sweep.constants]
        ctx.save_for_backward(*[watched[index] for index in sweep.program.saved_inputs])
        return sweep.program.describe_outputs(ctx, outputs)

    @staticmethod
    @opaque
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        tape = ctx.tape
        if tape is None:
            raise RuntimeError(
                "Trying to backward through a compiled loop a second time, after its saved "
                "tensors were freed. Pass retain_graph=True to the first backward()."
            )
        spends = not engine.graph_is_retained()
        alone = spends and not (functorch.transforms_active() or functorch.in_legacy_vmap())

        def backward(own: Sequence[Tensor | None]) -> list[Tensor | None]:
            ctx.tape = None if spends else tape
            return ctx.sweep.backward(tape if alone else list(tape), own, ctx.length, ctx.size)

        return None, None, *single_backward(backward, grads)
