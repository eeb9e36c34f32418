"""Run the steps of an inner loop."""

from __future__ import annotations

import torch

from diffparams._loops.scan import Loop, StepKind, scan
from diffparams._loops.training.any_count import compiled_training_step
from diffparams._loops.training.in_place import InPlaceStep, SgdStep, can_step_in_place
from diffparams._loops.training.in_place_rules import RuleStep, has_rule_in_place
from diffparams._loops.training.records import InnerLoop, StepOutputs, TrainInputs, TrainState
from diffparams._loops.training.step import training_step, vmapped_training_step
from diffparams._loops.unroll import run_loop
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.batches.micro_batches import has_pieces
from diffparams._model.batches.mistakes import explaining_lists
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import CalledSteps, ListedSteps, count_steps
from diffparams._model.taps.probe import Records
from diffparams._utils.call_context import CallContext
from diffparams._utils.pytrees import PyTree


def train(
    inner_loop: InnerLoop,
    inputs: TrainInputs,
    state: TrainState,
    *,
    vectorised: bool = False,
    factored: bool = False,
    overwrite: bool = False,
    any_count: bool = False,
) -> tuple[TrainState, StepOutputs]:
    """Return the state after all steps, and the steps' outputs along a time axis.

    Args:
        vectorised: Whether `inputs` and `state` are stacks, so that time is axis 1 of the outputs.
            `vmap` then runs inside each step, so the method and the compiler see plain tensors.
        factored: Whether the gradients of a stack may stay factored; see `can_use_factors`.
        overwrite: Whether steps that keep no graph may write to the tensors of `state`.
        any_count: Compile the step of a stack so that other numbers of clients share its program.
    """
    if vectorised:
        time_axis = 1
    else:
        time_axis = 0
        inner_loop = inner_loop.with_updater(inputs.updater)
        inputs = inputs._replace(updater=None)

    recorder = inner_loop.recorder
    length = count_inner_steps(inputs.batch, inner_loop.steps, "batch", axis=time_axis)
    if length == 0:
        template = state.params[0].real
        no_losses = template.new_zeros(*template.shape[:time_axis], 0)
        history = None
        if recorder is not None:
            history = recorder.no_steps(state, stacked=vectorised)
        return state, StepOutputs(losses=no_losses, aux=None, taps={}, history=history)

    loop = _training_loop(inner_loop, inputs, state, length, time_axis=time_axis)
    if recorder is not None:
        loop = recorder.watch(loop, inner_loop.method, stacked=vectorised)
    step_in_place = _step_in_place(inner_loop, inputs, factored=factored)
    with explaining_lists(inputs.batch, "batch"):
        if any_count:
            loop = loop._replace(step=compiled_training_step, compile=False, kind=StepKind.TRUSTED)
            state, outputs = run_loop(loop, inner_loop.method)
        elif step_in_place is not None:
            step = step_in_place(
                inner_loop,
                inputs,
                state,
                vectorised=vectorised,
                factored=factored,
                overwrite=overwrite,
            )
            loop = loop._replace(step=step, args=(), compile=False, kind=StepKind.TRUSTED)
            with CallContext(differentiable=True):
                state, outputs = scan(loop)
        else:
            state, outputs = run_loop(loop, inner_loop.method)

    if vectorised:
        outputs = trees.map_tensors(lambda tensor: tensor.transpose(0, 1), outputs)
    if recorder is not None:
        outputs = outputs._replace(history=recorder.with_tickets(outputs.history))
    return state, outputs


def count_inner_steps(batch: PyTree, steps: int | None, name: str, *, axis: int) -> int:
    """Return the number of inner steps: `steps`, or as many as the batch is marked to have.

    Args:
        name: What errors call the batch.
        axis: The time axis of a `per_step` batch.
    """
    if isinstance(batch, (ListedSteps, CalledSteps)):
        return count_steps(batch, name, steps, "steps")
    if not isinstance(batch, PerStep):
        return 1 if steps is None else steps
    expected = None
    if steps is not None:
        expected = (steps, "the argument steps")
    tensors, tree_spec = trees.split(batch)
    return checks.axis_length(tensors, tree_spec, name, "steps", axis=axis, expected=expected)


def last_step(taps: Records, *, axis: int) -> Records:
    """Return the last step's records, from `taps` that have time along `axis`."""
    if not taps:
        return {}
    return trees.map_tensors(lambda tensor: tensor.select(axis, -1), taps)


def _step_in_place(
    inner_loop: InnerLoop, inputs: TrainInputs, *, factored: bool
) -> type[InPlaceStep] | None:
    """Return the kind of step that writes to the weights, if there is one that may run."""
    if inner_loop.recorder is not None or inner_loop.factors is not None:
        return None
    # The search for the step that diverges compares each state with the one before.
    if not factored and (inner_loop.compile or torch.is_anomaly_enabled()):
        return None
    if inputs.updater is None and can_step_in_place(inner_loop):
        return SgdStep
    if has_rule_in_place(inner_loop, inputs.model):
        return RuleStep
    return None


def _training_loop(
    inner_loop: InnerLoop, inputs: TrainInputs, state: TrainState, length: int, *, time_axis: int
) -> Loop:
    """Describe the training as a loop of `training_step`."""
    batch = inputs.batch
    xs = None
    if isinstance(batch, PerStep):
        xs = trees.map_tensors(lambda tensor: tensor.movedim(time_axis, 0), batch.batches)
    elif isinstance(batch, (ListedSteps, CalledSteps)):
        xs = batch
    if xs is not None:
        inputs = inputs._replace(batch=None)

    # One compiled step must serve any number of steps and any method, so it does not see those.
    settings = InnerLoop(
        objective=inner_loop.objective,
        updater=inner_loop.updater,
        first_order=inner_loop.first_order,
        proximal=inner_loop.proximal,
        measures_grads=inner_loop.recorder is not None,
        factors=inner_loop.factors,
    )
    factors_grow = inner_loop.factors is not None and not inner_loop.factors.is_fixed
    first_buffer = len(state.params)
    if inner_loop.factors is not None:
        first_buffer = len(trees.tensors_in(state.params))
    is_one_client = time_axis == 0
    return Loop(
        step=training_step if is_one_client else vmapped_training_step,
        carry=state,
        xs=xs,
        args=(inputs, settings),
        length=length,
        # A compiled step would hold the graphs of all its micro-batches at once.
        compile=inner_loop.compile and not has_pieces(batch),
        progress=inner_loop.progress,
        kind=StepKind.TRUSTED if factors_grow else StepKind.TRAINING,
        name=checks.TRAINING_STEP,
        resizable=range(first_buffer, first_buffer + len(state.buffers)),
        takes_release=is_one_client and inner_loop.factors is None,
    )
