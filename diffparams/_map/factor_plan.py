"""Choose which weights stay a base plus factors through the clients' steps, and for how many.

A step adds as many rows to a weight's factors as the weight was applied to. With `r` rows so far,
an `m` by `n` matrix costs a client `r (m + n)` numbers in place of `m n`.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffparams._map import profiling, thresholds
from diffparams._map.client_job import Job, Purpose
from diffparams._map.grouping import ClientGroup
from diffparams._model.gradient_terms import factoring_obstacle
from diffparams._model.inspection import WeightRows
from diffparams._model.model import bases_of, spec_of
from diffparams._torch import faking

_MOST_NAMES_SHOWN = 4


class FactorSize(NamedTuple):
    """A weight stays factored while its factors have at most the `rows` of so many `steps`."""

    rows: WeightRows
    steps: int

    def numbers(self, shape: torch.Size) -> int:
        """Return the size of the factors after those steps."""
        return self.steps * _numbers_per_step(self.rows, shape)


class FactorPlan(NamedTuple):
    """How the weights are kept during the steps.

    Attributes:
        sizes: For each trainable parameter, the size of its factors, or None if it is dense.
        steps: The number of steps. A weight whose size has fewer is formed on the way.
        is_fixed: Whether the factors have their last size from the start, with rows of zeros. A
            compiled or a replayed step needs that, and so do clients that train in stages.
    """

    sizes: tuple[FactorSize | None, ...]
    steps: int
    is_fixed: bool

    def spared_numbers(self, shapes: Sequence[torch.Size]) -> float:
        """Return how many numbers of the weights a client does without, in an average step."""
        return sum(
            shape.numel() * size.steps / self.steps
            for size, shape in zip(self.sizes, shapes, strict=False)
            if size is not None
        )

    def factor_numbers(self, shapes: Sequence[torch.Size]) -> int:
        """Return how many numbers a client's factors have at most."""
        pairs = zip(self.sizes, shapes, strict=False)
        return sum(size.numbers(shape) for size, shape in pairs if size is not None)


class FactorChoice(NamedTuple):
    """The plan, if any weight stays factored, and sentences that say which do."""

    plan: FactorPlan | None
    reasons: tuple[str, ...] = ()


def choose_factors(job: Job, group: ClientGroup, count: int, *, compiled: bool) -> FactorChoice:
    """Decide weight by weight, for `count` clients like the group's first under `vmap`."""
    if not job.trains or job.options.vmap is False:
        return FactorChoice(None)
    slots = _large_matrices(job, count)
    steps = profiling.step_count(job, group) if slots else None
    if not steps:
        return FactorChoice(None)
    is_compiled_by_step = compiled and not _fit_in_one_program(job, steps)
    is_fixed = job.steps.replayed or group.has_unequal_steps or is_compiled_by_step
    obstacle = job.steps.dense_because or factoring_obstacle()
    if obstacle is None and is_fixed and profiling.has_larger_steps(job, group):
        obstacle = "factors of a fixed size would have no room for a batch larger than the first"
    if obstacle is not None:
        return FactorChoice(None, (f"Each client has dense weights: {obstacle}.",))

    spec = spec_of(job.model)
    # Dense steps would be in place, which they cannot be beside factored ones or after them.
    in_place = job.purpose is Purpose.TRAIN and not torch.is_grad_enabled()
    share = thresholds.FACTORED_SHARE_IN_PLACE if in_place else thresholds.FACTORED_SHARE
    rows = profiling.rows_of_weights(job, group, slots)
    sizes: list[FactorSize | None] = [None] * spec.params.stop
    names = collections.defaultdict(list)
    for slot in slots:
        fate = "Dense, as the loss reads more of them than linear maps and lookups do"
        if slot in rows:
            kept = _steps_that_pay(rows[slot], spec.shapes[slot], steps, share)
            fate = "Dense, as their factors would not be much smaller"
            if kept == steps or (kept > 0 and not is_fixed and not in_place):
                sizes[slot] = FactorSize(rows=rows[slot], steps=kept)
                fate = _fate_of_factored(rows[slot], kept, steps)
        names[fate].append(spec.names[slot])

    reasons = tuple(f"{fate}: {_listed(members)}." for fate, members in names.items())
    if not any(sizes):
        return FactorChoice(None, reasons)
    plan = FactorPlan(sizes=tuple(sizes), steps=steps, is_fixed=is_fixed)
    spared_bytes = plan.spared_numbers(spec.shapes) * job.dtype.itemsize
    if in_place and spared_bytes < thresholds.SPARED_TO_BEAT_IN_PLACE * job.trainable_bytes:
        return FactorChoice(None, ("Each client has dense weights, most of which it needs.",))
    return FactorChoice(plan, reasons)


def _fit_in_one_program(job: Job, steps: int) -> bool:
    """Return whether the steps are so few that a program of them all compiles quickly."""
    if not job.steps.vmap_inside:
        return True
    updates = steps * len(spec_of(job.model).param_names)
    is_short = steps <= thresholds.NATIVE_STEPS and updates <= thresholds.WRITTEN_OUT_UPDATES
    return is_short and not job.options.progress


def _large_matrices(job: Job, count: int) -> tuple[int, ...]:
    """Return the slots of the weights whose copies would cost more than the ops on factors."""
    spec = spec_of(job.model)
    least = thresholds.FACTORED_NUMBERS if job.is_on_cpu else thresholds.FACTORED_NUMBERS_ON_DEVICE
    slots = []
    for slot, base in enumerate(bases_of(job.model)[spec.params]):
        shape = spec.shapes[slot]
        if len(shape) < 2 or count * shape.numel() < least or slot in job.steps.dense_slots:
            continue
        # In half precision, each step must round the weight.
        is_precise = base.dtype in (torch.float32, torch.float64)
        is_usual = type(base) in (Tensor, nn.Parameter) or faking.is_fake(base)
        if is_precise and is_usual and spec.kinds[slot].cls is nn.Parameter:
            slots.append(slot)
    return tuple(slots)


def _numbers_per_step(rows: WeightRows, shape: torch.Size) -> int:
    width = shape[1:].numel()
    return rows.mapped * (shape[0] + width) + rows.looked_up * width


def _steps_that_pay(rows: WeightRows, shape: torch.Size, steps: int, share: float) -> int:
    """Return for how many of the `steps` the weight's factors stay within a `share` of its size."""
    if len(shape) > 2:
        share *= thresholds.CONVOLUTION_DISCOUNT
    if rows.mapped or rows.looked_up:
        steps = min(steps, int(share * shape.numel() / _numbers_per_step(rows, shape)))
    if rows.looked_up:
        # Each id that is looked up is compared with all those among the factors.
        steps = min(steps, thresholds.MATCHES_PER_ROW * shape[0] // rows.looked_up**2)
    return steps


def _fate_of_factored(rows: WeightRows, kept: int, steps: int) -> str:
    fate = f"Shared weights plus factors of rank {kept * sum(rows):,}"
    if kept < steps:
        fate += f", and dense after step {kept + 1} of {steps}"
    return fate


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_NAMES_SHOWN])
    if len(names) > _MOST_NAMES_SHOWN:
        text += f" and {len(names) - _MOST_NAMES_SHOWN} more"
    return text
