"""A step's gradients and factors, as those of all ranks' batches in one."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._curvature.blocks import Layout
from diffparams._curvature.collector import Collector
from diffparams._map.distributed import crossing
from diffparams._map.distributed.meeting import Meeting

Factors = dict[Layout, tuple[Tensor, Tensor]]


class Pooled(NamedTuple):
    """What every rank takes its step from."""

    grads: dict[Tensor, Tensor]
    factors: Factors
    seed: int


class _Report(NamedTuple):
    terms: int
    seed: int
    with_grad: str
    blocks: list[Any]
    """For each block that has moments: its layout or its number, its rows and its terms."""


def pooled(
    meeting: Meeting,
    collector: Collector,
    params: Sequence[Tensor],
    known: Sequence[Layout],
    sampled: bool,
    largest: int,
) -> Pooled:
    """One all-reduce. `known` are the blocks that all ranks have had before.

    A rank's loss is the mean of `n` of the `N` terms, so in the loss of all it counts `n / N`. That
    scales its gradients, and so its sum of `g g^T` by the square, unless the targets were sampled.
    """
    named = collector.parameters
    moments = {k: m for k, m in collector.moments.items() if named[k.weight].grad is not None}
    grads = {p: p.grad.to_dense() for p in params if p.grad is not None}
    terms = max((own.terms for own in moments.values()), default=0)
    if not terms and any(grad.any() for grad in grads.values()):
        terms = collector.last_terms()
    if not terms:
        # The mean loss of an empty batch is NaN.
        grads = {}
    _check_finite(grads, named)
    numbers = {layout: number for number, layout in enumerate(known)}
    blocks = [(numbers.get(k, k), own.rows, own.terms) for k, own in moments.items()]
    report = _Report(terms, collector.seed, crossing.bits(p in grads for p in params), blocks)
    reports = [_Report(*fields) for fields in meeting.meet(report)]

    counts: dict[Layout, dict[int, list[int]]] = {}
    for index, report in enumerate(reports):
        for key, *sizes in report.blocks:
            layout = known[key] if isinstance(key, int) else Layout(*key)
            counts.setdefault(layout, {})[index] = sizes
    if not counts.keys() <= set(known):
        _check_apart({*known, *counts})
    share = terms / max(1, sum(report.terms for report in reports))
    flags = crossing.on_any((report.with_grad for report in reports), len(params))
    used = list(itertools.compress(params, flags))

    own = [grads[p] * share if p in grads else torch.zeros_like(p) for p in used]
    for layout, by_rank in counts.items():
        weight = named[layout.weight]
        dtype = torch.promote_types(weight.dtype, torch.float32)
        if layout not in moments:
            own += [weight.new_zeros(s, dtype=dtype) for s in layout.shapes(weight.shape, largest)]
            continue
        rows = sum(sizes[0] for sizes in by_rank.values())
        # On a rank where no example took this branch, the loss still has its terms.
        total = sum(by_rank[i][1] if i in by_rank else r.terms for i, r in enumerate(reports))
        a, g = (part.to(dtype) for part in moments[layout].sums)
        own += [a / rows, g / total if sampled else g * (share**2 * total)]
    sums = iter(meeting.ranks.add_up(own))
    means = {param: next(sums) for param in used}
    factors = {layout: (next(sums), next(sums)) for layout in counts}
    return Pooled(means, factors, max(report.seed for report in reports))


def _check_finite(grads: dict[Tensor, Tensor], named: Mapping[str, Tensor]) -> None:
    """Before the sum, so that the error names the rank."""
    marks = [(0 * grad).sum().isnan() for grad in grads.values()]
    flags = torch.stack([mark.to(marks[0].device) for mark in marks]).tolist() if marks else []
    for param in itertools.compress(grads, flags):
        name = next((repr(n) for n, p in named.items() if p is param), "a parameter")
        raise RuntimeError(
            f"The gradient of {name} is not finite, so KFAC took no step and kept its state. "
            "Skip the batch, or lower lr."
        )


def _check_apart(layouts: set[Layout]) -> None:
    """In one process, the first use of some rows decides what kind of map they are."""
    for one, other in itertools.combinations(sorted(layouts, key=str), 2):
        same_bias = one.bias is not None and one.bias == other.bias
        if one.overlaps(other) or (
            same_bias and (one.weight != other.weight or one[-1] == other[-1])
        ):
            raise RuntimeError(
                f"The ranks use {one.weight!r} or its bias in different kinds of map, so their "
                "factors do not add up. Let every rank's first batch take the same path."
            )
