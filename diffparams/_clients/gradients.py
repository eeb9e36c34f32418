"""The work of the verbs that take one gradient per client."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from diffparams._clients.terms import Dense, Terms
from diffparams._map import executor
from diffparams._map.executor import Chunk, Copies, Route, Work
from diffparams._map.job import Job
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.rows import Part
from diffparams._model.gradient import Objective, differentiate
from diffparams._model.taps import probe
from diffparams._model.vectorise import vmapped
from diffparams._torch import engine
from diffparams._utils.accelerators import FACTORED


class Outputs(NamedTuple):
    """What a pass gives beside the gradient."""

    losses: Tensor
    aux: Any
    taps: probe.Records


class Gradients(NamedTuple):
    """Some clients' results: `terms` has an entry for each parameter."""

    terms: Sequence[Terms]
    buffers: Sequence[Tensor]
    outputs: Outputs


def dense(chunk: Chunk, objective: Objective) -> Gradients:
    """One client's gradient, as plain autograd gives it."""
    (loss, probes), args = probe.tapped(objective.loss, objective.taps), objective.args
    options: Any = {"has_aux": objective.has_aux, "probes": probes}
    found = differentiate(loss, chunk.model, chunk.batch, args + chunk.client_args, **options)
    terms = [[Dense(grad)] for grad in found.dense(chunk.model)]
    return Gradients(terms, found.buffers, Outputs(found.loss, found.aux, probe.records(found)))


def run(
    job: Job,
    finish: Callable[..., Any],
    *shared: Any,
    own: Any = None,
    in_runs: bool = False,
    copies: Copies = Copies(),  # noqa: B008
) -> Iterator[Part]:
    """`finish(gradients, own, *shared)` for each chunk; compiled along with it, if it is."""
    if isinstance(job.batches, PerStep):
        raise TypeError(
            "A gradient takes one batch per client: per_step() is for federated_round()."
        )
    shared = job.objective, finish, shared
    return executor.run(job, Work(_together, _alone, shared, own, "loss", _finish, in_runs, copies))


def _together(route: Route, chunk: Chunk, objective: Objective, *rest: Any) -> Any:
    inputs = chunk._replace(own=None)
    if route.factored and (accelerator := FACTORED.get()):
        found = accelerator.sharing(vmapped(accelerator.gradient, inputs, objective), chunk.batch)
    else:
        found = vmapped(dense, inputs, objective)
    return _finish(found, chunk.own, objective, *rest)


def _alone(route: Route, chunk: Chunk, objective: Objective, *_: Any) -> Gradients:
    return dense(chunk, objective)


def _finish(found: Gradients, own: Any, _: Objective, finish: Any, shared: Any) -> Any:
    with engine.without_autocast():
        return finish(found, own, *shared)
