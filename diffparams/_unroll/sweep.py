"""A compiled loop: one program for the step, swept forwards and then backwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._compile import cache
from diffparams._compile.program import Program, check_single_backward
from diffparams._core import compare, private, trees
from diffparams._unroll.loop import Loop, Step, take_step

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _body(carry: Any, x: Any, step: Step, args: tuple[Any, ...]) -> tuple[Any, Any]:
    """The step as it is traced: each tensor that it returns is an output of its own."""
    before = trees.split(carry)
    held, modules = trees.split((step, args))
    versions = list(map(private.version, held))
    (tensors, skeleton), y = take_step(step, before, x, args)
    if how := compare.skeleton_difference(before[1], skeleton, "carry"):
        raise RuntimeError(f"a Python value changes ({how}); carry it as a tensor.")
    if modules.has_modules:
        check_stateless((step, args), held, modules, versions)
    outputs, result = trees.split((skeleton.fill(tensors), y), as_models=True)
    return result.fill([tensor.clone() for tensor in outputs])


def check_stateless(tree: Any, held: list[Tensor], old: trees.Skeleton, versions: Any) -> None:
    """Each compiled step starts from the modules as they were given."""
    tensors, new = trees.split(tree)
    changed = compare.skeleton_difference(old, new, "") or any(
        (now is not was or private.version(now) != version) and not path.endswith(_STATISTICS)
        for now, was, version, path in zip(tensors, held, versions, old.paths(""), strict=True)
    )
    if changed:
        raise RuntimeError("a module in args keeps state between steps; put that in the carry.")


class _Plan(NamedTuple):
    """The program's inputs are the carry, one `x`, then what all steps share."""

    loop: Loop
    program: Program
    carried: int
    scanned: int


def run(loop: Loop) -> tuple[Any, Any] | None:
    """The loop's result, or None if its step must run uncompiled."""
    if not cache.can_run_compiled():
        return None
    tensors, skeleton = trees.split((loop.carry, loop.xs, loop.step, loop.args))
    carried, scanned = len(trees.split(loop.carry)[0]), len(trees.split(loop.xs)[0])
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

    plan = _Plan(loop, program, carried, scanned)
    inputs = [tensor.contiguous() for tensor in tensors + constants]
    with private.without_autocast():
        if program.differentiable:
            outputs = _Sweep.apply(plan, *inputs)
        else:
            with torch.no_grad():
                outputs = _forward(plan, inputs)[0]
    return program.skeleton.fill(outputs)


def _forward(plan: _Plan, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The last carry and the stacked outputs; and all that the steps saved, in order."""
    edge = plan.carried + plan.scanned
    carry, shared = inputs[: plan.carried], inputs[edge:]
    columns = [x.unbind() for x in inputs[plan.carried : edge]]
    ys, saved = [], []
    for time in plan.loop.times():
        outputs, own = plan.program.forward([*carry, *[c[time] for c in columns], *shared])
        carry = outputs[: plan.carried]
        ys.append(outputs[plan.carried :])
        saved += own
    return [*carry, *map(torch.stack, zip(*ys, strict=True))], saved


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = _forward(plan, inputs)
        ctx.plan = plan._replace(loop=plan.loop._replace(carry=None, xs=None, args=()))
        ctx.size = len(inputs)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        differentiable = plan.program.differentiable
        ctx.mark_non_differentiable(*(t for i, t in enumerate(outputs) if i not in differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        check_single_backward()
        with private.without_autocast():
            return None, *_backward(ctx.plan, ctx.saved_tensors, grads, ctx.size)


def _backward(
    plan: _Plan, saved: Sequence[Tensor], grads: Sequence[Tensor | None], size: int
) -> list[Tensor | None]:
    loop, program, carried, scanned = plan
    each = len(saved) // loop.length
    given = [None if grad is None else grad.contiguous() for grad in grads]
    carry = given[:carried]
    ys = [None if grad is None else grad.unbind() for grad in given[carried:]]
    totals: list[Any] = [None] * size
    for time in loop.times(backward=True):
        outputs = [*carry, *[None if y is None else y[time] for y in ys]]
        cotangents = [outputs[index] for index in program.differentiable]
        carry = [None] * carried
        for index, grad in program.backward(saved[time * each : (time + 1) * each], cotangents):
            if index < carried:
                carry[index] = grad
            elif index < carried + scanned:
                if totals[index] is None:
                    totals[index] = grad.new_zeros(loop.length, *grad.shape)
                totals[index][time] = grad
            else:
                # A copy, because Inductor returns one tensor for two gradients that are equal.
                totals[index] = grad.clone() if totals[index] is None else totals[index].add_(grad)
    return carry + totals[carried:]
