"""Train every client of a round, and add up what they send."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._clients import average, weighting
from diffparams._clients.average import Average, Server, Sums
from diffparams._clients.client_updaters import dealt_out
from diffparams._clients.local_training import Trained, train_client, train_stack
from diffparams._clients.nonfinite_policy import Reduced, reduce_finite
from diffparams._clients.transforms import Transform
from diffparams._clients.weighted_sum import as_column
from diffparams._loops.training import (
    InnerLoop,
    StepOutputs,
    TrainState,
    alike,
    formed_state,
    model_and_state,
)
from diffparams._map import Job, make_plan, map_clients, memory
from diffparams._map.ranks import Gathered, Local, Summed
from diffparams._model.batches import rows
from diffparams._model.batches.rows import Part
from diffparams._model.model import Model, spec_and_tensors
from diffparams._model.taps.probe import Records
from diffparams._utils.call_context import CallContext
from diffparams._utils.pytrees import PyTree


class RoundRequest(NamedTuple):
    """The checked options of `federated_round`.

    Attributes:
        state: The updater's initial state, if there is one for all clients.
        local: The names of the tensors that stay with the clients.
        origins: As in `Server`.
    """

    inner_loop: InnerLoop
    state: PyTree
    keep_clients: bool
    local: tuple[str, ...]
    transform: Transform | None
    clip: float | Tensor | None
    nonfinite: str
    weights: Local[Tensor | None]
    origins: Local[Mapping[int, Tensor]]


class RoundResult(NamedTuple):
    """The `sums` from which the mean is taken, and the fields of `Round` that are per client."""

    sums: Summed[Sums]
    losses: Gathered[Tensor]
    norms: Gathered[Tensor]
    dropped: Gathered[Tensor]
    clients: Local[Model | None]
    state: Local[PyTree]
    local: Local[dict[str, Tensor] | None]
    aux: PyTree = None
    kept: PyTree = None
    taps: Records | None = None


class _RoundRows(NamedTuple):
    """What is left of some clients after they have been added up."""

    outputs: StepOutputs
    norms: Tensor
    finite: Tensor
    kept: PyTree
    local: dict[str, Tensor]
    state: TrainState | None


def run_round(job: Job, request: RoundRequest) -> RoundResult:
    """Train the clients of `job`, and add up their changes a chunk at a time."""
    if request.keep_clients and job.client_count is not None:
        memory.check_fits(job.client_count, job.templates, "models", "Leave keep_clients out.")
    job, inner_loop = dealt_out(job, request.inner_loop)
    request = request._replace(inner_loop=inner_loop)
    server = _make_server(job, request)
    with CallContext(trains=True):
        reduced = reduce_finite(
            functools.partial(_train_and_add, request=request, server=server),
            job,
            request.weights,
            has_zero_weights=server.has_zero_weights,
            drop_nonfinite=server.drop_nonfinite,
            what="trained model",
        )
    result: _RoundRows = rows.in_order(alike(reduced.parts, job.model), "result")

    if server.drop_nonfinite:
        dropped = ~result.finite
    else:
        dropped = torch.zeros_like(result.finite)
    weights = request.weights
    if weights is None:
        weights = weighting.ones(len(dropped), job.templates)
    clients = None
    updater_state = None
    if result.state is not None:
        clients, updater_state = model_and_state(result.state, job.model, len(dropped))
        updater_state = formed_state(updater_state)
    return RoundResult(
        sums=average.to_sums(reduced.totals, weights.masked_fill(dropped, 0).sum()),
        losses=result.outputs.losses,
        norms=result.norms,
        dropped=dropped,
        clients=clients,
        state=updater_state,
        local=_restore_failed(result.local, result.finite, job.model) or None,
        aux=result.outputs.aux,
        kept=result.kept,
        taps=result.outputs.taps,
    )


def _make_server(job: Job, request: RoundRequest) -> Server:
    clip = None
    if request.clip is not None:
        clip = weighting.as_tensor(request.clip, job.templates)
    return Server(
        weights=request.weights,
        local=request.local,
        origins=request.origins,
        transform=request.transform,
        clip=clip,
        has_zero_weights=weighting.may_be_zero(request.weights),
        drop_nonfinite=request.nonfinite == "drop",
    )


def _train_and_add(job: Job, request: RoundRequest, server: Server) -> Reduced[average.TotalKey]:
    running = Average(job, server)
    args = (request.inner_loop, request.state)
    plan = make_plan(job)

    chunk_rows: list[Part] = []
    for chunk in map_clients(train_client, plan, job, args=args, stacked_fn=train_stack):
        trained: Trained = chunk.rows
        received = running.add(chunk.positions, trained.state.params, trained.state.buffers)
        remainder = _RoundRows(
            outputs=trained.outputs,
            norms=received.norms,
            finite=received.finite,
            kept=received.kept,
            local=received.local,
            state=None,
        )
        if request.keep_clients:
            remainder = remainder._replace(state=trained.state.unshared(job.model))
        chunk_rows.append((chunk.positions, remainder))
        # These clients' weights are freed before the next ones train.
        del chunk, trained
    return Reduced(parts=chunk_rows, totals=running.totals)


def _restore_failed(local: dict[str, Tensor], finite: Tensor, model: Model) -> dict[str, Tensor]:
    """Give each client that is not `finite` the local tensors with which it came in `model`."""
    module_spec, tensors = spec_and_tensors(model)
    return {
        name: torch.where(as_column(finite, trained), trained, tensors[module_spec.slots[name]])
        for name, trained in local.items()
    }
