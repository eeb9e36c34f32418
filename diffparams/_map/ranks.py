"""Run a verb on the ranks of a process group, without its body knowing of them.

A verb that takes `group=` has this form. Without a group, each of the three functions does nothing.

    with join(group, "verb()", model) as call:
        job, request = make_job(loss, model, local_clients(call, batches), ...)
        result = over_ranks(call, run, Result)(job, request)

`request` and `Result` are named tuples, whose annotations say which fields are `Local`, `Gathered`,
`Summed` or `Chained`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from diffparams._map.client_job import NO_CLIENTS, Job, Purpose
from diffparams._map.clients import Clients, held_tensors
from diffparams._map.distributed import requests
from diffparams._map.distributed.call import JointCall, join
from diffparams._map.distributed.collectives import ProcessGroup, world_size
from diffparams._map.distributed.fields import Chained, Gathered, Local, Summed
from diffparams._model import trees
from diffparams._model.batches.steps import read_whole
from diffparams._model.model import Model, spec_of
from diffparams._utils.pytrees import PyTree

__all__ = [
    "Chained",
    "Gathered",
    "JointCall",
    "Local",
    "ProcessGroup",
    "Summed",
    "combine_results",
    "from_best_rank",
    "join",
    "local_clients",
    "over_ranks",
    "share_inputs",
]

Request = TypeVar("Request")
Result = TypeVar("Result")


def local_clients(call: JointCall | None, batches: PyTree) -> PyTree:
    """Declare this rank's `batches`, and return them; or `NO_CLIENTS` if it has none."""
    if call is None:
        return batches
    if isinstance(batches, Clients):
        return _declare_clients(call, batches)
    if isinstance(batches, (list, tuple)) and not batches:
        return NO_CLIENTS

    batches = read_whole(batches)
    call.declare_local(batches)
    tensors, tree_spec = trees.split(batches)
    stacked = list(itertools.compress(tensors, tree_spec.mapped(tensors)))
    if stacked and all(tensor.shape[:1] == (0,) for tensor in stacked):
        return NO_CLIENTS
    return batches


def over_ranks(
    call: JointCall | None, run: Callable[[Job, Request], Result], result_type: type[Result]
) -> Callable[[Job, Request], Result]:
    """Return a version of `run` whose result covers the clients of all ranks.

    It checks that the ranks have the same model, objective and request, and arranges that their
    gradients are summed. A rank without clients does not call `run`.
    """
    if call is None and world_size() == 1:
        return run
    return functools.partial(_run_over_ranks, call, run, result_type)


def share_inputs(call: JointCall | None, job: Job, request: Request) -> tuple[Job, Request]:
    """Do what `over_ranks` does before `run`, for a verb that runs its clients in its own frame."""
    if call is None:
        if world_size() > 1:
            _refuse_data_parallel(job)
        return job, request

    if job.batches is NO_CLIENTS:
        _check_no_members(job.model)
    call.declare_local((job.client_args, job.extras))
    model, objective, request = requests.replicate(call, job.model, job.objective, request)
    return job._replace(model=model, objective=objective), request


def combine_results(
    call: JointCall | None,
    job: Job,
    request: object,
    result: Result | None,
    result_type: type[Result],
) -> Result:
    """Do what `over_ranks` does after `run`. A rank without clients has None as its `result`."""
    if call is None:
        assert result is not None
        return result
    has_weights = getattr(request, "weights", None) is not None
    return call.combine(result, result_type, model=job.model, has_weights=has_weights)


def from_best_rank(
    call: JointCall | None, job: Job, tensors: Sequence[Tensor], flaws: Sequence[float] | None
) -> Sequence[Tensor]:
    """Return each of `tensors` from the first rank with its least flaw; over ranks, with no graph.

    Args:
        tensors: Their shapes and dtypes must follow from those of the job's model.
        flaws: A number for each tensor, or None on a rank that has none to offer.
    """
    if call is None:
        return tensors
    call.agree_with_graph({"model": job.model})
    notes = call.meet(flaws, again=True)
    offers = {rank: note for rank, note in enumerate(notes) if note is not None}
    addends = []
    for index, tensor in enumerate(tensors):
        best = min(offers, key=lambda rank: offers[rank][index], default=None)
        addends.append(tensor if best == call.ranks.index else torch.zeros_like(tensor))
    return call.ranks.all_reduce(addends)


def _run_over_ranks(
    call: JointCall | None,
    run: Callable[[Job, Request], Result],
    result_type: type[Result],
    job: Job,
    request: Request,
) -> Result:
    job, request = share_inputs(call, job, request)
    result = None
    if job.batches is not NO_CLIENTS:
        result = run(job, request)
    return combine_results(call, job, request, result, result_type)


def _refuse_data_parallel(job: Job) -> None:
    is_wrapped = nn.parallel.DistributedDataParallel in spec_of(job.model).classes
    if is_wrapped and job.purpose is not Purpose.EVALUATE:
        raise TypeError(
            "model is a DistributedDataParallel, whose averaging does not run in this call, so the "
            "ranks would drift apart. Pass group=, or model.module if that is meant."
        )


def _check_no_members(model: Model) -> None:
    if model.batch_shape not in ((), (0,)):
        raise ValueError(
            f"This rank has no clients, but its model is a stack of {model.batch_shape[0]}. "
            "Pass a stack of length 0."
        )


def _declare_clients(call: JointCall, clients: Clients) -> PyTree:
    if clients.count == 0:
        return NO_CLIENTS
    tensors = held_tensors(clients)
    if tensors:
        call.declare_local(tensors)
        return clients

    # Only reading a generator shows whether it has any clients.
    batches = _declare_each(call, clients.read())
    first = list(itertools.islice(batches, 1))
    if not first:
        return NO_CLIENTS
    return clients.with_source(itertools.chain(first, batches))


def _declare_each(call: JointCall, batches: Iterable[PyTree]) -> Iterator[PyTree]:
    for batch in batches:
        whole = read_whole(batch)
        call.declare_local(whole)
        yield whole
