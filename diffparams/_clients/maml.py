"""`maml`: adapt to every task, then score each on its query set."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple, cast

from torch import Tensor, nn

from diffparams._clients.backward import ChunkedBackward, backward_from, check_can_fill_grads
from diffparams._clients.client_updaters import (
    dealt_out,
    expect_updaters,
    sort_updaters,
    with_stand_in,
)
from diffparams._clients.tasks import (
    TaskResult,
    TaskSettings,
    adapt_and_score,
    adapt_and_score_stack,
    check_scored_once,
    needs_vmap_inside,
    with_equal_steps,
)
from diffparams._compile.background import Compile
from diffparams._loops.method import DEFAULT_METHOD, Method, Reverse
from diffparams._loops.training import (
    Adapted,
    History,
    InnerLoop,
    alike,
    count_inner_steps,
    described,
    model_and_state,
    new_recorder,
    when_read,
)
from diffparams._map import (
    NO_CLIENTS,
    ClientFunction,
    InnerSteps,
    Job,
    Options,
    Purpose,
    check_job,
    collect,
    expand_shared,
    make_plan,
    map_clients,
    native,
    ranks,
)
from diffparams._map.clients import Clients, paired
from diffparams._map.ranks import Gathered, Local, ProcessGroup
from diffparams._model import tensor_models, trees
from diffparams._model.batches import checks
from diffparams._model.batches.rows import in_order
from diffparams._model.batches.steps import read_whole
from diffparams._model.gradient import Loss, Objective
from diffparams._model.model import Model, functional
from diffparams._model.result import ClientResult
from diffparams._model.selection import Only, narrowed, widened
from diffparams._model.taps.names import check_names
from diffparams._model.taps.probe import Records
from diffparams._model.verb import verb
from diffparams._utils.call_context import CallContext
from diffparams._utils.pytrees import PyTree, record
from diffparams.updaters._base import Updater

_WITH_BACKWARD = "maml(backward=True)"


@record
class Tasks(ClientResult):
    """The result of `maml`. Every tensor has the tasks along axis 0.

    Attributes:
        losses: Each task's query loss; `losses.mean().backward()` gives the meta-gradient.
        aux: The query loss's second output with `has_aux=True`, else None.
        adapted: The adapted models as one stack, their updater states and their support losses.
            With `backward=True`, its `model` and `state` are None.
        taps: For each name in `taps`, the records of each task's last inner step.
    """

    losses: Tensor
    aux: PyTree
    adapted: Adapted
    taps: Records = dataclasses.field(default_factory=dict)


class _TaskFields(NamedTuple):
    """The fields of `Tasks`, with what becomes of each on several ranks."""

    losses: Gathered[Tensor]
    adapted: Local[Adapted]
    aux: PyTree = None
    taps: Records | None = None
    history: Local[History | None] = None


@verb
def maml(
    loss: Loss,
    model: Model | nn.Module | PyTree,
    updater: Updater | Model,
    support: PyTree,
    query: PyTree,
    *,
    args: tuple[PyTree, ...] = (),
    steps: int | None = None,
    query_loss: Loss | None = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    state: PyTree = None,
    first_order: bool = False,
    proximal: float | Tensor = 0.0,
    method: Method = DEFAULT_METHOD,
    compile: Compile = False,
    progress: bool = False,
    group: ProcessGroup | None = None,
    client_args: tuple[PyTree, ...] = (),
    taps: Iterable[str] = (),
    vmap: bool | None = None,
    backward: bool = False,
    only: Only = None,
    record: bool = False,
) -> Tasks:
    """`adapt` a model to each task's support set, and evaluate it on the query set.

    This is the objective of MAML (Finn et al. 2017, arXiv 1703.03400). For one step of SGD, a
    task's loss is `query_loss(w - lr * grad(loss(w, support)), query)`.

    Args:
        loss: `loss(net, batch, *args)`, on one task's batch.
        model: The initial weights that all tasks share, or a `stack` with one model per task.
            As in `adapt`, it may be a tensor or a pytree, which is never a stack.
        updater: Makes new parameters from gradients. A `stack` of them gives each task its own.
        support: A pytree with the tasks along axis 0; in `per_step`, with time along axis 1.
            Or `steps` or `micro_batches` of such pytrees. For tasks of unequal sizes,
            `clients(...)`, whose items may be any batch that `adapt` takes.
        query: A pytree with the tasks along axis 0, or `clients(...)`.
        args: Further inputs of both losses, which all tasks share.
        steps: As in `adapt`; so are `first_order`, `proximal`, `method` and `compile`.
        query_loss: The loss on the query set; by default `loss`.
        has_aux: Whether the query loss returns `(scalar, aux)`. An `aux` of `loss` is dropped.
        chunk_size: How many tasks to run at a time. Without `backward`, every graph is kept.
        state: The updater's initial state: one for all tasks, or a stack.
        progress: Show a progress bar over the tasks, and if all run together, one for each sweep.
        group: A `torch.distributed` process group, each rank of which passes its own tasks.
            `losses` then covers all ranks' tasks, and its backward pass gives every rank the whole
            meta-gradient. The rest covers this rank's.
        client_args: As in `client_grads`, for both losses; so are `taps` and `vmap`.
        backward: Run `losses.mean().backward()` a chunk at a time, so that memory does not grow
            with the number of tasks. The results have no graph, and the adapted models are not
            kept. If the call raises, every `.grad` is as it was.
        only: As in `adapt`. All tasks share the other parameters, which get the meta-gradient too.
        record: As in `adapt`. The norms are in `.adapted.record`, with the shape `[tasks, steps]`.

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
    with ranks.join(group, "maml()", model) as call, CallContext(trains=True):
        whole = tensor_models.as_model(model)
        job, settings = describe_job(
            loss,
            narrowed(whole, only),
            updater,
            ranks.local_clients(call, support),
            ranks.local_clients(call, query),
            args=args,
            steps=steps,
            query_loss=query_loss,
            has_aux=has_aux,
            chunk_size=chunk_size,
            state=state,
            first_order=first_order,
            proximal=proximal,
            method=method,
            compile=compile,
            progress=progress,
            group=group,
            client_args=client_args,
            taps=taps,
            vmap=vmap,
            backward=backward,
            record=record,
        )
        if backward:
            check_can_fill_grads(_WITH_BACKWARD)
        rows = None
        if native.is_candidate(job):
            rows = _run_natively(job, settings, trace=False)
        if rows is None:
            job, settings = check_tasks(job, settings)
        if rows is None and backward and native.is_candidate(job):
            # Both passes are then one program, which `map_clients` cannot ask for.
            if make_plan(job).is_native:
                rows = _run_natively(job, settings, trace=True)
            job = job._replace(allows_native=False)
        if rows is not None:
            return _as_tasks(_as_fields(rows, job.model), whole)

        chunked = None
        if backward:
            chunked = ChunkedBackward(_WITH_BACKWARD, call)
        run = functools.partial(_run, chunked=chunked)
        result = ranks.over_ranks(call, run, _TaskFields)(job, settings)
        if chunked is not None:
            result = result._replace(losses=chunked.finish(result.losses))
    recorder = settings.inner_loop.recorder
    if recorder is not None:
        scale = 1.0 if chunked is None else chunked.correction(len(result.losses))
        recorded = recorder.finish(result.history, list(job.model.params), scale=scale)
        result = result._replace(adapted=dataclasses.replace(result.adapted, record=recorded))
    return _as_tasks(result, whole)


def describe_job(
    loss: Loss,
    model: Model | nn.Module,
    updater: Updater | Model,
    support: PyTree,
    query: PyTree,
    *,
    args: tuple[PyTree, ...],
    steps: int | None,
    query_loss: Loss | None,
    has_aux: bool,
    chunk_size: int | None,
    state: PyTree,
    first_order: bool,
    proximal: float | Tensor,
    method: Method,
    compile: Compile,
    progress: bool,
    group: ProcessGroup | None,
    client_args: tuple[PyTree, ...],
    taps: Iterable[str],
    vmap: bool | None,
    backward: bool,
    record: bool,
) -> tuple[Job, TaskSettings]:
    """Return the job of `maml` with these arguments, and its settings, both not yet checked."""
    if not isinstance(backward, bool):
        raise TypeError(f"backward must be True or False, not {backward!r}.")
    model = functional(model)
    checks.check_loss(loss, model)
    loss = tensor_models.loss_of(model, loss)
    if query_loss is not None:
        checks.check_callable(query_loss, "query_loss", "(net, batch) -> scalar")
        query_loss = tensor_models.loss_of(model, query_loss)
    # If the query loss has an `aux`, the support loss may be the same function, and have one too.
    # None accepts a loss of either kind.
    support_has_aux = None if has_aux else False
    objective = Objective(loss, args=args, has_aux=support_has_aux, taps=check_names(taps, "taps"))
    inner_loop = InnerLoop(
        objective=objective,
        updater=cast(Updater, updater),
        steps=steps,
        first_order=first_order,
        proximal=proximal,
        method=method,
        recorder=new_recorder(record),
    )
    inner_loop, shared_state, extras = sort_updaters(inner_loop, model, state)
    is_plain = type(method) is Reverse and group is None and not record

    job = Job(
        purpose=Purpose.ADAPT_AND_SCORE,
        objective=objective,
        model=model,
        batches=(support, query),
        client_args=client_args,
        options=Options(
            vmap=vmap,
            chunk_size=chunk_size,
            compile=checks.check_compile(compile),
            progress=progress,
        ),
        extras=extras,
        allows_native=is_plain and extras.updater is None,
    )
    settings = TaskSettings(
        inner_loop=inner_loop,
        query_loss=query_loss,
        query_has_aux=has_aux,
        state=shared_state,
        backward=backward,
    )
    return job, settings


def check_tasks(job: Job, settings: TaskSettings) -> tuple[Job, TaskSettings]:
    """Check what `describe_job` has returned, and add what the planner must know of the steps."""
    support, query = job.batches
    support, query = expand_shared(
        (read_whole(support), query), job.model, job.extras, job.client_args
    )
    has_unequal_tasks = isinstance(support, Clients) or isinstance(query, Clients)
    batches = support
    if has_unequal_tasks and support is not NO_CLIENTS:
        batches = paired(support, query)
    job = check_job(job._replace(batches=batches), name="support", unit="tasks")

    inner_loop = settings.inner_loop._replace(objective=job.objective)
    length = inner_loop.steps
    if not has_unequal_tasks and not (support is NO_CLIENTS and query is NO_CLIENTS):
        length = count_inner_steps(support, inner_loop.steps, "support", axis=1)
        check_scored_once(query)
        checks.axis_length(*trees.split(query), "query", "tasks", expected=job.expected)
        job = job._replace(batches=(support, query))
    job = expect_updaters(job, inner_loop, settings.state, "tasks")
    checks.check_devices(model=job.model, query=query)

    steps = InnerSteps(length, vmap_inside=_vmaps_each_step(job, settings, length))
    states = (settings.state, job.extras.state)
    job = job._replace(steps=described(steps, with_stand_in(inner_loop), job.model, states))
    if settings.backward:
        # Each step has a graph, and so has the query loss.
        job = job._replace(graphs_per_chunk=(length or 1) + 1)
    return job, settings._replace(inner_loop=inner_loop)


def _vmaps_each_step(job: Job, settings: TaskSettings, length: int | None) -> bool:
    """Return whether the loop over the steps must stay outside `vmap` and the compiler.

    Otherwise all of a task runs inside one `vmap`, in which the initial weights stay shared.
    """
    if needs_vmap_inside(settings.inner_loop, job.options):
        return True
    return job.options.compile and length != 1


def _run_natively(job: Job, settings: TaskSettings, *, trace: bool) -> TaskResult | None:
    """Return the rows from a native loop, after any backward pass; or None if none can run."""
    function = ClientFunction(adapt_and_score, args=(settings,))
    result = native.rerun(function, job, trace=trace, backward=settings.backward)
    if result is None or not settings.backward:
        return result
    backward_from(result.inputs, result.grads)
    # An `aux` may be one of the inputs itself.
    aux = trees.map_tensors(Tensor.detach, result.result.aux)
    return result.result._replace(aux=aux)


def _run(job: Job, settings: TaskSettings, *, chunked: ChunkedBackward | None) -> _TaskFields:
    job, inner_loop = dealt_out(job, settings.inner_loop)
    settings = settings._replace(inner_loop=inner_loop)
    if job.options.progress:
        settings = settings._replace(show_sweeps_from=job.client_count)
    prologue = None
    if chunked is not None:
        settings = chunked.cut(settings)
        prologue = chunked.cut
    chunks = map_clients(
        adapt_and_score,
        make_plan(job),
        job,
        args=(settings,),
        stacked_fn=adapt_and_score_stack,
        prologue=prologue,
    )
    chunks = with_equal_steps(chunks, lambda result: result.support_losses, "task")
    if chunked is None:
        parts = [(chunk.positions, chunk.rows) for chunk in chunks]
        return _as_fields(in_order(alike(parts, job.model), "result"), job.model)
    rows = collect(chunked.differentiate(chunks, job.client_count))
    return _as_fields(rows._replace(losses=chunked.attach(rows.losses)), job.model)


def _as_fields(rows: TaskResult, initial: Model) -> _TaskFields:
    model: PyTree = None
    updater_state = None
    if rows.state is not None:
        model, updater_state = model_and_state(rows.state, initial, len(rows.losses))
    adapted = Adapted(model=model, state=updater_state, losses=rows.support_losses)
    return _TaskFields(
        losses=rows.losses, adapted=adapted, aux=rows.aux, taps=rows.taps, history=rows.history
    )


def _as_tasks(result: _TaskFields, whole: Model) -> Tasks:
    adapted = result.adapted
    if adapted is not None and adapted.model is not None:
        model = tensor_models.as_given(widened(adapted.model, whole))
        adapted = dataclasses.replace(adapted, model=model, state=when_read(adapted.state))
    return Tasks(losses=result.losses, aux=result.aux, adapted=adapted, taps=result.taps or {})
