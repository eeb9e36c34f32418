"""One pass over the clients, whose gradients are used up a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._map import ClientInputs, Epilogue, Job, collect, make_plan, map_clients
from diffparams._model import trees
from diffparams._model.gradient import Objective
from diffparams._model.gradient_terms import gradient_terms
from diffparams._utils.numerics import widen
from diffparams._utils.pytrees import PyTree


class WeightedJob(NamedTuple):
    """The clients of a curvature matrix, and what each counts for in their mean.

    Attributes:
        by_size: Whether a client counts by its number of examples, as a loader's batch does.
            Otherwise all count the same.
    """

    job: Job
    by_size: bool


class PassResult(NamedTuple):
    """The loss of each client, and its weight in the mean."""

    losses: Tensor
    weights: Tensor


def run_pass(
    weighted: WeightedJob,
    consume: Callable[[PyTree, Tensor], None],
    fn: Callable[..., PyTree] = gradient_terms,
) -> PassResult:
    """Call `consume(results, weights)` on each chunk, and then free it.

    Args:
        fn: One client's function `fn(client, objective)`, whose result has a field `loss`.
    """

    def with_size(client: ClientInputs, objective: Objective, **options: bool) -> PyTree:
        result = fn(client, objective, **options)
        count = _example_count(client.batch)
        return result, torch.full((), count, device=result.loss.device)

    def finish_chunk(rows: PyTree, _extras: None, _is_real: None) -> tuple[PassResult, None]:
        if weighted.by_size:
            results, sizes = rows
        else:
            results = rows
            sizes = torch.ones_like(results.loss)
        losses = results.loss.detach()
        weights = sizes.to(widen(losses).dtype)
        consume(results, weights)
        return PassResult(losses=losses, weights=weights), None

    job = weighted.job
    chunks = map_clients(
        with_size if weighted.by_size else fn,
        make_plan(job),
        job,
        args=(job.objective,),
        epilogue=Epilogue(finish_chunk),
    )
    return collect(chunks)


def _example_count(batch: PyTree) -> int:
    """Return the length of axis 0 of the batch's tensors, or 1 if they have none in common."""
    lengths = {len(tensor) for tensor in trees.tensors_in(batch) if tensor.ndim > 0}
    if len(lengths) != 1:
        return 1
    return lengths.pop()
