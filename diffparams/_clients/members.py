"""`adapt` of a stack: every member trains as a round's client does, and nothing is averaged."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from diffparams._clients.client_updaters import dealt_out, expect_updaters, sort_updaters
from diffparams._clients.local_training import Trained, describe_steps, run_client, run_stack
from diffparams._clients.tasks import needs_vmap_inside, with_equal_steps
from diffparams._loops.methods.forward import Forward
from diffparams._loops.methods.implicit import Implicit
from diffparams._loops.training import History, InnerLoop, alike, last_step, model_and_state
from diffparams._map import (
    NO_CLIENTS,
    ClientInputs,
    Job,
    Options,
    Purpose,
    check_job,
    expand_shared,
    expect_count,
    make_plan,
    map_clients,
    memory,
    ranks,
)
from diffparams._map.ranks import Gathered, JointCall, Local
from diffparams._model import sharing, trees
from diffparams._model.batches import rows
from diffparams._model.batches.steps import read_whole
from diffparams._model.model import Model
from diffparams._model.taps.probe import Records
from diffparams._utils.pytrees import PyTree


class MembersRequest(NamedTuple):
    """What all members share: the settings, and the updater's state if there is one for all."""

    inner_loop: InnerLoop
    state: PyTree


class AdaptedFields(NamedTuple):
    """The fields of `Adapted`, with what becomes of each on several ranks."""

    losses: Gathered[torch.Tensor]
    model: Local[Model]
    state: Local[PyTree]
    aux: PyTree = None
    taps: Records | None = None
    history: Local[History | None] = None


def make_job(
    call: JointCall | None,
    inner_loop: InnerLoop,
    model: Model,
    batches: PyTree,
    state: PyTree,
    *,
    client_args: tuple[PyTree, ...],
    chunk_size: int | None,
    vmap: bool | None,
) -> tuple[Job, MembersRequest]:
    """Check the arguments of `adapt`, whose model or updater is a stack."""
    inner_loop, shared_state, extras = sort_updaters(inner_loop, model, state)
    # A rank may have no members, which its batches show only when they have the member axis.
    (batches,) = expand_shared((read_whole(batches),), model, extras.updater)
    job = Job(
        purpose=Purpose.TRAIN,
        objective=inner_loop.objective,
        model=model,
        batches=ranks.local_clients(call, batches),
        client_args=client_args,
        options=Options(
            vmap=vmap,
            chunk_size=chunk_size,
            compile=inner_loop.compile,
            progress=inner_loop.progress,
        ),
        extras=extras,
    )
    if extras.updater is not None and not model.batch_shape and job.batches is not NO_CLIENTS:
        job = expect_count(job, len(extras.updater), "the updater")
    try:
        job = check_job(job, name="batch", unit="members")
        job = expect_updaters(job, inner_loop, shared_state, "members")
    except ValueError as error:
        if str(error).startswith("batch"):
            error.args = (f"{error} To give all members the same batch, pass shared(batch).",)
        raise
    inner_loop = inner_loop._replace(objective=job.objective, compile=False, progress=False)
    job = describe_steps(job, inner_loop, shared_state, "batch", in_stages=False)
    return _place_vmap(job, inner_loop), MembersRequest(inner_loop, shared_state)


def _place_vmap(job: Job, inner_loop: InnerLoop) -> Job:
    """Put `vmap` around the whole loop, not inside each step, where that is right or quicker."""
    options = job.options
    if not torch.is_grad_enabled():
        # Only a stack can step in place.
        return job
    if not isinstance(inner_loop.method, Forward | Implicit):
        vmap_inside = options.compile or needs_vmap_inside(inner_loop, options)
        return job._replace(steps=job.steps._replace(vmap_inside=vmap_inside))

    # These would mix the members of one loop. `Implicit` judges convergence by one norm. `Forward`
    # carries each member's tangents through all the others, and gets NaN from one that diverges.
    if options.vmap is False or (options.compile and not options.vmap):
        return job._replace(options=options._replace(vmap=False))
    return job._replace(
        options=options._replace(compile=False), steps=job.steps._replace(vmap_inside=False)
    )


def train_members(job: Job, request: MembersRequest) -> AdaptedFields:
    """Train the members of `job`, a chunk at a time."""
    if job.client_count is not None:
        memory.check_fits(job.client_count, job.templates, "models", "Train fewer at a time.")
    job, inner_loop = dealt_out(job, request.inner_loop)

    def run_chunk(
        clients: ClientInputs, inner_loop: InnerLoop, state: PyTree, *, count: int, **options: Any
    ) -> Trained:
        # If all members train together, the bar over them says nothing until the end.
        shows_steps = job.options.progress and count >= (job.client_count or 0)
        inner_loop = inner_loop._replace(progress=shows_steps)
        return run_stack(clients, inner_loop, state, count=count, **options)

    args = (inner_loop, request.state)
    chunks = map_clients(run_client, make_plan(job), job, args=args, stacked_fn=run_chunk)
    chunks = with_equal_steps(chunks, lambda trained: trained.outputs.losses, "member")
    parts = [(chunk.positions, chunk.rows) for chunk in chunks]
    trained: Trained = rows.in_order(alike(parts, job.model), "result")
    state = trained.state.unshared(job.model)
    state = state._replace(updater_state=trees.map_tensors(sharing.writable, state.updater_state))
    model, updater_state = model_and_state(state, job.model, len(trained.outputs.losses))
    return AdaptedFields(
        losses=trained.outputs.losses,
        model=model,
        state=updater_state,
        aux=trained.outputs.aux,
        taps=last_step(trained.outputs.taps, axis=1),
        history=trained.outputs.history,
    )
