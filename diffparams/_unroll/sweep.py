"""A compiled loop: one program for the step, swept forwards and then backwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._compile import cache
from diffparams._compile.program import Program, check_single_backward, laid_out
from diffparams._core import private, trees
from diffparams._unroll.loop import Loop, Step, pure_step, times


def _body(carry: Any, x: Any, step: Step, args: tuple[Any, ...]) -> tuple[Any, Any]:
    """The step as it is traced: each tensor that it returns is an output of its own."""
    outputs, result = trees.split(pure_step(carry, x, step, args), as_models=True)
    return result.fill([tensor.clone() for tensor in outputs])


class _Plan(NamedTuple):
    """The program's inputs are the carry, one `x`, then what all steps share."""

    program: Program
    carried: int
    scanned: int
    length: int
    progress: bool


def run(loop: Loop) -> tuple[Any, Any] | None:
    """The loop's result, or None if its step must run uncompiled."""
    if not cache.can_run_compiled():
        return None
    tensors, skeleton = trees.split((loop.carry, loop.xs, loop.step, loop.args))
    carried, scanned = skeleton.sizes()[:2]
    like = list(tensors)
    like[carried : carried + scanned] = [x[0] for x in tensors[carried : carried + scanned]]
    # A carried tensor that needs a gradient after some step is traced as needing one in all.
    while found := cache.find(_body, like, skeleton, loop.name):
        program, constants = found
        late = [i for i in program.differentiable if i < carried and not like[i].requires_grad]
        if not late:
            break
        for index in late:
            like[index] = like[index].detach().requires_grad_()
    else:
        return None

    plan = _Plan(program, carried, scanned, loop.length, loop.progress)
    with private.without_autocast():
        if program.differentiable:
            outputs = _apply(plan, *tensors, *constants)
        else:
            with torch.no_grad():
                outputs = _forward(plan, laid_out(tensors + constants))[0]
    return program.skeleton.fill(outputs)


def _forward(plan: _Plan, inputs: list[Tensor]) -> tuple[list[Tensor], list[list[Tensor]]]:
    """The last carry and the stacked outputs; and what each step saved."""
    program, carried, scanned, length, progress = plan
    carry: Sequence[Tensor] = inputs[:carried]
    columns = [x.unbind() for x in inputs[carried : carried + scanned]]
    shared = inputs[carried + scanned :]
    ys, tape = [], []
    for time in times(length, progress):
        outputs, saved = program.forward([*carry, *[c[time] for c in columns], *shared])
        carry = outputs[:carried]
        ys.append(outputs[carried:])
        if saved:
            tape.append(saved)
    return [*carry, *map(torch.stack, zip(*ys, strict=True))], tape


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.tape = _forward(plan, laid_out(inputs))
        ctx.plan, ctx.size = plan, len(inputs)
        # The tape is ours to free, step by step. Autograd still watches these for in-place changes.
        ctx.save_for_backward(*[inputs[index] for index in plan.program.saved_inputs])
        return plan.program.describe_outputs(ctx, outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        check_single_backward()
        _ = ctx.saved_tensors
        tape = ctx.tape
        if tape is None:
            raise RuntimeError(
                "Trying to backward through a compiled loop a second time, after its saved "
                "tensors were freed. Pass retain_graph=True to the first backward()."
            )
        if private.graph_is_retained():
            tape = list(tape)
        else:
            ctx.tape = None
        with private.without_autocast():
            return None, *_backward(ctx.plan, tape, grads, ctx.size)


_apply = private.direct_apply(_Sweep)


def _backward(
    plan: _Plan, tape: list[list[Tensor]], grads: Sequence[Tensor | None], size: int
) -> list[Tensor | None]:
    program, carried, scanned, length, progress = plan
    carry = list(grads[:carried])
    ys = [None if grad is None else grad.contiguous().unbind() for grad in grads[carried:]]
    totals: list[Any] = [None] * size
    for time in times(length, progress, backward=True):
        outputs = carry + [None if y is None else y[time] for y in ys]
        carry = [None] * carried
        for index, grad in program.backward(tape.pop() if tape else (), outputs):
            if index < carried:
                carry[index] = grad
            elif index < carried + scanned:
                if totals[index] is None:
                    totals[index] = grad.new_zeros(length, *grad.shape)
                totals[index][time] = grad
            else:
                totals[index] = grad if totals[index] is None else totals[index].add_(grad)
    return carry + totals[carried:]
