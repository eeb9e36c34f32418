"""The work of a federated round: the clients' local training."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._clients.gradients import Outputs
from diffparams._loops import inner
from diffparams._loops.inner import Carry, Learner, Schedule
from diffparams._loops.reverse import Reverse
from diffparams._map.executor import Chunk, Route, Work
from diffparams._map.job import Demand, Job
from diffparams._map.stages import Stages
from diffparams._model import compare, sharing, trees
from diffparams._model.batches import checks, rows
from diffparams._model.gradient import Objective, evaluate
from diffparams._model.vectorise import vmapped
from diffparams._torch import engine
from diffparams._utils import scope
from diffparams._utils.numerics import is_differentiable
from diffparams.updaters._sgd import SGD


def demand(job: Job, learner: Learner, schedule: Schedule) -> Demand:
    """What the planner must know of a round."""
    sgd: Any = learner.updater
    plain = type(sgd) is SGD and type(sgd.lr) is float and scope.is_eager()
    if plain := plain and not torch.is_grad_enabled():
        extras = (sgd.momentum, sgd.weight_decay, sgd.maximize, learner.proximal)
        plain = all(isinstance(value, (int, float)) and not value for value in extras)
    unfactored = None if plain else "only plain SGD with no graph can do without the gradients"
    # Other methods count steps from the end, so a loop cannot be cut into stages for them.
    in_stages = type(schedule.method) is Reverse and schedule.steps is None
    in_stages &= not job.objective.taps
    found = Demand(True, unfactored=unfactored, by_step=True, in_stages=in_stages)
    return found._replace(by_programs=schedule.method._by_programs)


def work(learner: Learner, schedule: Schedule, shared: Any, own: Any) -> Work:
    """Gives the clients' last carries, their mean losses and `aux`, and their last taps.

    Their updater starts from a `shared` state or their `own`. A parameter may be `Unformed`, until
    the carry is `formed`.
    """
    return Work(_in_stages, _alone, (learner, schedule, shared), own, checks.TRAINING_STEP)


def _in_stages(
    route: Route, chunk: Chunk, learner: Learner, schedule: Schedule, state: Any
) -> tuple[Carry, Outputs]:
    """Each stage's clients are taken out of the carry, trained together, and put back."""
    carry, batches = inner.start_together(learner, chunk, route.size, state), chunk.batch
    if not isinstance(batches, Stages):
        carry, found = _together(learner, schedule, route, chunk, carry)
        return carry, _summary(found, 1)
    chunk, sums, is_ours = chunk._replace(batch=None, own=None), None, False
    for places, batch in batches:
        some, old = rows.select((chunk, carry), places)
        some = some._replace(batch=batch)
        new, found = _together(learner, schedule, route, some, old, spends=is_ours)
        new, added = formed(new), trees.map_tensors(lambda t: _floating(t).sum(1), found)
        if sums is None:
            sums = trees.map_tensors(lambda t: t.new_zeros(route.size, *t.shape[1:]), added)
        before = rows.select(sums, places)
        _check_alike((old, before), (new, added))
        tensors, tree_spec = trees.split(added)
        added = tree_spec.fill(list(map(torch.add, trees.split(before)[0], tensors)))
        sums = rows.replaced(sums, places, added)
        if is_ours and rows.as_slice(places):
            _overwrite(old, new)
            continue
        carry = rows.replaced(carry, places, new, in_place=is_ours)
        is_ours = scope.is_eager() and not torch.is_grad_enabled()
    steps = rows.as_index(batches.steps, carry.params[0].device)
    return carry, trees.map_tensors(lambda t: t / steps.view(-1, *[1] * (t.ndim - 1)), sums)


def _overwrite(views: Carry, new: Carry) -> None:
    """A new tensor may be its view itself, or another: a state may keep the last weights."""
    targets, sources = trees.split(views)[0], trees.split(new)[0]
    pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0] is not pair[1]]
    copies = sharing.apart((source for _, source in pairs), targets)
    for (target, _), source in zip(pairs, copies, strict=True):
        target.copy_(source)


def _floating(tensor: Tensor) -> Tensor:
    return tensor if is_differentiable(tensor) else tensor.float()


def _check_alike(old: Any, new: Any) -> None:
    """What one stack holds for all clients must have one form after any number of steps."""
    (first, one), (second, other) = trees.split(old), trees.split(new)
    how = compare.tree_spec_difference(one, other, "result")
    if how := how or compare.tensor_difference(first, second, one, "result"):
        raise scope.Unvectorisable(f"after a step of some clients, {how}.")


def _alone(route: Route, chunk: Chunk, learner: Learner, schedule: Schedule, state: Any) -> Any:
    state = state if chunk.own is None else chunk.own
    learner, chunk = learner.using(chunk.updater), chunk._replace(updater=None)
    carry, found = inner.train(
        learner, schedule, route, chunk, inner.start(learner, chunk.model, state)
    )
    return carry, _summary(found if len(found.losses) else _untrained(chunk, learner.objective), 0)


def _together(
    learner: Learner,
    schedule: Schedule,
    route: Route,
    chunk: Chunk,
    carry: Carry,
    *,
    spends: bool = False,
) -> Any:
    """If it `spends` the carry, that may be written to."""
    steps = inner.step_count(chunk.batch, schedule.steps, "batches", axis=1)
    if not steps:
        return carry, vmapped(_untrained, chunk, learner.objective)
    return inner.train(learner, schedule, route, chunk, carry)


def _untrained(chunk: Chunk, objective: Objective) -> Outputs:
    """With no step to take, what the loss gives is reported as that of one."""
    loss, args, has_aux, _ = objective
    inputs = chunk.model, chunk.batch, args + chunk.client_args
    value, aux = evaluate(loss, *inputs, has_aux=bool(has_aux), name="loss")
    return trees.map_tensors(lambda tensor: tensor[None], Outputs(value, aux, {}))


def _summary(found: Outputs, axis: int) -> Outputs:
    losses, aux = trees.map_tensors(lambda tensor: _floating(tensor).mean(axis), found[:2])
    return Outputs(losses, aux, inner.last_step(found.taps, axis))


def formed(carry: Carry) -> Carry:
    """The carry with a tensor for each parameter."""
    params: list[Any] = carry.params
    with engine.without_autocast():
        return carry._replace(params=[p if isinstance(p, Tensor) else p.dense() for p in params])
