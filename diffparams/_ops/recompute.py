"""Give tensors a graph that saves only their inputs, and compute the rest again in `backward`.

Checkpointed blocks, large updates, micro-batches and replayed loops all use the one Function here.
It sees to what they have in common: the random numbers and autocast of the first run, `vmap` around
the forward or the backward pass, and higher derivatives.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from diffparams._ops import batching, derivatives
from diffparams._ops.batching import Axes, VmapInfo
from diffparams._ops.derivatives import FlatFunction, Grads
from diffparams._ops.replay_check import ReplayCheck
from diffparams._torch import cudnn, engine, functorch
from diffparams._torch.dynamo import opaque
from diffparams._torch.engine import FunctionContext
from diffparams._utils import call_context
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.replay_context import ReplayContext


@dataclasses.dataclass(frozen=True)
class BackwardPass:
    """What a `Schedule` is given. Its tensors are detached.

    Attributes:
        inputs: The inputs of the first run.
        saved: The further tensors that `attach` was asked to save.
        cotangents: The gradient of each output, or None if it has none.
        wanted: For each input, whether the running backward pass has a use for its gradient.
    """

    inputs: list[Tensor]
    saved: list[Tensor]
    cotangents: Grads
    wanted: list[bool]


Schedule = Callable[[BackwardPass], Grads]
"""A backward pass that recomputes in an order of its own, and returns a gradient per input.

It must read tensors only from its argument, since a transform gives a backward pass new wrappers.
"""


@dataclasses.dataclass(frozen=True)
class Check:
    """How `recompute` finds out that a function has changed since its first run.

    Attributes:
        summarise: Reduces the outputs to the few small tensors that are kept and compared.
        message: The text of the error.
    """

    summarise: Callable[[Sequence[Tensor]], list[Tensor]]
    message: str


def recompute(
    function: FlatFunction,
    inputs: Sequence[Tensor],
    *,
    outputs: Sequence[Tensor] | None = None,
    context: ReplayContext | None = None,
    check: Check | None = None,
    schedule: Schedule | None = None,
) -> list[Tensor]:
    """Return `function(*inputs)`, with a graph of any order that holds nothing but `inputs`.

    Args:
        function: It must get every tensor that has a gradient through `inputs`.
        outputs: The result, if the caller has run the function already.
        context: The settings and random state in which that run began. By default, the present.
        check: Compares every later run with `outputs`. It is not for use under a transform.
        schedule: A leaner way than one run of `function`, for a backward pass of plain autograd
            that builds no graph.
    """
    if context is None:
        context = ReplayContext(inputs)
    if check is not None and outputs is not None:
        replay = _checked(function, check, outputs)
    else:
        replay = function
    if schedule is not None:
        schedule = _in_random_state(schedule, context)
    recipe = _Recipe(
        first_run=function if outputs is None else None,
        replay=_in_context(replay, context),
        schedule=schedule,
        input_count=len(inputs),
    )
    return list(_Recompute.apply(recipe, *inputs, *derivatives.detached(outputs or ())))


def attach(
    schedule: Schedule,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    *,
    saved: Sequence[Tensor] = (),
    context: ReplayContext,
    name: str,
) -> list[Tensor]:
    """Return `outputs`, which were computed with no graph, with `schedule` as their backward pass.

    The results share their memory with `outputs`.

    Args:
        saved: The tensors beside `inputs` that `schedule` reads.
        context: `schedule` starts from its random state, and uses up no random numbers.
        name: The method to blame if someone differentiates the gradient.
    """
    recipe = _Recipe(
        schedule=_in_random_state(schedule, context),
        input_count=len(inputs),
        saved_count=len(saved),
        name=name,
    )
    return list(_Recompute.apply(recipe, *inputs, *derivatives.detached([*saved, *outputs])))


def _in_context(function: FlatFunction, context: ReplayContext) -> FlatFunction:
    def replay(*inputs: Tensor) -> Sequence[Tensor | None]:
        with context.rewound(), context.restored():
            return function(*inputs)

    return replay


def _in_random_state(schedule: Schedule, context: ReplayContext) -> Schedule:
    def run(backward: BackwardPass) -> Grads:
        with context.rewound():
            return schedule(backward)

    return run


def _checked(function: FlatFunction, check: Check, outputs: Sequence[Tensor]) -> FlatFunction:
    with torch.no_grad():
        expected = derivatives.detached(check.summarise(outputs))

    def replay(*inputs: Tensor) -> Sequence[Tensor]:
        replayed = function(*inputs)
        comparison = ReplayCheck(check.message)
        with torch.no_grad():
            comparison.compare(check.summarise(replayed), expected)
        comparison.verify(wait=False)
        return replayed

    return replay


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Recipe:
    """The argument of `_Recompute` that is no tensor. `torch.func` would take a tuple apart.

    Attributes:
        first_run: Computes the outputs. If it is None, they are the last of the tensors.
        replay: Computes the outputs again. If it is None, there is only a first derivative.
    """

    first_run: FlatFunction | None = None
    replay: FlatFunction | None = None
    schedule: Schedule | None = None
    input_count: int
    saved_count: int = 0
    name: str = ""

    @property
    def kept_count(self) -> int:
        """How many of the tensors the backward pass reads."""
        return self.input_count + self.saved_count


class _Recompute(torch.autograd.Function):
    """Takes a recipe, the inputs, the tensors to save, and the outputs if those are known."""

    @staticmethod
    def forward(recipe: _Recipe, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        if recipe.first_run is None:
            outputs: Sequence[Tensor | None] = tensors[recipe.kept_count :]
        else:
            outputs = recipe.first_run(*tensors)
        # One tensor may be two outputs, or be an input; autograd needs each as a separate object.
        return tuple(derivatives.detached(outputs))

    @staticmethod
    def setup_context(ctx: FunctionContext, inputs: tuple[object, ...], output: object) -> None:
        ctx.recipe, *tensors = inputs
        ctx.tensor_count = len(tensors)
        ctx.save_for_backward(*tensors[: ctx.recipe.kept_count])
        ctx.set_materialize_grads(False)

    @staticmethod
    @opaque
    def backward(ctx: FunctionContext, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        recipe: _Recipe = ctx.recipe
        kept = list(ctx.saved_tensors)
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (1 + ctx.tensor_count)
        wanted = derivatives.wanted(ctx, kept[: recipe.input_count])
        pullback = functools.partial(_gradients, recipe, kept, wanted)
        grads = batching.without_legacy_vmap(pullback, cotangents)
        pairs = zip(grads, kept, strict=False)
        cudnn.guard_unreached_inputs(ctx, [grad for grad, input in pairs if input is not None])
        return None, *grads, *[None] * (ctx.tensor_count - recipe.input_count)

    @staticmethod
    def vmap(
        info: VmapInfo, axes: Axes, recipe: _Recipe, *tensors: Tensor
    ) -> tuple[tuple[Tensor | None, ...], Axes]:
        kept_count = recipe.kept_count
        kept_axes = axes[1 : 1 + kept_count]
        outputs = []
        has_batch_axis = []
        for output, axis in zip(tensors[kept_count:], axes[1 + kept_count :], strict=True):
            if axis is not None:
                outputs.append(output.movedim(axis, 0))
                has_batch_axis.append(True)
            elif is_differentiable(output):
                # The cotangent of a shared output is a sum over the batch, which a mapped
                # backward pass would count once for each member.
                outputs.append(output.repeat(info.batch_size, *[1] * output.ndim))
                has_batch_axis.append(True)
            else:
                outputs.append(output)
                has_batch_axis.append(False)
        mapped = _mapped_recipe(recipe, kept_axes, info.randomness)
        results = _Recompute.apply(mapped, *tensors[:kept_count], *outputs)
        if recipe.first_run is not None:
            has_batch_axis = [result is not None for result in results]
        return results, tuple(0 if is_mapped else None for is_mapped in has_batch_axis)


def _gradients(
    recipe: _Recipe, kept: list[Tensor], wanted: list[bool], cotangents: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """Return the gradient of each input, with a graph if grad mode is on."""
    inputs = kept[: recipe.input_count]
    is_plain = call_context.is_eager() and not (
        torch.is_grad_enabled() or functorch.in_legacy_vmap()
    )
    if recipe.replay is not None and not (is_plain and recipe.schedule is not None):
        pullback = derivatives.pullback(recipe.replay, wanted)
        with engine.without_autocast():
            if is_plain or functorch.forward_mode_active() or derivatives.functions_fail():
                return pullback(*inputs, *cotangents)
            return _differentiably(pullback, [*inputs, *cotangents])

    assert recipe.schedule is not None
    backward = BackwardPass(
        inputs=derivatives.detached(inputs),
        saved=derivatives.detached(kept[recipe.input_count :]),
        cotangents=derivatives.detached(cotangents),
        wanted=wanted,
    )
    with torch.no_grad():
        grads = recipe.schedule(backward)
    if not torch.is_grad_enabled():
        return grads
    # `torch.func.grad` always asks for a graph, so only the use of that graph can be refused.
    sources = [tensor for tensor in (*inputs, *cotangents) if is_differentiable(tensor)]
    refusal = _Recipe(schedule=functools.partial(_refuse, recipe.name), input_count=len(sources))
    return _Recompute.apply(refusal, *sources, *derivatives.detached(grads))


def _differentiably(pullback: FlatFunction, tensors: Grads) -> Sequence[Tensor | None]:
    """Run a pullback so that its graph, too, holds nothing but its arguments."""
    recipe = _Recipe(first_run=pullback, replay=pullback, input_count=len(tensors))
    return _Recompute.apply(recipe, *tensors)


def _refuse(name: str, backward: BackwardPass) -> NoReturn:
    raise RuntimeError(f"A gradient through {name} cannot be differentiated again. Use Reverse().")


def _mapped_recipe(recipe: _Recipe, axes: Axes, randomness: str) -> _Recipe:
    """Return the recipe for tensors with a batch axis at `axes`, and outputs with one at 0."""
    first_run = recipe.first_run
    if first_run is not None:
        first_run = batching.vmap_flat(first_run, axes, randomness=randomness)
    replay = recipe.replay
    if replay is not None:
        replay = batching.vmap_flat(replay, axes, randomness=randomness)
    schedule = recipe.schedule
    if schedule is not None:
        schedule = functools.partial(_run_mapped, schedule, axes, randomness)
    return dataclasses.replace(recipe, first_run=first_run, replay=replay, schedule=schedule)


def _run_mapped(schedule: Schedule, axes: Axes, randomness: str, backward: BackwardPass) -> Grads:
    """Run a schedule for every member of a batch."""
    input_count = len(backward.inputs)

    def for_one_member(*tensors: Tensor) -> Grads:
        member = BackwardPass(
            inputs=list(tensors[:input_count]),
            saved=list(tensors[input_count : len(axes)]),
            cotangents=list(tensors[len(axes) :]),
            wanted=backward.wanted,
        )
        return schedule(member)

    cotangent_axes = batching.leading_axes(backward.cotangents)
    mapped = batching.vmap_flat(for_one_member, [*axes, *cotangent_axes], randomness=randomness)
    stacked_grads = mapped(*backward.inputs, *backward.saved, *backward.cotangents)
    grads: Grads = []
    for grad, axis in zip(stacked_grads, axes[:input_count], strict=True):
        if grad is None:
            grads.append(None)
        elif axis is None:
            grads.append(grad.sum(0))
        else:
            grads.append(grad.movedim(0, axis))
    return grads
