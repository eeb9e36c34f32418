"""The work of the verbs that take one gradient per client."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from diffparams._map import executor
from diffparams._map.executor import Chunk, Copies, Route, Work
from diffparams._map.job import Job
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.rows import Part
from diffparams._model.gradient import Objective
from diffparams._model.gradient_terms import gradient_terms, share_data
from diffparams._model.taps import probe
from diffparams._model.vectorise import vmapped
from diffparams._ops.terms import Terms
from diffparams._torch import engine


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
    found = gradient_terms(chunk, objective)
    return Gradients(found.terms, found.buffers, Outputs(found.loss, found.aux, found.taps))


def factored(chunks: Chunk, objective: Objective) -> Gradients:
    """Some clients' gradients, as factors where those are exact."""
    found = vmapped(functools.partial(gradient_terms, factored=True), chunks, objective)
    found = share_data(found, chunks.batch)
    return Gradients(found.terms, found.buffers, Outputs(found.loss, found.aux, found.taps))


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
    if route.factored:
        found = factored(inputs, objective)
    else:
        found = vmapped(dense, inputs, objective)
    return _finish(found, chunk.own, objective, *rest)


def _alone(route: Route, chunk: Chunk, objective: Objective, *_: Any) -> Gradients:
    return dense(chunk, objective)


def _finish(found: Gradients, own: Any, _: Objective, finish: Any, shared: Any) -> Any:
    with engine.without_autocast():
        return finish(found, own, *shared)
