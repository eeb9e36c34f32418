"""What a step is taken from: the gradients and the factors of one process, or of all ranks."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._curvature.kfac.collector import BlockMoments, Collector
from diffparams._curvature.kfac.loss_scale import loss_scale
from diffparams._curvature.layout import BlockLayout, KroneckerFactors
from diffparams._map.distributed.collectives import Json
from diffparams._map.distributed.meeting import Meeting, pack_flags, set_on_any_rank
from diffparams._utils.numerics import wide_dtype


class Batch(NamedTuple):
    """The passes since the last step.

    Attributes:
        grads: The gradient of each parameter that has one.
        factors: Those of each block that the passes have reached.
        loss_scale: How many times larger than `grads` the backward passes' gradients were.
        was_watched: Whether the module has ever been seen to run.
        seed: Where the sampled targets' random numbers go on.
    """

    grads: dict[Tensor, Tensor]
    factors: dict[BlockLayout, KroneckerFactors]
    loss_scale: Tensor
    was_watched: bool
    seed: int


def local_batch(collector: Collector, params: Sequence[Tensor]) -> Batch:
    """Return the batch of this process."""
    factors = {}
    for layout, block in collector.blocks.items():
        factors[layout] = _factors(
            collector, block, rows=block.moments.row_count, loss_terms=block.loss_terms
        )
    return Batch(
        grads=_dense_grads(params),
        factors=factors,
        loss_scale=loss_scale(_scale_products(collector, params)),
        was_watched=collector.has_seen_a_call,
        seed=collector.seed,
    )


def _factors(
    collector: Collector,
    block: BlockMoments,
    *,
    rows: int | Tensor,
    loss_terms: int,
    share: float = 1,
) -> KroneckerFactors:
    """Return what `block` adds to the factors of a batch with so many `rows` and `loss_terms`.

    Args:
        share: The weight of this process's loss in that of the batch.
    """
    sums = block.moments.sums
    if collector.likelihood is None:
        # The gradients of a mean are those of its terms, divided by their number.
        grads = sums.grads * (share**2 * loss_terms)
    else:
        grads = sums.grads / loss_terms
    return KroneckerFactors(inputs=sums.inputs / rows, grads=grads)


def _dense_grads(params: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    return {param: param.grad.to_dense() for param in params if param.grad is not None}


def _scale_products(collector: Collector, params: Sequence[Tensor]) -> Tensor:
    zero = params[0].real.new_zeros((), dtype=wide_dtype(params[0].real.dtype))
    return collector.arrived.products(zero)


def non_finite(tensors: Sequence[Tensor]) -> list[bool]:
    """Return whether each tensor holds a NaN or an infinity, with one wait for the device."""
    if not tensors:
        return []
    # Zero times a finite number is zero, and times any other NaN.
    flags = [(0 * tensor).sum().isnan() for tensor in tensors]
    return torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()


def describe_parameter(param: Tensor, named: Mapping[str, Tensor]) -> str:
    """Return what an error calls `param`."""
    return next((repr(name) for name, other in named.items() if other is param), "a parameter")


class _RankReport(NamedTuple):
    """What a rank tells the others before any tensor travels.

    Attributes:
        loss_terms: How many terms its loss has.
        has_grad: The packed flags of the parameters that have a gradient.
        blocks: For each block that has moments, its key and its counts of rows and of terms. The
            key is its number if all ranks know the block, and else its layout.
    """

    loss_terms: int
    seed: int
    was_watched: bool
    has_grad: str
    blocks: list[Json]


class _BlockCounts(NamedTuple):
    rows: int
    loss_terms: int


def pooled_batch(
    meeting: Meeting, collector: Collector, params: Sequence[Tensor], known: Sequence[BlockLayout]
) -> Batch:
    """Return all ranks' batches as one, by a single all-reduce.

    A rank's loss is the mean of `n` of the `N` terms, so in the loss of all it counts `n / N`. That
    scales its gradients, and so its sum of `g g'` by the square, unless the targets were sampled.

    Args:
        known: The blocks that all ranks have had before.
    """
    named = collector.parameters
    blocks = {
        layout: block
        for layout, block in collector.blocks.items()
        if named[layout.weight].grad is not None
    }
    grads = _dense_grads(params)
    loss_terms = max((block.loss_terms for block in blocks.values()), default=0)
    if loss_terms == 0 and any(grad.any() for grad in grads.values()):
        loss_terms = collector.last_loss_terms
    if loss_terms == 0:
        # The mean loss of an empty batch is NaN.
        grads = {}
    _check_finite(grads, named)

    numbers = {layout: number for number, layout in enumerate(known)}
    report = _RankReport(
        loss_terms=loss_terms,
        seed=collector.seed,
        was_watched=collector.has_seen_a_call,
        has_grad=pack_flags(param in grads for param in params),
        blocks=[
            (numbers.get(layout, layout), block.moments.row_count, block.loss_terms)
            for layout, block in blocks.items()
        ],
    )
    reports = [_RankReport(*fields) for fields in meeting.meet(report)]
    counts = _total_counts(reports, known)
    share = loss_terms / max(1, sum(report.loss_terms for report in reports))
    has_grad = set_on_any_rank((report.has_grad for report in reports), len(params))
    used = list(itertools.compress(params, has_grad))

    summands = [_scale_products(collector, params)]
    for param in used:
        if param in grads:
            summands.append(grads[param] * share)
        else:
            summands.append(torch.zeros_like(param))
    for layout, total in counts.items():
        summands += _factor_summands(collector, layout, blocks.get(layout), total, share)

    sums = iter(meeting.ranks.all_reduce(summands))
    return Batch(
        loss_scale=loss_scale(next(sums)),
        grads={param: next(sums) for param in used},
        factors={
            layout: KroneckerFactors(inputs=next(sums), grads=next(sums)) for layout in counts
        },
        was_watched=any(report.was_watched for report in reports),
        seed=max(report.seed for report in reports),
    )


def _total_counts(
    reports: list[_RankReport], known: Sequence[BlockLayout]
) -> dict[BlockLayout, _BlockCounts]:
    """Return the rows and the terms on all ranks, of each block that any rank has reached."""
    all_loss_terms = sum(report.loss_terms for report in reports)
    counts: dict[BlockLayout, _BlockCounts] = {}
    for report in reports:
        for key, rows, loss_terms in report.blocks:
            if isinstance(key, int):
                layout = known[key]
            else:
                layout = BlockLayout(*key)
            # On a rank where no example took this branch, the loss still has its terms.
            total = counts.get(layout, _BlockCounts(rows=0, loss_terms=all_loss_terms))
            counts[layout] = _BlockCounts(
                rows=total.rows + rows, loss_terms=total.loss_terms + loss_terms - report.loss_terms
            )
    if not counts.keys() <= set(known):
        _check_disjoint({*known, *counts})
    return counts


def _factor_summands(
    collector: Collector,
    layout: BlockLayout,
    block: BlockMoments | None,
    total: _BlockCounts,
    share: float,
) -> list[Tensor]:
    weight = collector.parameters[layout.weight]
    dtype = wide_dtype(weight.dtype)
    if block is None:
        shapes = layout.factor_shapes(weight.shape, collector.max_size)
        return [weight.new_zeros(shape, dtype=dtype) for shape in shapes]
    factors = _factors(collector, block, rows=total.rows, loss_terms=total.loss_terms, share=share)
    return [factor.to(dtype) for factor in factors]


def _check_finite(grads: dict[Tensor, Tensor], named: Mapping[str, Tensor]) -> None:
    """Raise before the sum over the ranks, so that the error names the rank."""
    culprits = list(itertools.compress(grads, non_finite(list(grads.values()))))
    if culprits:
        raise RuntimeError(
            f"The gradient of {describe_parameter(culprits[0], named)} is not finite, so KFAC took "
            "no step and kept its state. Skip the batch, or lower lr."
        )


def _check_disjoint(layouts: set[BlockLayout]) -> None:
    """Raise if blocks overlap, which in one process the first use of some rows prevents."""
    for first, second in itertools.combinations(sorted(layouts, key=str), 2):
        if first.overlaps(second) or first.shares_bias(second):
            raise RuntimeError(
                f"The ranks use {first.weight!r} or its bias in different kinds of map, so their "
                "factors do not add up. Let every rank's first batch take the same path."
            )
