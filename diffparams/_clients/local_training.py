"""The training of a round's clients or a stack's members: one by one, or together under `vmap`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._clients.client_updaters import train_inputs, with_stand_in
from diffparams._clients.weighted_sum import as_column
from diffparams._loops.method import Reverse
from diffparams._loops.training import (
    InnerLoop,
    StepOutputs,
    TrainInputs,
    TrainState,
    can_use_factors,
    count_inner_steps,
    described,
    initial_state,
    initial_states,
    last_step,
    train,
)
from diffparams._map import NO_CLIENTS, ClientInputs, InnerSteps, Job
from diffparams._map.clients import Clients
from diffparams._map.factor_plan import FactorPlan
from diffparams._map.stages import Stages
from diffparams._model import compare, sharing, trees
from diffparams._model.batches import rows
from diffparams._model.gradient import Objective, evaluate
from diffparams._model.trees import TreeSpec
from diffparams._model.vectorise import vmapped
from diffparams._utils import call_context
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import PyTree


class Trained(NamedTuple):
    """A client after its steps, and what the loss gave in them."""

    state: TrainState
    outputs: StepOutputs


def describe_steps(
    job: Job, inner_loop: InnerLoop, shared_state: PyTree, name: str, *, in_stages: bool
) -> Job:
    """Return the job with what the planner must know of the clients' steps.

    Args:
        shared_state: The updater's initial state, if there is one for all clients.
        name: What messages call the batches.
        in_stages: Whether the verb can take clients with unequal steps together.
    """
    length = inner_loop.steps
    if job.batches is not NO_CLIENTS and not isinstance(job.batches, Clients):
        length = count_inner_steps(job.batches, inner_loop.steps, name, axis=1)
    # Other methods count the steps from the end, so a loop cannot be cut into stages for them.
    can_be_cut = (
        type(inner_loop.method) is Reverse and inner_loop.steps is None and not job.objective.taps
    )
    obstacle = None
    stand_in = with_stand_in(inner_loop)
    if not can_use_factors(stand_in):
        obstacle = "only plain SGD with no graph can do without the gradients"
    steps = InnerSteps(length=length, vmap_inside=True, in_stages=in_stages and can_be_cut)
    state = (shared_state, job.extras.state)
    steps = described(steps, stand_in, job.model, state)
    return job._replace(steps=steps, factoring_obstacle=obstacle)


def run_client(
    client: ClientInputs,
    inner_loop: InnerLoop,
    shared_state: PyTree,
    *,
    factors: FactorPlan | None = None,
    compile_steps: bool = False,
) -> Trained:
    """Train one client, whose `extras` are a `ClientUpdater`. The outputs have a time axis."""
    inner_loop = inner_loop._replace(compile=compile_steps, factors=factors)
    inputs = train_inputs(client, client.batch)
    updater_state = client.extras.state
    if updater_state is None:
        updater_state = shared_state
    state = initial_state(inner_loop, inputs, updater_state)
    state, outputs = train(inner_loop, inputs, state)
    return Trained(state=state, outputs=outputs)


def run_stack(
    clients: ClientInputs,
    inner_loop: InnerLoop,
    shared_state: PyTree,
    *,
    count: int,
    factored: bool = False,
    factors: FactorPlan | None = None,
    compile_steps: bool = False,
) -> Trained:
    """Do as `run_client` does for `count` stacked clients, with `vmap` inside each step.

    Of clients that train in `Stages`, the outputs are already the means over their steps.
    """
    inner_loop = inner_loop._replace(compile=compile_steps, factors=factors)
    inputs = train_inputs(clients, clients.batch)
    state = initial_states(
        inner_loop, inputs, count, shared_state=shared_state, client_states=clients.extras.state
    )
    if isinstance(inputs.batch, Stages):
        return _train_in_stages(inner_loop, inputs, state, factored=factored)
    state, outputs = train(inner_loop, inputs, state, vectorised=True, factored=factored)
    return Trained(state=state, outputs=outputs)


def train_client(
    client: ClientInputs,
    inner_loop: InnerLoop,
    shared_state: PyTree,
    *,
    factors: FactorPlan | None = None,
    compile_steps: bool = False,
) -> Trained:
    """Train a round's client. Its outputs are means over the steps, and its last step's taps."""
    state, outputs = run_client(
        client, inner_loop, shared_state, factors=factors, compile_steps=compile_steps
    )
    if len(outputs.losses) == 0:
        outputs = _evaluate_untrained(client, inner_loop.objective)
    return Trained(state=state, outputs=_mean_over_steps(outputs, axis=0))


def train_stack(
    clients: ClientInputs,
    inner_loop: InnerLoop,
    shared_state: PyTree,
    *,
    count: int,
    factored: bool = False,
    factors: FactorPlan | None = None,
    compile_steps: bool = False,
) -> Trained:
    """Do as `train_client` does for `count` stacked clients."""
    trained = run_stack(
        clients,
        inner_loop,
        shared_state,
        count=count,
        factored=factored,
        factors=factors,
        compile_steps=compile_steps,
    )
    if isinstance(clients.batch, Stages):
        return trained
    outputs = trained.outputs
    if outputs.losses.shape[1] == 0:
        outputs = vmapped(_evaluate_untrained, clients, inner_loop.objective)
    return trained._replace(outputs=_mean_over_steps(outputs, axis=1))


def _evaluate_untrained(client: ClientInputs, objective: Objective) -> StepOutputs:
    """Report what the loss gives as the outputs of one step, for a client that takes none."""
    loss, aux = evaluate(
        objective.loss,
        client.model,
        client.batch,
        objective.args + client.client_args,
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
    for places, batch, is_common in stages:
        stage_inputs, before = rows.select((inputs, state), places)
        after, outputs = train(
            inner_loop._replace(compile=False),
            stage_inputs._replace(batch=batch),
            before,
            vectorised=True,
            factored=factored,
            overwrite=may_overwrite,
            any_count=inner_loop.compile and is_common,
        )
        _check_no_difference(*trees.split(before), *trees.split(after))
        output_sums = _add_outputs(output_sums, places, outputs, count=len(stages.steps))
        if may_overwrite and rows.as_slice(places) is not None:
            _copy_into(before, after)
        else:
            state = rows.replaced(state, places, after, in_place=may_overwrite)
            may_overwrite = call_context.is_eager() and not torch.is_grad_enabled()

    assert output_sums is not None
    steps = rows.as_index(stages.steps, output_sums.losses.device)
    means = trees.map_tensors(lambda total: total / as_column(steps, total), output_sums)
    return Trained(state=state, outputs=means)


def _add_outputs(
    sums: StepOutputs | None, places: list[int], outputs: StepOutputs, *, count: int
) -> StepOutputs:
    """Add the outputs of a stage's steps to the rows `places` of the `sums` of `count` clients."""
    tensors, tree_spec = trees.split(outputs)
    stage_sums = [_to_floating(tensor).sum(1) for tensor in tensors]
    if sums is None:
        sums = tree_spec.fill([total.new_zeros(count, *total.shape[1:]) for total in stage_sums])
    totals, sums_spec = trees.split(sums)
    _check_no_difference(
        [total[: len(places)] for total in totals], sums_spec, stage_sums, tree_spec
    )

    index = rows.as_index(places, totals[0].device)
    pairs = zip(totals, stage_sums, strict=True)
    return sums_spec.fill([total.index_add(0, index.to(total.device), new) for total, new in pairs])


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


def _check_no_difference(
    old_tensors: list[Tensor], old_spec: TreeSpec, new_tensors: list[Tensor], new_spec: TreeSpec
) -> None:
    """Refuse a change of structure: one stack holds clients after unequal numbers of steps."""
    difference = compare.tree_spec_difference(old_spec, new_spec, "result")
    if not difference:
        difference = compare.tensor_difference(old_tensors, new_tensors, old_spec, "result")
    if difference:
        raise Unsupported(f"after a step of some clients, {difference}.")
