"""A job as one rank's share of a call with `group=`. Without a group, nothing here changes it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from diffparams._map.clients import Clients, held_tensors
from diffparams._map.distributed.collectives import world_size
from diffparams._map.distributed.joint import Joined, Joint
from diffparams._map.job import Job
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.batches.steps import read_whole
from diffparams._model.model import Model, parts, stacked_flags
from diffparams._utils import scope

NOBODY: Any = []
"""The batches of a rank that has no clients."""


def own_share(joint: Joint, model: Model, batches: Any, name: str, unit: str) -> tuple[Model, Any]:
    """Declare this rank's data. With none, an empty stack gets a model of zeros, for its shapes."""
    if isinstance(batches, (list, tuple)) and not batches:
        any_clients = False
    elif not isinstance(batches, Clients):
        joint.own(batches)
        any_clients = checks.axis_length(*trees.split(batches), name, unit) > 0
    elif batches.count == 0 or held_tensors(batches):
        joint.own(held_tensors(batches))
        any_clients = batches.count != 0
    else:
        source = _declared(joint, batches.read())
        any_clients = bool(first := list(itertools.islice(source, 1)))
        batches = Clients(itertools.chain(first, source), batches.separable)
    if any_clients:
        return model, batches
    if model.batch_shape not in ((), (0,)):
        raise ValueError(
            f"This rank has no clients, but its model is a stack of {model.batch_shape[0]}. "
            "Pass a stack of length 0."
        )
    joint.own(stacked_tensors(model))
    return with_stacked(model, lambda t: t.new_zeros(1, *t.shape[1:])), NOBODY


def warn_if_replicated(model: Model) -> None:
    """For a call without `group=`, in which no wrapper communicates."""
    if nn.parallel.DistributedDataParallel in parts(model)[0].classes and world_size() > 1:
        with scope.Scope() as call:
            call.remarks.add(
                "model is a DistributedDataParallel, whose averaging does not run in this call, "
                "so the ranks will drift apart. Pass group=, or model.module if that is meant."
            )


def _declared(joint: Joint, batches: Iterable[Any]) -> Iterator[Any]:
    for batch in map(read_whole, batches):
        joint.own(batch)
        yield batch


def stacked_tensors(model: Model) -> list[Tensor]:
    """Those of a model's tensors that have a client axis."""
    return list(itertools.compress(parts(model)[1], stacked_flags(*parts(model))))


def with_stacked(model: Model, fn: Any) -> Model:
    """`model`, with `fn` applied to its `stacked_tensors`."""
    module_spec, tensors = parts(model)
    pairs = zip(tensors, stacked_flags(module_spec, tensors), strict=True)
    return Model(module_spec, [fn(tensor) if own else tensor for tensor, own in pairs])


def replicated(job: Job, agreed: dict[str, Any], **more: Any) -> list[Any]:
    """The job and the trees in `more`, whose gradients are now summed over the ranks.

    They must be the same on every rank, and so must the options in `agreed`.
    """
    if job.joint is None:
        return [job, *more.values()]
    loss, args, has_aux, taps = job.objective
    job.joint.agree(has_aux=has_aux is not False, taps=taps, **agreed)
    model, loss, args, *rest = job.joint.replicated(model=job.model, loss=loss, args=args, **more)
    return [
        job._replace(objective=job.objective._replace(loss=loss, args=args), model=model),
        *rest,
    ]


def finish(
    job: Job,
    count: int,
    *,
    sums: Sequence[Tensor] = (),
    gathered: Sequence[Tensor] = (),
    local: Any = None,
    **more: Any,
) -> Joined:
    """`Joint.finish`; or what it would give to a rank that is alone."""
    if job.joint is None:
        return Joined(count, list(sums), [list(gathered)], [more.get("note")], local)
    return job.joint.finish(count, sums=sums, gathered=gathered, local=local, **more)
