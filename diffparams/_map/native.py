"""Run a small model's clients in a native loop, around a program that is compiled for one of them.

Such a call takes less time than its checks and its plan do. The program is found by everything that
those read, except the number of clients. So if a call finds one, an equal call has been checked and
planned before, and `rerun` goes straight to the loop.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from diffparams._compile import cache, per_client
from diffparams._map import thresholds
from diffparams._map.client_function import ClientFunction, compiled_name, run_vectorised
from diffparams._map.client_job import Job
from diffparams._map.clients import Clients
from diffparams._map.obstacles import obstacle_to_factoring
from diffparams._model import trees
from diffparams._model.model import Model, bases_of, spec_of, unformed
from diffparams._model.vectorise import ClientInputs
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.pytrees import PyTree

_CONVOLUTIONS = {nn.Conv1d, nn.Conv2d, nn.Conv3d}
"""They stay torch's kernels, which a native loop cannot call."""


def is_candidate(job: Job) -> bool:
    """Return whether the call is of a kind that a native loop can run. It may be unchecked."""
    options = job.options
    if options.compile is not True or not job.allows_native:
        return False
    if options.chunk_size is not None or options.progress is not False:
        return False
    if isinstance(job.batches, Clients) or job.subset is not None:
        return False
    return _may_run(job.model)


def _may_run(model: Model) -> bool:
    bases, changes = unformed(model)
    if model.batch_shape or changes or torch.is_anomaly_enabled() or not cache.can_run_compiled():
        return False
    return bool(bases) and bases[0].is_cpu and per_client.is_available()


def suits_model(model: Model) -> bool:
    """Return whether a native loop can run one step of this model, and should."""
    return _may_run(model) and _is_small(model)


def is_small_enough(job: Job) -> bool:
    """Return whether one client's program would compile quickly and stay in the nearest cache."""
    spec = spec_of(job.model)
    steps = job.steps.length if job.trains else 1
    if not steps or steps > thresholds.NATIVE_STEPS:
        return False
    if steps > 1 and steps * len(spec.param_names) > thresholds.NATIVE_UPDATES:
        return False
    return _is_small(job.model)


def _is_small(model: Model) -> bool:
    spec = spec_of(model)
    weights = bases_of(model)[: spec.frozen.stop]
    if sum(weight.nbytes for weight in weights) > thresholds.NATIVE_BYTES:
        return False
    return _CONVOLUTIONS.isdisjoint(spec.classes)


def run(
    function: ClientFunction, job: Job, *, trace: bool = True, backward: bool = False
) -> PyTree | None:
    """Return the rows of all clients, or None if a native loop cannot compute them.

    Args:
        trace: Whether to make the program, if there is none yet.
        backward: Return `KnownGradients` of the mean of the rows' first tensor, from one program.
    """
    data = (job.batches, job.client_args, job.extras)
    factored = obstacle_to_factoring(job) is None
    arguments = (data, job.model, function, factored, job.options.vmap)
    name = compiled_name(job)
    return run_stacked(_run_one_client, arguments, name, trace=trace, backward=backward)


def run_stacked(
    fn: Callable[..., PyTree],
    arguments: tuple[PyTree, ...],
    name: str,
    *,
    trace: bool = True,
    backward: bool = False,
) -> PyTree | None:
    """Return `fn(*arguments)` from a native loop over the first argument's clients, or None."""
    tensors, tree_spec = trees.split(arguments)
    # That argument must hold dense tensors that have the same clients along axis 0.
    data_count = tree_spec.spec.child(0).num_leaves
    if data_count == 0 or any(tree_spec.leaves[:data_count]):
        return None
    client_axis = tensors[0].shape[:1]
    if client_axis in ((), (0,)):
        return None
    for tensor in tensors[:data_count]:
        if tensor.shape[:1] != client_axis or tensor.layout != torch.strided:
            return None
    return per_client.run(
        fn,
        tensors,
        tree_spec,
        stacked=data_count,
        name=name,
        trace=trace,
        backward=backward,
    )


def rerun(
    function: ClientFunction, job: Job, *, trace: bool = False, backward: bool = False
) -> PyTree | None:
    """Return the rows of an unchecked candidate if an equal one has run natively, or else None.

    The keywords are those of `run`. Only a checked job may be traced.
    """
    try:
        return run(function, job, trace=trace, backward=backward)
    except Unsupported:
        # The call goes on by another way, which meets the error again and explains it.
        return None


def _run_one_client(
    data: PyTree, model: Model, function: ClientFunction, factored: bool, vmap: bool | None
) -> PyTree:
    """Run a chunk of one client. `vmap` is an argument only so that it tells programs apart."""
    batch, client_args, extras = data
    client = ClientInputs(model=model, batch=batch, client_args=client_args, extras=extras)
    rows, _ = run_vectorised(function, client, is_real=None, factored=factored)
    return rows
