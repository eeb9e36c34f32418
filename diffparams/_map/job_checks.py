"""Refuse bad arguments of a verb over clients before any work, and count the clients."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader

from diffparams._map import memory
from diffparams._map.client_job import NO_CLIENTS, ClientCount, Job, Options, Purpose
from diffparams._map.clients import Clients, client_count
from diffparams._map.shared_inputs import expand_shared
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.shared import Shared
from diffparams._model.batches.steps import read_whole
from diffparams._model.model import bases_of
from diffparams._model.taps.names import check_names
from diffparams._utils.pytrees import PyTree

_HOST_BYTES_PER_CLIENT = 64
"""What a client's position and loss take on the host, whatever the model."""
_SURELY_FEW_CLIENTS = 10**6


def check_job(
    job: Job, *, name: str = "batches", unit: str = "clients", may_be_empty: bool = False
) -> Job:
    """Return the job with its arguments in their standard form, and with the clients counted.

    Args:
        name: What messages call the batches.
        unit: What messages call the clients.
        may_be_empty: Whether axis 0 of the batches may be empty, as in a Poisson sample.
    """
    objective = job.objective._replace(
        args=checks.check_args(job.objective.args),
        taps=check_names(job.objective.taps, "taps"),
    )
    given_args = checks.check_args(job.client_args, "client_args")
    _check_function(job)
    _check_options(job.options)
    if not job.trains and isinstance(job.batches, DataLoader | Iterator):
        raise TypeError(
            f"{name} is a {type(job.batches).__name__}, so say what a client is: examples({name}) "
            f"makes each row of its batches one, and clients({name}) each batch."
        )

    inputs = (read_whole(job.batches), given_args, job.extras)
    batches, client_args, extras = expand_shared(inputs, job.model)
    if job.purpose is Purpose.GRADIENT and isinstance(batches, PerStep):
        raise TypeError(
            "A gradient takes one batch per client: per_step() is for federated_round()."
        )
    count = _count_clients(job, batches, name, unit, may_be_empty=may_be_empty)
    expected = job.expected
    if expected is None and count is not None:
        expected = ClientCount(count, source="the model" if job.model.batch_shape else name)
    job = job._replace(
        objective=objective,
        batches=batches,
        client_args=client_args,
        extras=extras,
        expected=expected,
        unit=unit,
    )
    for index, tree in enumerate(client_args):
        # A shared value may well hold no tensor.
        if not isinstance(given_args[index], Shared):
            job = expect_stacked(job, tree, f"client_args[{index}]", unit)
    _check_devices(job, name)
    return job


def expect_stacked(job: Job, tree: PyTree, name: str, unit: str = "clients") -> Job:
    """Check that `tree` has an entry for each client, and return a job that expects as many."""
    tensors, tree_spec = trees.split(tree, keep_factors=True)
    if not any(tree_spec.mapped(tensors)):
        raise ValueError(
            f"{name} has no axis for the {unit}. Turn a list of their numbers into a tensor with "
            "torch.tensor(), and pass what they all share in args."
        )
    count = checks.axis_length(tensors, tree_spec, name, unit, expected=job.expected)
    return expect_count(job, count, name)


def expect_count(job: Job, count: int, source: str) -> Job:
    """Return a job that expects the `count` clients of the argument `source` from its generator.

    A job whose number of clients is known stays as it is, and `count` is not checked.
    """
    if job.expected is not None:
        return job
    return job._replace(expected=ClientCount(count, source))


def _check_function(job: Job) -> None:
    if job.purpose is not Purpose.EVALUATE:
        checks.check_loss(job.objective.loss, job.model)
        return
    checks.check_callable(job.objective.loss, "fn", "(net, batch) -> tensors")
    if not bases_of(job.model):
        raise ValueError("model has no parameter or buffer. Map fn with torch.func.vmap.")


def _check_options(options: Options) -> None:
    checks.check_count(options.chunk_size, "chunk_size", least=1)
    checks.check_flags(compile=options.compile, progress=options.progress)
    if options.vmap is not None and not isinstance(options.vmap, bool):
        raise TypeError(f"vmap must be True, False or None, not {options.vmap!r}.")


def _count_clients(
    job: Job, batches: PyTree, name: str, unit: str, *, may_be_empty: bool
) -> int | None:
    if job.batches is NO_CLIENTS:
        return 0
    count = client_count(job.model, batches, name, unit, job.expected)
    if count == 0 and isinstance(batches, Clients):
        raise ValueError(f"{name} has no {unit}.")
    if count == 0 and (job.model.batch_shape or not may_be_empty):
        raise ValueError(f"{name} has no {unit}: its axis 0 is empty.")
    if count is not None and count > _SURELY_FEW_CLIENTS:
        host = torch.device("cpu")
        memory.check_room(count * _HOST_BYTES_PER_CLIENT, host, f"{count:,} {unit}")
    return count


def _check_devices(job: Job, name: str) -> None:
    args = job.objective.args
    if not args and not job.client_args:
        # The usual call is spared the full check, which looks at each argument by its name.
        tensors, _ = trees.split((job.model, job.batches), keep_factors=True)
        if len({tensor.device for tensor in tensors}) == 1:
            return
    batches = {name: job.batches}
    checks.check_devices(model=job.model, **batches, args=args, client_args=job.client_args)
