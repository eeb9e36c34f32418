"""`maml`: adapt to every task, then score each on its query set."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffparams._clients.backward import Backward
from diffparams._compile import function
from diffparams._compile.background import Compile
from diffparams._loops import inner
from diffparams._loops.inner import Adapted, Carry, Learner, Schedule
from diffparams._loops.loop import Method
from diffparams._loops.reverse import Reverse
from diffparams._loops.unroll import DEFAULT_METHOD
from diffparams._map import executor, jobs, whole
from diffparams._map import old_ranks as ranks
from diffparams._map.clients import Clients, paired
from diffparams._map.distributed.collectives import ProcessGroup
from diffparams._map.distributed.joint import joint_if_any
from diffparams._map.executor import Chunk, Route, Work
from diffparams._map.job import Demand, Job, Options
from diffparams._model import trees
from diffparams._model.batches import checks, rows
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import Steps, read_whole
from diffparams._model.gradient import Loss, Objective, evaluate
from diffparams._model.model import Model
from diffparams._model.taps.probe import Records
from diffparams._model.vectorise import vmapped
from diffparams._model.verb import verb
from diffparams._torch import functorch
from diffparams._utils import scope
from diffparams._utils.pytrees import record
from diffparams.updaters._base import Updater
from diffparams.updaters._rule import is_on


@record
class Tasks:
    """The result of `maml`. Every tensor has the tasks along axis 0.

    Attributes:
        losses: Each task's query loss; `losses.mean().backward()` gives the meta-gradient.
        aux: The query loss's second output with `has_aux=True`, else None.
        adapted: The adapted models as one stack, their updater states and their support losses.
            With `backward=True`, its `model` and `state` are None.
        taps: For each name in `taps`, the records of each task's last inner step.
    """

    losses: Tensor
    aux: Any
    adapted: Adapted
    taps: Records = dataclasses.field(default_factory=dict)
    _stacked = ("losses", "aux", "adapted", "taps")


@verb
def maml(
    loss: Loss,
    model: Model | nn.Module,
    updater: Updater,
    support: Any,
    query: Any,
    *,
    args: tuple[Any, ...] = (),
    steps: int | None = None,
    query_loss: Loss | None = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    state: Any = None,
    first_order: bool = False,
    proximal: float | Tensor = 0.0,
    method: Method = DEFAULT_METHOD,
    compile: Compile = False,
    progress: bool = False,
    group: ProcessGroup | None = None,
    client_args: tuple[Any, ...] = (),
    taps: Iterable[str] = (),
    vmap: bool | None = None,
    backward: bool = False,
) -> Tasks:
    """`adapt` a model to each task's support set, and evaluate it on the query set.

    This is the objective of MAML (Finn et al. 2017, arXiv 1703.03400). For one step of SGD, a
    task's loss is `query_loss(w - lr * grad(loss(w, support)), query)`.

    Args:
        loss: `loss(net, batch, *args)`, on one task's batch.
        model: The initial weights that all tasks share, or a `stack` with one model per task.
        updater: Makes new parameters from gradients.
        support: A pytree with the tasks along axis 0; in `per_step`, with time along axis 1.
            Or `steps` or `micro_batches` of such pytrees. For tasks of unequal sizes,
            `clients(...)`, whose items may be any batch that `adapt` takes.
        query: A pytree with the tasks along axis 0, or `clients(...)`.
        args: Further inputs of both losses, which all tasks share.
        steps: As in `adapt`; so are `first_order`, `proximal`, `method` and `compile`.
        query_loss: The loss on the query set; by default `loss`.
        has_aux: Whether the query loss returns `(scalar, aux)`. An `aux` of `loss` is dropped.
        chunk_size: How many tasks to run at a time. Without `backward`, every graph is kept.
        state: The updater's initial state. It has a task axis if the model has.
        progress: Show a progress bar over the tasks, and if all run together, one for each sweep.
        group: A `torch.distributed` process group, each rank of which passes its own tasks.
            `losses` then covers all ranks' tasks, and its backward pass gives every rank the whole
            meta-gradient. The rest covers this rank's.
        client_args: As in `client_grads`, for both losses; so are `taps` and `vmap`.
        backward: Run `losses.mean().backward()` a chunk at a time, so that memory does not grow
            with the number of tasks. The results have no graph, and the adapted models are not
            kept. If the call raises, every `.grad` is as it was.

    Returns:
        A `Tasks`. Its `losses` have the shape `[tasks]`, and its `adapted.losses` the shape
        `[tasks, steps]`.

    Example:
        >>> def loss(net, batch):
        ...     x, y = batch
        ...     return F.mse_loss(net(x), y)
        >>> net, x = nn.Linear(1, 1), torch.randn(25, 10, 1)  # 25 tasks of 10 points
        >>> tasks = dp.maml(loss, net, dp.updaters.SGD(0.01), (x, x.sin()), (-x, -x.sin()))
        >>> tasks.losses.mean().backward()
        >>> tasks.losses.shape, net.weight.grad.shape
        (torch.Size([25]), torch.Size([1, 1]))
    """
    if compile is True and (done := _compiled_whole(locals())):
        return done
    objective = Objective(loss, args, None if has_aux else False, taps)  # type: ignore[arg-type]
    learner, schedule = Learner(objective, updater, first_order, proximal), Schedule(steps, method)
    options = Options(vmap, chunk_size, compile, progress)
    if not isinstance(backward, bool):
        raise TypeError(f"backward must be True or False, not {backward!r}.")
    meta = Backward("maml(backward=True)") if backward else None
    with meta or contextlib.nullcontext(), joint_if_any(group, "maml()", model) as joint:
        if meta:
            meta.check()
        unequal = isinstance(support, Clients) or isinstance(query, Clients)
        support = read_whole(support)
        data = paired(support, query) if unequal else support
        job = jobs.checked(joint, objective, model, data, client_args, options, **_TASKS)
        inner.check(learner, schedule)
        if query_loss is not None:
            checks.check_callable(query_loss, "query_loss", "(net, batch) -> scalar")
        length = steps if unequal else inner.step_count(support, steps, "support", axis=1)
        if not (unequal or (job.is_idle and isinstance(query, (list, tuple)) and not query)):
            _check_scored_once(query)
            checks.axis_length(*trees.split(query), "query", "tasks", expected=job.expected)
            job = job._replace(batches=(support, query))
            if joint is not None:
                joint.own(query)
        shared, own = (None, state) if job.model.batch_shape else (state, None)
        if trees.split(own)[0] and not job.is_idle:
            job = jobs.with_stacked(job, own, "state", "tasks")
        checks.check_devices(model=job.model, updater=updater, query=query, state=state)
        job, learner, query_loss, shared = inner.replicated(
            job, learner, schedule, {"backward": backward}, query_loss=query_loss, state=shared
        )
        if meta:
            given = job, learner, query_loss, shared, own
            job, learner, query_loss, shared, own = map(meta.cut, given)
        judge = Objective(query_loss or job.objective.loss, job.objective.args, has_aux)
        watched = job.expected and job.expected[0] * progress
        lesson = _Lesson(learner, schedule, judge, shared, watched, keeps=not backward)
        if job.is_idle:
            losses = job.templates[0].real.new_zeros(0, 1 if length is None else length)
            aux, records = None, Records()
            trained: Any = (None, None) if meta else inner.of_nobody(learner, job.model, shared)
            adapted = Adapted(trained[0], trained[1], losses)
        else:
            losses, aux, carry, inner_losses, records = _run(job, lesson, own, length, meta)
            trained = (None, None) if carry is None else (carry.model(job.model), carry.state)
            adapted = Adapted(trained[0], trained[1], inner_losses)
        gathered = [] if job.is_idle else [meta.attached(losses) if meta else losses]
        found = ranks.finish(job, len(losses), gathered=gathered, local=(aux, adapted, records))
        if meta:
            return Tasks(meta.finish(found.rows(0)), aux, adapted, records)
    return Tasks(found.rows(0), *found.local)


_TASKS: Any = {"name": "support", "unit": "tasks"}


def _compiled_whole(arguments: dict[str, Any]) -> Tasks | None:
    job = maml, arguments, ("support", "query", "client_args"), checks.TRAINING_STEP
    return whole.for_each(*job) or (whole.call(*job) if arguments["steps"] in (None, 1) else None)


class _Lesson(NamedTuple):
    """What all tasks have in common. A chunk of so many as are `watched` shows its sweeps."""

    learner: Learner
    schedule: Schedule
    judge: Objective
    state: Any
    watched: int | None
    keeps: bool
    """Whether the adapted models are among the results."""


class _Scored(NamedTuple):
    losses: Tensor
    aux: Any
    carry: Carry | None
    inner_losses: Tensor
    taps: Records


def _run(job: Job, lesson: _Lesson, own: Any, steps: int | None, meta: Backward | None) -> _Scored:
    options, method = job.options, lesson.schedule.method
    watched = options.progress or torch.is_anomaly_enabled() or type(method) is not Reverse
    by_step = watched or (options.compile and steps != 1)
    graphs = (steps or 1) + 1 if meta else None
    demand = Demand(True, True, "maml needs the gradients", by_step, graphs=graphs)
    alone = None if watched or meta or job.joint else steps
    demand = demand._replace(alone=alone, by_programs=method._by_programs)
    together = _adapt_and_score if by_step else _together
    work = Work(together, _adapt_and_score, (lesson,), own, checks.TRAINING_STEP)
    with scope.Scope(trains=True):
        parts = executor.run(job._replace(demand=demand), work)
        return rows.in_order(list(meta.through(job, parts) if meta else parts), "result")


def _together(route: Route, chunk: Chunk, lesson: _Lesson) -> _Scored:
    """Everything runs inside one `vmap`, in which the first weights stay shared."""
    return vmapped(lambda own: _adapt_and_score(Route(False), own, lesson), chunk)


def _adapt_and_score(route: Route, chunk: Chunk, lesson: _Lesson) -> _Scored:
    """For one task; or on a vectorised route, for a stack of them, with `vmap` inside each step."""
    (support, query), (learner, schedule, judge, state, watched, keeps) = chunk.batch, lesson
    schedule = schedule._replace(progress=0 < (watched or 0) <= route.size)
    _check_scored_once(query)
    _check_uncut(chunk.model, learner, schedule, support, int(route.vectorised))
    if route.vectorised:
        carry = inner.start_together(learner, chunk, route.size, state)
    else:
        carry = inner.start(learner, chunk.model, state if chunk.own is None else chunk.own)
    carry, found = inner.train(learner, schedule, route, chunk._replace(batch=support), carry)
    adapted = Chunk(carry.model(chunk.model), query, chunk.client_args, None)
    score: Any = (vmapped, _score) if route.vectorised else (_score,)
    if route.compile_steps:
        score = (functools.partial(function.call, name=checks.TRAINING_STEP), *score)
    taps = inner.last_step(found.taps, int(route.vectorised))
    losses, aux = score[0](*score[1:], adapted, judge)
    kept = route.vectorised or any(map(operator.is_, carry.params, chunk.model.params.values()))
    carry = carry.apart(chunk.model) if kept and keeps and not route.compile_steps else carry
    return _Scored(losses, aux, carry if keeps else None, found.losses, taps)


def _score(chunk: Chunk, judge: Objective) -> tuple[Tensor, Any]:
    inputs = chunk.model, chunk.batch, judge.args + chunk.client_args
    return evaluate(judge.loss, *inputs, has_aux=bool(judge.has_aux), name="The query loss")


def _check_scored_once(query: Any) -> None:
    if isinstance(query, PerStep | Steps):
        raise TypeError(
            "query is scored once, after the last step, so it cannot be per_step() or steps()."
        )


def _check_uncut(
    model: Model, learner: Learner, schedule: Schedule, support: Any, axis: int
) -> None:
    """The proximal term is a second path from the initial weights, which no method cuts."""
    steps, method = inner.step_count(support, schedule.steps, "support", axis=axis), schedule.method
    cut = steps and method._cuts_start(steps) and not is_on(learner.proximal)
    if cut and torch.is_grad_enabled() and any(map(functorch.needs_grad, model.params.values())):
        raise ValueError(
            f"With {method} and {steps} steps, the initial weights would get no gradient. Pass "
            "proximal=, or detach(model) to learn the updater alone."
        )
