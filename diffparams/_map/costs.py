"""What `vmap` saves and costs for each client on a CPU, in nanoseconds of one pass."""

from __future__ import annotations

import torch

from diffparams._map import thresholds as t
from diffparams._map.job import Job
from diffparams._model.inspection.survey import Profile


def numbers_held(job: Job, found: Profile, factored: bool) -> float:
    """What one client adds to a chunk that leaves no graph behind."""
    if not job.demand.differentiates:
        return found.activations
    graphs = job.demand.graphs or 1
    if job.demand.trains and job.demand.graphs:
        return graphs * (found.activations + found.trainable)
    if job.demand.trains:
        # In place, or the old weights beside the new ones and their gradients.
        return found.activations + found.trainable * (1 if factored else 3)
    if not factored:
        return graphs * (found.activations + found.trainable)
    large = (m.size for m in found.maps if m.trainable and m.rows * m.sides > m.size)
    # Factored convolutions copy their activations, to put the channels last.
    copies = 1 + (bool(found.convolved) and job.like.is_cpu)
    return graphs * (copies * found.activations + found.dense + sum(large))


def compare(
    job: Job, found: Profile, size: float, factored: bool, staged: bool
) -> tuple[bool, str]:
    """Whether chunks of `size` clients beat a loop, and the largest reason."""
    graph, others = torch.is_grad_enabled(), 1 - 1 / size
    apart = staged or bool(job.model.batch_shape) or (job.demand.trains and not factored)
    # A second derivative needs the loop of cells in any case.
    fused = found.recurrent and not graph
    python = t.PASS + t.CALL * found.calls + t.CELL * found.cells * (not fused)
    shared = sum(m.size for m in found.maps if not (apart and m.trainable))
    thin = sum(m.size for m in found.maps if m.trainable and m.rows * m.sides < m.size)
    saved = {
        "a chunk pays Python's cost per op once": python * (1 + graph) * others,
        "its clients share each read of the weights": t.SHARED_WEIGHT * shared * others,
        "no client's gradient is made on its own": t.SHARED_WEIGHT * thin * factored,
        "its convolutions run with their channels last": (
            t.RELAID * found.convolved * others * (factored and not apart)
        ),
    }
    spent = {
        "too few clients run together to pay for vmap": (t.VMAP_CALLS * python) / size,
        "a client's activations fill the cache on their own": t.ACTIVATION * found.activations,
        "each client has its own weights, which a chunk would copy": (
            t.OWN_WEIGHT * found.trainable * (1 + staged)
            + t.CELL_WEIGHT * found.cells * found.dense
        )
        * apart,
        "torch's norm layers are quicker outside vmap": found.normalised
        * (t.RELAID_NORM if factored else t.NORM),
        "vmap would lose the fused attention": t.ATTENTION * found.attended,
        "vmap would lose the fused LSTM": bool(fused)
        * (t.RECURRENT * found.recurrent + 2 * t.CELL * found.cells / size),
    }
    if sum(saved.values()) > sum(spent.values()):
        return True, f"On a CPU vmap should win, as {max(saved, key=saved.__getitem__)}."
    return False, f"On a CPU a loop should win, as {max(spent, key=spent.__getitem__)}."
