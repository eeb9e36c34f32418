"""Products with the Hessian or the Fisher matrix of all clients, in the memory of one chunk."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._clients import features, gradients
from diffparams._clients.gradients import Gradients
from diffparams._map import executor, planner, thresholds
from diffparams._map.job import Demand, Job
from diffparams._model import cotangents
from diffparams._model.batches import rows
from diffparams._model.model import with_tensors
from diffparams._ops import terms
from diffparams._utils.accelerators import FOLDED

_SECOND_ORDER = Demand(graphs=2)


def fisher(job: Job, vectors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The clients' losses, and the sum of `g (g . v)` over their gradients `g`."""
    totals = list(map(torch.zeros_like, vectors))

    def add(found: Gradients, _: None) -> Tensor:
        kept = zip(features.compacted(found, job.templates), vectors, totals, strict=True)
        used = [(terms.widen(own[0]), vector, total) for own, vector, total in kept if own]
        dots = functools.reduce(torch.add, (terms.dots(term, vector) for term, vector, _ in used))
        for term, _vector, total in used:
            total.add_(terms.weighted_sums(term, dots))
        return found.outputs.losses

    with torch.no_grad():
        return losses_of(gradients.run(job, add)), totals


def hessian(job: Job, vectors: list[Tensor], at_once: int) -> tuple[Tensor, list[Tensor]]:
    """The clients' losses, and the products with the Hessian of their sum, `at_once` at a time."""
    totals = list(map(torch.zeros_like, vectors))
    params = [param.detach().requires_grad_() for param in job.model.params.values()]
    job = job._replace(model=with_tensors(job.model, params=params), demand=_SECOND_ORDER)

    def add(found: Gradients, _: None) -> Tensor:
        ones = torch.ones_like(losses := found.outputs.losses.detach())
        sums = [[terms.weighted_sum(term, ones) for term in own] for own in found.terms]
        pairs = zip(sums, vectors, strict=True)
        roots = [(part, v) for own, v in pairs for part in own if part.requires_grad]

        def pulled(seeds: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
            outputs = [part for part, _ in roots]
            return torch.autograd.grad(outputs, params, seeds, True, allow_unused=True)

        for start in range(0, len(vectors[0]) * bool(roots), at_once):
            some = slice(start, start + at_once)
            seeds = [v[some].to(part.dtype) for part, v in roots]
            with _folding(seeds):
                products = cotangents.mapped(pulled, seeds)
            for total, product in zip(totals, products, strict=True):
                if product is not None:
                    total[some] += product
        return losses

    with torch.enable_grad():
        return losses_of(gradients.run(job, add)), totals


def _folding(seeds: list[Tensor]) -> contextlib.AbstractContextManager[Any]:
    pays = seeds[0].is_cpu and len(seeds[0]) >= thresholds.FOLDED_QUERIES
    return fast.Folding() if pays and (fast := FOLDED.get()) else contextlib.nullcontext()


def queries_at_once(job: Job) -> int:
    """For `hessian`."""
    job = job._replace(demand=_SECOND_ORDER)
    with torch.enable_grad():
        return planner.queries_at_once(job, executor.first_groups(job))


def losses_of(parts: Iterable[rows.Part]) -> Tensor:
    """Do the work, of which each part gives its clients' losses."""
    return rows.in_order(list(parts), "losses")
