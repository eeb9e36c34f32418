"""The origin of a round whose clients start from different models.

The server adds up the clients' distances from the origin. Their mean is the same for any origin,
which therefore needs no gradient. But one that is NaN or far away would spoil the sum.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from diffparams._clients.client_updaters import first_member, stacked_tensors
from diffparams._clients.rounds import RoundRequest
from diffparams._clients.weighted_sum import as_column
from diffparams._map import Job
from diffparams._map.ranks import JointCall, from_best_rank
from diffparams._model.model import spec_and_tensors, spec_of
from diffparams._utils.numerics import is_differentiable, is_readable


def choose_origins(call: JointCall | None, job: Job, request: RoundRequest) -> dict[int, Tensor]:
    """Return the origin of each stacked tensor of the job's model, by its slot.

    It comes from clients that have a weight, on one rank that has any.
    """
    stacks = stacked_tensors(job.model)
    _, first_tensors = spec_and_tensors(first_member(job.model))
    origins = {slot: first_tensors[slot] for slot in stacks}
    is_candidate = job.client_count != 0

    has_weight = None
    if is_candidate and request.weights is not None:
        has_weight = request.weights != 0
        first = has_weight.int().argmax(0, keepdim=True)
        origins = {slot: stack.index_select(0, first)[0] for slot, stack in stacks.items()}
        is_candidate = not is_readable(has_weight) or bool(has_weight.any())
    flaws = [0.0] * len(origins) if is_candidate else None
    if is_candidate and request.nonfinite == "drop":
        origins |= _origins_despite_divergence(job, stacks, has_weight)
        if call is not None:
            # All of one rank's clients may be huge, and yet finite.
            flaws = _sizes(origins.values())

    chosen = from_best_rank(call, job, list(origins.values()), flaws)
    return dict(zip(origins, chosen, strict=True))


def _origins_despite_divergence(
    job: Job, stacks: dict[int, Tensor], has_weight: Tensor | None
) -> dict[int, Tensor]:
    """Return origins that are sound even if some clients have diverged before the round."""
    trainable_count = len(spec_of(job.model).param_names)
    origins = {}
    for slot, stack in stacks.items():
        if stack.is_sparse or not is_differentiable(stack):
            continue
        origin = _smallest_entries(stack.detach(), has_weight)
        # All of a rank's clients may have diverged. Only a constant may be infinite on purpose.
        if slot < trainable_count:
            is_spoiled = ~origin.isfinite()
        else:
            is_spoiled = origin.isnan()
        origins[slot] = origin.masked_fill(is_spoiled, 0)
    return origins


def _sizes(origins: Iterable[Tensor]) -> list[float]:
    """Return for each origin the sum of the magnitudes of its finite entries."""
    sizes = []
    for origin in origins:
        size = torch.zeros((), dtype=torch.float32, device=origin.device)
        if is_differentiable(origin) and not origin.is_sparse:
            size = origin.abs().nan_to_num(posinf=0).sum(dtype=torch.float32)
        sizes.append(size)
    return torch.stack(sizes).nan_to_num().tolist()


def _smallest_entries(stack: Tensor, has_weight: Tensor | None) -> Tensor:
    """Return for each entry the value nearest to zero among the clients that have a weight."""
    # This makes infinity the largest finite number, and so prefers it to NaN.
    sizes = stack.abs().nan_to_num(nan=torch.inf)
    if has_weight is not None:
        sizes = sizes.masked_fill(as_column(~has_weight, sizes), torch.inf)
    _, clients = sizes.min(0, keepdim=True)
    return stack.gather(0, clients)[0]
