"""Collect the chunks of `client_grads(factored=True)`, whose clients may differ in their rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from diffparams._clients import gradient_rows
from diffparams._clients.gradient_rows import GradientRows
from diffparams._map import Chunk, Job, collect
from diffparams._model import named_grads
from diffparams._model.batches import rows
from diffparams._model.batches.rows import Part, Positions
from diffparams._model.named_grads import Grad
from diffparams._ops.terms import Dense, LowRank, Terms


class FactorCollector:
    """Takes a job's chunks one at a time, and builds its `GradientRows`."""

    epilogue = None

    def __init__(self, job: Job) -> None:
        self._templates = job.templates
        self._count = job.client_count or 0
        self._chunks: list[Chunk] = []
        self._parts: list[list[Part]] = [[] for _ in self._templates]
        self._unused = set(range(len(self._templates)))

    def add(self, chunk: Chunk) -> None:
        """Keep the chunk's gradients until the largest number of rows is known."""
        rest = gradient_rows.with_grads(chunk.rows, ())
        self._unused.intersection_update(rest.unused)
        self._chunks.append(Chunk(chunk.positions, rest._replace(unused=())))

        formed = []
        for index, addends in enumerate(chunk.rows.terms):
            template = self._templates[index]
            grad = _as_grad(addends, template, chunk.positions)
            self._parts[index].append((chunk.positions, grad))
            if isinstance(grad, Tensor):
                formed.append(template)
        if formed:
            gradient_rows.check_fits(self._count, formed)

    def result(self) -> GradientRows:
        """Return the rows of all clients, in the user's order."""
        grads = []
        for parts in self._parts:
            grads.append(_joined(parts))
            # The next parameter needs their memory.
            parts.clear()
        return collect(self._chunks)._replace(grads=grads, unused=tuple(self._unused))


def _as_grad(addends: Terms, template: Tensor, positions: Positions) -> Grad:
    match addends:
        case [Dense(grad)]:
            return grad
        case [LowRank() as factors]:
            return factors
        case _:
            return named_grads.zeros(template, len(positions), factored=True)


def _joined(parts: Sequence[Part]) -> Grad:
    """Join one parameter's gradients, in memory of their own. They stay factors if all are."""
    if not all(isinstance(grad, LowRank) for _, grad in parts):
        return _in_order([(at, named_grads.formed(grad)) for at, grad in parts])

    rank = max(grad.right.shape[1] for _, grad in parts)
    # Both factors are joined as rows, which is how they lie in memory.
    left_rows = _in_order([(at, _padded(grad.left.mT, rank)) for at, grad in parts])
    right = _in_order([(at, _padded(grad.right, rank)) for at, grad in parts])
    return LowRank(left=left_rows.mT, right=right)


def _padded(factor_rows: Tensor, rank: int) -> Tensor:
    missing = rank - factor_rows.shape[1]
    return F.pad(factor_rows, (0, 0, 0, missing)) if missing else factor_rows


def _in_order(parts: Sequence[Part]) -> Tensor:
    joined = rows.in_order(parts, "result")
    # A factor may be the user's batch, or be shared with another layer's.
    return joined.clone() if joined is parts[0][1] else joined
