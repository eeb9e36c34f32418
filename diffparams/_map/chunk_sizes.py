"""Choose how many clients a chunk holds.

A compiled program has one size. Without a graph, a chunk is therefore filled up to one of a few
round sizes with copies of its last client, so that other numbers of clients share its program.
"""

from __future__ import annotations

import bisect
import math

import torch

from diffparams._map import thresholds
from diffparams._map.client_job import Job, Purpose
from diffparams._map.factor_plan import FactorPlan
from diffparams._model.inspection import Profile
from diffparams._model.model import bases_of, spec_of
from diffparams._utils import memory

_ROUND_SIZES = sorted(odd << power for odd in (1, 3, 5, 25, 125) for power in range(48))
"""They include the numbers that people choose, and each is at most a third above the one before."""


def may_add_copies() -> bool:
    """Return whether copies of a client may fill a compiled chunk.

    A copy's results are dropped, so its gradient is zero. Under a graph, a hook or a custom
    backward pass could turn that into something else, and add it to the shared weights' gradient.
    """
    return not torch.is_grad_enabled()


def vmap_chunk_size(
    job: Job,
    profile: Profile | None,
    count: int,
    *,
    factored: bool,
    compiled: bool,
    factors: FactorPlan | None = None,
) -> int:
    """Return the size of the chunks in which `count` clients run under `vmap`, with any copies."""
    adds_copies = compiled and may_add_copies()
    if job.options.chunk_size is not None:
        if adds_copies:
            count = round_up(count)
        return min(job.options.chunk_size, count)

    most = _most_clients(job, profile, count, factors, factored=factored, compiled=compiled)
    if adds_copies:
        return round_size(count, most)
    chunks = math.ceil(count / most)
    if compiled:
        # A last chunk of another size would be compiled too.
        chunks = next((n for n in range(chunks, 2 * chunks) if count % n == 0), chunks)
    return math.ceil(count / chunks)


def loop_chunk_size(job: Job) -> int:
    """Return how many clients' results a loop stacks before it hands them on."""
    if job.graphs_per_chunk:
        return 1
    if torch.is_grad_enabled():
        # The graph holds them all anyway.
        return thresholds.STACKED_CLIENTS
    buffers = bases_of(job.model)[spec_of(job.model).buffers]
    client_bytes = job.trainable_bytes + sum(buffer.numel() * buffer.itemsize for buffer in buffers)
    fitting = thresholds.STACKED_BYTES // max(client_bytes, 1)
    return max(1, min(fitting, thresholds.STACKED_CLIENTS))


def round_up(count: int) -> int:
    """Return the least round size that is at least `count`."""
    return _ROUND_SIZES[bisect.bisect_left(_ROUND_SIZES, count)]


def round_size(count: int, most: int) -> int:
    """Return the largest round size, of about `most` or less, that needs few copies."""
    if count <= most:
        return round_up(count)
    first = bisect.bisect_left(_ROUND_SIZES, most // 2)
    last = bisect.bisect_right(_ROUND_SIZES, most)

    def wasted_work(size: int) -> float:
        # All sizes with few copies tie, and then the largest wins.
        copies = -count % size
        return max(copies, count * thresholds.FEW_COPIES)

    return min(reversed(_ROUND_SIZES[first:last]), key=wasted_work)


def memory_budget(job: Job) -> float:
    """Return the most bytes that a chunk's forward pass may take on the job's device."""
    device_bytes = min(memory.total(job.device), thresholds.MOST_DEVICE_BYTES)
    return device_bytes / thresholds.MEMORY_DIVISOR


def _most_clients(
    job: Job,
    profile: Profile | None,
    count: int,
    factors: FactorPlan | None,
    *,
    factored: bool,
    compiled: bool,
) -> int:
    """Return how many clients fit in a chunk."""
    if profile is None:
        return count
    if torch.is_grad_enabled() and not job.graphs_per_chunk:
        # The graph keeps every chunk's activations anyway.
        return count

    budget = memory_budget(job)
    if factors is not None:
        if job.is_on_cpu:
            # Each chunk reads the shared weights, and makes a gradient or a sum of their size.
            # A loop would hold a copy of them in each of its graphs.
            copies = max(thresholds.FACTORED_WEIGHT_READS, job.graphs_per_chunk or 0)
            pays_for_weights = copies * job.weight_count * job.dtype.itemsize
            budget = min(budget, max(thresholds.CACHE_BYTES, pays_for_weights))
        client_bytes = _numbers_with_factors(job, profile, factors) * job.dtype.itemsize
        return max(1, int(budget // max(client_bytes, 1)))
    if job.is_on_cpu:
        # A chunk should stay in the cache, unless reading the weights would then dominate.
        pays_for_weights = thresholds.WEIGHT_READS * job.weight_count * job.dtype.itemsize
        enough = max(thresholds.CACHE_BYTES, pays_for_weights)
        budget = min(budget, enough, thresholds.MOST_CPU_BYTES)
        if compiled and job.trains:
            budget /= thresholds.COMPILED_STEP_DIVISOR
    client_bytes = _numbers_per_client(job, profile, factored=factored) * job.dtype.itemsize
    return max(1, int(budget // max(client_bytes, 1)))


def _numbers_with_factors(job: Job, profile: Profile, factors: FactorPlan) -> float:
    """Return `_numbers_per_client` for steps in which some weights stay factored."""
    shapes = spec_of(job.model).shapes
    dense = profile.trainable - factors.spared_numbers(shapes)
    largest = factors.factor_numbers(shapes)
    if job.graphs_per_chunk:
        # The factors grow from nothing.
        return job.graphs_per_chunk * (profile.activations + dense + largest / 2)
    # A step holds the old weights and the new ones.
    return profile.activations + 2 * (dense + largest)


def _numbers_per_client(job: Job, profile: Profile, *, factored: bool) -> float:
    """Return how many numbers one client adds to a chunk that leaves no graph behind."""
    if job.purpose is Purpose.EVALUATE:
        return profile.activations
    if job.trains and not job.graphs_per_chunk:
        # A factored step is in place. Any other holds the old weights, the new and the gradients.
        weight_copies = 1 if factored else 3
        return profile.activations + weight_copies * profile.trainable

    graphs = job.graphs_per_chunk or 1
    if job.trains or not factored:
        return graphs * (profile.activations + profile.trainable)

    activations = profile.activations
    if profile.convolved and job.is_on_cpu:
        # Factored convolutions copy their activations, to put the channels last.
        activations *= 2
    trainable = [linear for linear in profile.maps if linear.trainable]
    # A gradient is formed where its factors would be larger.
    formed = sum(linear.size for linear in trainable if linear.rows * linear.sides > linear.size)
    return graphs * (activations + profile.dense + formed)
