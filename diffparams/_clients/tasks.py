"""What `maml` does for each task: some steps on the support set, and then the query loss."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._clients.client_updaters import train_inputs
from diffparams._compile.function import compiled
from diffparams._loops import training
from diffparams._loops.method import Reverse
from diffparams._loops.training import History, InnerLoop, TrainInputs, TrainState
from diffparams._map import Chunk, ClientInputs, Options
from diffparams._map.factor_plan import FactorPlan
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import Steps
from diffparams._model.gradient import Loss, Objective, evaluate
from diffparams._model.model import bases_of, params_of
from diffparams._model.taps.probe import Records
from diffparams._model.vectorise import vmapped
from diffparams._torch import functorch
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._hypers import is_on


class TaskSettings(NamedTuple):
    """What all tasks of a call share.

    Attributes:
        query_loss: The loss on the query set, or None for that of the inner loop.
        state: The updater's initial state, unless each task has one among its `extras`.
        backward: Whether each chunk is differentiated at once, and its adapted models dropped.
        show_sweeps_from: A chunk of at least this many tasks shows a progress bar for each sweep.
    """

    inner_loop: InnerLoop
    query_loss: Loss | None
    query_has_aux: bool
    state: PyTree
    backward: bool
    show_sweeps_from: int | None = None

    def inner_loop_for(
        self, count: int, factors: FactorPlan | None, *, compile_steps: bool
    ) -> InnerLoop:
        """Return the inner loop of a chunk of `count` tasks."""
        progress = self.show_sweeps_from is not None and count >= self.show_sweeps_from
        return self.inner_loop._replace(compile=compile_steps, progress=progress, factors=factors)

    def query_objective(self) -> Objective:
        """Return the query loss with its arguments."""
        support = self.inner_loop.objective
        loss = support.loss if self.query_loss is None else self.query_loss
        return Objective(loss, args=support.args, has_aux=self.query_has_aux)


class TaskResult(NamedTuple):
    """What one task gives; or several, stacked.

    Attributes:
        losses: The query loss.
        state: The state after the last step, unless it is dropped.
        support_losses: The loss before each step.
        taps: The records of the last step.
    """

    losses: Tensor
    aux: PyTree
    state: TrainState | None
    support_losses: Tensor
    taps: Records
    history: History | None = None


def adapt_and_score(
    task: ClientInputs,
    settings: TaskSettings,
    *,
    factors: FactorPlan | None = None,
    compile_steps: bool = False,
) -> TaskResult:
    """Train on one task's support set, and score the result on its query set."""
    support, query = task.batch
    inner_loop = settings.inner_loop_for(1, factors, compile_steps=compile_steps)
    inputs = train_inputs(task, support)
    check_scored_once(query)
    _check_start_gets_gradient(inner_loop, inputs, time_axis=0)

    updater_state = settings.state if task.extras.state is None else task.extras.state
    state = training.initial_state(inner_loop, inputs, updater_state)
    state, outputs = training.train(inner_loop, inputs, state)

    adapted = ClientInputs(state.to_model(task.model), query, task.client_args)
    if compile_steps:
        name = checks.TRAINING_STEP
        loss, aux = compiled(_score, adapted, settings.query_objective(), name=name)
    else:
        loss, aux = _score(adapted, settings.query_objective())

    # A parameter that took no step is still the module's tensor, or if recorded a view of it.
    is_same = any(map(operator.is_, state.params, bases_of(task.model)))
    if not settings.backward and (is_same or inner_loop.recorder is not None):
        state = state.unshared(task.model)
    return TaskResult(
        losses=loss,
        aux=aux,
        state=None if settings.backward else state,
        support_losses=outputs.losses,
        taps=training.last_step(outputs.taps, axis=0),
        history=outputs.history,
    )


def adapt_and_score_stack(
    tasks: ClientInputs,
    settings: TaskSettings,
    *,
    count: int,
    factored: bool,
    factors: FactorPlan | None,
    compile_steps: bool,
) -> TaskResult:
    """Do as `adapt_and_score` does for `count` stacked tasks, with `vmap` inside each step."""
    support, query = tasks.batch
    inner_loop = settings.inner_loop_for(count, factors, compile_steps=compile_steps)
    inputs = train_inputs(tasks, support)
    check_scored_once(query)
    _check_start_gets_gradient(inner_loop, inputs, time_axis=1)

    state = training.initial_states(
        inner_loop, inputs, count, shared_state=settings.state, client_states=tasks.extras.state
    )
    state, outputs = training.train(inner_loop, inputs, state, vectorised=True, factored=factored)

    adapted = ClientInputs(state.to_model(tasks.model), query, tasks.client_args)
    if compile_steps:
        name = checks.TRAINING_STEP
        losses, aux = compiled(vmapped, _score, adapted, settings.query_objective(), name=name)
    else:
        losses, aux = vmapped(_score, adapted, settings.query_objective())
    return TaskResult(
        losses=losses,
        aux=aux,
        state=None if settings.backward else state.unshared(tasks.model),
        support_losses=outputs.losses,
        taps=training.last_step(outputs.taps, axis=1),
        history=outputs.history,
    )


def needs_vmap_inside(inner_loop: InnerLoop, options: Options) -> bool:
    """Return whether the loop over the steps must see plain tensors, and so stay outside `vmap`."""
    if type(inner_loop.method) is not Reverse or inner_loop.recorder is not None:
        return True
    return options.progress or torch.is_anomaly_enabled()


def check_scored_once(query: PyTree) -> None:
    """Refuse a query set that is marked as a sequence of steps."""
    if isinstance(query, PerStep | Steps):
        raise TypeError(
            "query is scored once, after the last step, so it cannot be per_step() or steps()."
        )


def with_equal_steps(
    chunks: Iterable[Chunk], losses_of: Callable[[PyTree], Tensor], unit: str
) -> Iterator[Chunk]:
    """Pass the chunks on, unless their clients have taken unequal numbers of steps.

    Args:
        losses_of: Returns the losses `[clients, steps]` among a chunk's rows.
        unit: What the error calls a client.
    """
    expected = None
    for chunk in chunks:
        _, steps = losses_of(chunk.rows).shape
        if expected not in (None, steps):
            raise ValueError(
                f"{unit.capitalize()} {chunk.positions[0]} takes {steps} steps and another takes "
                f"{expected}, but the steps' losses have the shape [{unit}s, steps]. Pass "
                "steps(source, length=n), or use federated_round() with keep_clients=True."
            )
        expected = steps
        yield chunk


def _score(task: ClientInputs, objective: Objective) -> tuple[Tensor, PyTree]:
    # The query loss may take a gradient of its own, as the support loss may, even under `no_grad`.
    with torch.enable_grad():
        loss_and_aux = evaluate(
            objective.loss,
            task.model,
            task.batch,
            objective.args + task.client_args,
            has_aux=bool(objective.has_aux),
            name="The query loss",
        )
    if torch.is_grad_enabled():
        return loss_and_aux
    return trees.map_tensors(functorch.without_graph, loss_and_aux)


def _check_start_gets_gradient(
    inner_loop: InnerLoop, inputs: TrainInputs, *, time_axis: int
) -> None:
    """Refuse a method that cuts off the initial weights, if those need a gradient."""
    steps = training.count_inner_steps(inputs.batch, inner_loop.steps, "support", axis=time_axis)
    if steps == 0 or not inner_loop.method._cuts_start(steps):
        return
    if is_on(inner_loop.proximal):
        # The proximal term is a second path from the initial weights, which no method cuts.
        return
    if torch.is_grad_enabled() and any(map(functorch.needs_grad, params_of(inputs.model))):
        raise ValueError(
            f"With {inner_loop.method} and {steps} steps, the initial weights would get no "
            "gradient. Pass proximal=, or detach(model) to learn the updater alone."
        )
