"""Train every client of a round, and add up what they send."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._clients import training, weighting
from diffparams._clients.average import Average, Received
from diffparams._clients.gradients import Outputs
from diffparams._loops.inner import Carry
from diffparams._map import executor, memory
from diffparams._map.clients import Clients
from diffparams._map.executor import Work
from diffparams._map.job import Job
from diffparams._model import trees
from diffparams._model.batches import rows


class Trained(NamedTuple):
    """What is left of each client, stacked. The `carry` is there only if it is to be kept."""

    outputs: Outputs
    received: Received
    carry: Carry | None


def train(job: Job, work: Work, new: Callable[[], Average], keep: bool) -> tuple[Trained, Average]:
    """Each client's part, and a `new` average to which they have been added."""
    if keep and job.expected is not None:
        memory.check_fits(job.expected[0], job.templates, "models", "Leave keep_clients out.")
    average = new()
    # A graph that holds a NaN spoils every gradient, even if that part gets a weight of zero.
    may_repeat = torch.is_grad_enabled() and average.leaves_out
    if may_repeat and isinstance(job.batches, Clients):
        job = job._replace(batches=job.batches.held())
    found = rows.in_order(_parts(job, work, average, keep), "result")
    finite = found.received.finite
    if not average.server.drops:
        weighting.check_finite(finite, average.shares, "trained model")
    elif may_repeat and not weighting.is_readable(finite):
        raise RuntimeError(
            'nonfinite="drop" must see which clients are finite to keep their NaNs out of the '
            "gradient, and cannot inside vmap or compile(). Call federated_round() outside, with "
            "its own compile=True, or under torch.no_grad()."
        )
    left_out: set[int] = set()
    while may_repeat and weighting.is_readable(finite):
        bad = {at for at, flag in enumerate(found.received.finite.tolist()) if not flag}
        if bad == left_out:
            break
        left_out, average = bad, new()
        spoiled = trees.map_tensors(Tensor.detach, rows.select(found, sorted(bad)))
        found, rest = None, [at for at in range(len(finite)) if at not in bad]
        again = _parts(job._replace(only=rest), work, average, keep) if rest else []
        found = rows.in_order([*again, (sorted(bad), spoiled)], "result")
        if not average.server.drops:
            weighting.check_finite(found.received.finite, average.shares, "trained model")
    return found, average


def of_nobody(job: Job, local: Mapping[str, Tensor] | None) -> Trained:
    """For a rank without clients."""
    none = job.like.real.new_zeros(0)
    return Trained(
        Outputs(none, None, {}), Received(none, none.bool(), None, dict(local or {})), None
    )


def _parts(job: Job, work: Work, average: Average, keep: bool) -> list[tuple[Any, Trained]]:
    found = []
    for positions, (carry, outputs) in executor.run(job, work):
        received = average.add(positions, carry.params, carry.buffers)
        own = training.formed(carry).apart(job.model) if keep else None
        found.append((positions, Trained(outputs, received, own)))
        del carry
    return found
