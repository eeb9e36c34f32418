"""The clients' local training in a round: of one client, or of a stack of them under `vmap`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._clients.weighted_sum import as_column
from diffparams._loops.training import (
    InnerLoop,
    StepOutputs,
    TrainInputs,
    TrainState,
    count_inner_steps,
    initial_state,
    initial_states,
    last_step,
    train,
)
from diffparams._map import ClientInputs
from diffparams._map.stages import Stages
from diffparams._model import compare, sharing, trees
from diffparams._model.batches import rows
from diffparams._model.gradient import Objective, evaluate
from diffparams._model.model import Model
from diffparams._model.vectorise import vmapped
from diffparams._utils import call_context
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import PyTree


class ClientUpdater(NamedTuple):
    """A client's updater and its state. Each is None unless the user has passed a stack of them."""

    updater: Model | None
    state: PyTree


class Trained(NamedTuple):
    """A client after its steps.

    Attributes:
        outputs: The mean of its losses and of its `aux` over the steps, and its last step's taps.
    """

    state: TrainState
    outputs: StepOutputs


def train_client(
    client: ClientInputs,
    inner_loop: InnerLoop,
    shared_state: PyTree,
    *,
    compile_steps: bool = False,
) -> Trained:
    """Train one client, whose `extras` are a `ClientUpdater`."""
    inputs = _to_train_inputs(client)
    updater_state = client.extras.state
    if updater_state is None:
        updater_state = shared_state
    state = initial_state(inner_loop, inputs, updater_state)
    state, outputs = train(inner_loop._replace(compile=compile_steps), inputs, state)
    if len(outputs.losses) == 0:
        outputs = _evaluate_untrained(inputs, inner_loop.objective)
    return Trained(state=state, outputs=_mean_over_steps(outputs, axis=0))


def train_stack(
    clients: ClientInputs,
    inner_loop: InnerLoop,
    shared_state: PyTree,
    *,
    count: int,
    factored: bool = False,
    compile_steps: bool = False,
) -> Trained:
    """Train `count` stacked clients together, with `vmap` inside each step."""
    inner_loop = inner_loop._replace(compile=compile_steps)
    inputs = _to_train_inputs(clients)
    state = initial_states(
        inner_loop, inputs, count, shared_state=shared_state, client_states=clients.extras.state
    )
    if isinstance(inputs.batch, Stages):
        return _train_in_stages(inner_loop, inputs, state, factored=factored)

    if count_inner_steps(inputs.batch, inner_loop.steps, "batches", axis=1) == 0:
        outputs = vmapped(_evaluate_untrained, inputs, inner_loop.objective)
    else:
        state, outputs = train(inner_loop, inputs, state, vectorised=True, factored=factored)
    return Trained(state=state, outputs=_mean_over_steps(outputs, axis=1))


def _to_train_inputs(client: ClientInputs) -> TrainInputs:
    return TrainInputs(
        model=client.model,
        batch=client.batch,
        client_args=client.client_args,
        updater=client.extras.updater,
    )


def _evaluate_untrained(inputs: TrainInputs, objective: Objective) -> StepOutputs:
    """Report what the loss gives as the outputs of one step, for a client that takes none."""
    loss, aux = evaluate(
        objective.loss,
        inputs.model,
        inputs.batch,
        objective.args + inputs.client_args,
        has_aux=bool(objective.has_aux),
        name="loss",
    )
    outputs = StepOutputs(losses=loss, aux=aux, taps={})
    return trees.map_tensors(lambda tensor: tensor[None], outputs)


def _mean_over_steps(outputs: StepOutputs, *, axis: int) -> StepOutputs:
    def mean(tensor: Tensor) -> Tensor:
        return _to_floating(tensor).mean(axis)

    return StepOutputs(
        losses=mean(outputs.losses),
        aux=trees.map_tensors(mean, outputs.aux),
        taps=last_step(outputs.taps, axis=axis),
    )


def _to_floating(tensor: Tensor) -> Tensor:
    return tensor if is_differentiable(tensor) else tensor.float()


def _train_in_stages(
    inner_loop: InnerLoop, inputs: TrainInputs, state: TrainState, *, factored: bool
) -> Trained:
    """Take each stage's clients out of the stack, train them together, and put them back."""
    stages: Stages = inputs.batch
    inputs = inputs._replace(batch=None)
    output_sums = None
    # The first stage copies the stack, and where no graph is kept the later ones write to the copy.
    may_overwrite = False
    for places, batch in stages:
        stage_inputs, before = rows.select((inputs, state), places)
        after, outputs = train(
            inner_loop,
            stage_inputs._replace(batch=batch),
            before,
            vectorised=True,
            factored=factored,
            overwrite=may_overwrite,
        )
        _check_same_structure(before, after)
        output_sums = _add_outputs(output_sums, places, outputs, count=len(stages.steps))
        if may_overwrite and rows.as_slice(places) is not None:
            _copy_into(before, after)
        else:
            state = rows.replaced(state, places, after, in_place=may_overwrite)
            may_overwrite = call_context.is_eager() and not torch.is_grad_enabled()

    steps = rows.as_index(stages.steps, state.params[0].device)
    means = trees.map_tensors(lambda total: total / as_column(steps, total), output_sums)
    return Trained(state=state, outputs=means)


def _add_outputs(
    sums: StepOutputs | None, places: list[int], outputs: StepOutputs, *, count: int
) -> StepOutputs:
    """Add the outputs of a stage's steps to the rows `places` of the `sums` of `count` clients."""
    stage_sums = trees.map_tensors(lambda tensor: _to_floating(tensor).sum(1), outputs)
    if sums is None:
        sums = trees.map_tensors(lambda t: t.new_zeros(count, *t.shape[1:]), stage_sums)
    earlier = rows.select(sums, places)
    _check_same_structure(earlier, stage_sums)

    earlier_tensors, tree_spec = trees.split(earlier)
    stage_tensors, _ = trees.split(stage_sums)
    added = [old + new for old, new in zip(earlier_tensors, stage_tensors, strict=True)]
    return rows.replaced(sums, places, tree_spec.fill(added))


def _copy_into(views: TrainState, new: TrainState) -> None:
    """Write `new` to `views` of the stack.

    A new tensor may be its view itself. It may also be another view, since an updater's state may
    keep the last weights.
    """
    targets, _ = trees.split(views)
    sources, _ = trees.split(new)
    changed = [index for index, source in enumerate(sources) if source is not targets[index]]
    copies = sharing.copy_if_shared([sources[index] for index in changed], targets)
    for index, source in zip(changed, copies, strict=True):
        targets[index].copy_(source)


def _check_same_structure(before: PyTree, after: PyTree) -> None:
    """Refuse a change of structure: one stack holds clients after unequal numbers of steps."""
    old_tensors, old_spec = trees.split(before)
    new_tensors, new_spec = trees.split(after)
    difference = compare.tree_spec_difference(old_spec, new_spec, "result")
    if not difference:
        difference = compare.tensor_difference(old_tensors, new_tensors, old_spec, "result")
    if difference:
        raise Unsupported(f"after a step of some clients, {difference}.")
