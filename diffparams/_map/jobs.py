"""Check what all verbs over clients take, and make a `Job` of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from diffparams._map import memory
from diffparams._map import old_ranks as ranks
from diffparams._map.clients import Clients, client_count
from diffparams._map.distributed.joint import Joint
from diffparams._map.job import Demand, Job, Options
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.batches.steps import read_whole
from diffparams._model.gradient import Objective
from diffparams._model.model import Model, functional, parts
from diffparams._model.taps.names import check_names
from diffparams._torch import functorch
from diffparams._utils import scope

_PER_CLIENT, _SURELY_FEW = 64, 10**6
"""The bytes that a client's position and loss take on the host, whatever the model."""


def keeps_graph(create_graph: bool) -> bool:
    """Whether a verb that keeps no graph by default records one."""
    wanted = create_graph or scope.in_differentiable_scope() or functorch.transforms_active()
    return wanted and torch.is_grad_enabled()


def checked(
    joint: Joint | None,
    objective: Objective,
    model: Model | nn.Module,
    batches: Any,
    client_args: Any,
    options: Options,
    *,
    name: str = "batches",
    unit: str = "clients",
    may_be_empty: bool = False,
    demand: Demand = Demand(),  # noqa: B008
) -> Job:
    """The job. A rank of a group may have no clients, and so may one process if it is told so."""
    model, args = functional(model), checks.check_args(objective.args)
    objective = objective._replace(args=args, taps=check_names(objective.taps, "taps"))
    client_args = checks.check_args(client_args, "client_args")
    if demand.differentiates:
        checks.check_loss(objective.loss, model)
    else:
        checks.check_callable(objective.loss, "fn", "(net, batch) -> tensors")
        if not parts(model)[1]:
            raise ValueError("model has no parameter or buffer. Map fn with torch.func.vmap.")
    checks.check_count(options.chunk_size, "chunk_size", least=1)
    checks.check_flags(compile=options.compile, progress=options.progress)
    if not (options.vmap is None or isinstance(options.vmap, bool)):
        raise TypeError(f"vmap must be True, False or None, not {options.vmap!r}.")
    batches = read_whole(batches)
    if joint is not None:
        model, batches = ranks.own_share(joint, model, batches, name, unit)
    elif demand.differentiates:
        ranks.warn_if_replicated(model)
    count = 0 if batches is ranks.NOBODY else client_count(model, batches, name, unit)
    if count == 0 and joint is None:
        if isinstance(batches, Clients):
            raise ValueError(f"{name} has no {unit}.")
        if model.batch_shape or not may_be_empty:
            raise ValueError(f"{name} has no {unit}: its axis 0 is empty.")
    if count and count > _SURELY_FEW:
        memory.check_room(count * _PER_CLIENT, torch.device("cpu"), f"{count:,} {unit}")
    expected = None if count is None else (count, "the model" if model.batch_shape else name)
    job = Job(objective, model, batches, client_args, options, expected, joint, demand)
    for index, tree in enumerate(client_args):
        job = with_stacked(job, tree, f"client_args[{index}]", unit)
    own = parts(model)[1]
    if (
        args
        or client_args
        or any(t.device != own[0].device for t in trees.split((model, batches))[0])
    ):
        checks.check_devices(model=model, **{name: batches}, args=args, client_args=client_args)
    return job


def with_stacked(job: Job, tree: Any, name: str, unit: str = "clients") -> Job:
    """`tree` has an entry for each client, and so says how many a generator must give."""
    tensors, tree_spec = trees.split(tree)
    if not any(tree_spec.mapped(tensors)):
        raise ValueError(
            f"{name} has no axis for the {unit}. Turn a list of their numbers into a tensor with "
            "torch.tensor(), and pass what they all share in args."
        )
    count = checks.axis_length(tensors, tree_spec, name, unit, expected=job.expected)
    if job.joint is not None:
        job.joint.own(tree)
    return job._replace(expected=job.expected or (count, name))
