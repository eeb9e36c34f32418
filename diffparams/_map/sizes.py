"""The sizes of compiled chunks. A program has one size, so that of a chunk is one of a few."""

from __future__ import annotations

import bisect

import torch

from diffparams._map import thresholds
from diffparams._map.job import Job

_ROUND = sorted(odd << power for odd in (1, 3, 5, 25, 125) for power in range(48))
"""They hold the numbers that people choose, and each lies at most a third above the one before."""


def may_fill(job: Job) -> bool:
    """Whether a compiled chunk may be filled up with copies of a client, whose results are dropped.

    With a graph, `_runtime.copies` still sends a chunk back if its programs turn out to be unfit.
    """
    return job.demand.by_programs or not torch.is_grad_enabled()


def rounded(count: int) -> int:
    """The least round number that is at least `count`."""
    return _ROUND[bisect.bisect_left(_ROUND, count)]


def filled(count: int, most: int) -> int:
    """A round size for chunks of about `most` clients: the largest that needs few copies."""
    if count <= most:
        return rounded(count)
    near = _ROUND[bisect.bisect_left(_ROUND, most // 2) : bisect.bisect_right(_ROUND, most)]
    return min(reversed(near), key=lambda size: max(-count % size, count * thresholds.FEW_COPIES))


def balanced(count: int, most: int, *, compiled: bool) -> int:
    """The size of as few chunks as hold at most so many clients each."""
    chunks = -(-count // most)
    if compiled:
        # A last chunk of another size would be compiled too.
        chunks = next((n for n in range(chunks, 2 * chunks) if count % n == 0), chunks)
    return -(-count // chunks)
