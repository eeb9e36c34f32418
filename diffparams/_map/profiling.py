"""Measure one client of a group, so that the planner knows the size of its forward pass."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping

import torch
from torch import nn

from diffparams._map import thresholds
from diffparams._map.client_job import Job, Purpose
from diffparams._map.grouping import ClientGroup
from diffparams._model import trees
from diffparams._model.batches import rows
from diffparams._model.batches.mistakes import explaining_lists
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import ListedSteps, Steps
from diffparams._model.inspection import (
    LossCall,
    Profile,
    WeightRows,
    profile,
    weight_rows,
)
from diffparams._model.model import Model, spec_of
from diffparams._model.vectorise import ClientInputs
from diffparams._utils.pytrees import PyTree


def batch_sets(job: Job, group: ClientGroup) -> tuple[PyTree, ...]:
    """Return what the group or its first member trains on, and then what it is scored on."""
    batches = group.stacked
    if group.members:
        batches = group.members[0].batch
    if job.purpose is Purpose.ADAPT_AND_SCORE:
        return batches
    return (batches,)


def first_client(job: Job, group: ClientGroup) -> ClientInputs:
    """Return the inputs of the first gradient that the group's first client takes."""
    batch = group.first_batch()
    if job.purpose is Purpose.ADAPT_AND_SCORE:
        batch, _ = batch
    if isinstance(batch, PerStep):
        batch = next(rows.each(batch.batches))
    elif isinstance(batch, ListedSteps):
        batch = batch.batches[0]
    selected = rows.select((job.model, job.client_args), group.positions[:1])
    model, client_args = next(rows.each(selected))
    return ClientInputs(model=model, batch=batch, client_args=client_args)


def profile_group(job: Job, group: ClientGroup, count: int) -> Profile | None:
    """Profile the group's first client; or return None if `count` of them are a small job."""
    training_data = batch_sets(job, group)[0]
    shapes = _shapes_for_one_gradient(job, group, training_data)
    if shapes is None or _is_small(job, shapes, count):
        return None

    def sample() -> tuple[Model, PyTree, tuple[PyTree, ...]]:
        client = first_client(job, group)
        return client.model, client.batch, client.client_args

    with explaining_lists(training_data if job.trains else None, "batch"):
        return profile(job.objective.loss, job.model, job.objective.args, shapes, sample)


def step_count(job: Job, group: ClientGroup) -> int | None:
    """Return how many steps the group's first client takes, or None if that is not known.

    A step whose batch is larger than the first counts as several.
    """
    data = batch_sets(job, group)[0]
    if isinstance(data, ListedSteps):
        sizes = [sum(tensor.numel() for tensor in trees.tensors_in(batch)) for batch in data]
        return max(len(data), math.ceil(sum(sizes) / max(sizes[0], 1)))
    if isinstance(data, PerStep):
        time_axis = 0 if group.members else 1
        return next((tensor.shape[time_axis] for tensor in trees.tensors_in(data)), None)
    if isinstance(data, Steps):
        return None
    return 1 if job.steps.length is None else job.steps.length


def has_larger_steps(job: Job, group: ClientGroup) -> bool:
    """Return whether a later batch of the group is longer than its first one along some axis."""
    sources = [batch_sets(job, group)[0]]
    if not isinstance(sources[0], ListedSteps):
        return False
    if group.has_unequal_steps:
        sources = [member.batch for member in group.members]
    first, *later = [_sizes(batch) for source in sources for batch in source]
    return any(len(sizes) != len(first) or any(map(operator.gt, sizes, first)) for sizes in later)


def _sizes(batch: PyTree) -> list[int]:
    return [size for tensor in trees.tensors_in(batch) for size in tensor.shape]


def rows_of_weights(
    job: Job, group: ClientGroup, slots: tuple[int, ...]
) -> Mapping[int, WeightRows]:
    """Return the `weight_rows` of the first step of the group's first client."""
    loss, args = job.objective.loss, job.objective.args
    shapes = _shapes_for_one_gradient(job, group, batch_sets(job, group)[0])

    def sample() -> LossCall:
        client = first_client(job, group)
        return LossCall(loss, client.model, client.batch, (*args, *client.client_args))

    return weight_rows(loss, job.model, args, shapes or (), sample, slots=slots)


def _shapes_for_one_gradient(job: Job, group: ClientGroup, data: PyTree) -> list[torch.Size] | None:
    """Return the shapes of one client's batch and `client_args`, or None if it takes no step."""
    if isinstance(data, ListedSteps):
        if not data.batches:
            return None
        data = data.batches[0]
    leading_axes = 0
    if not group.members:
        # The batches are stacked.
        leading_axes += 1
    if isinstance(data, PerStep):
        leading_axes += 1

    tensors, _ = trees.split(data)
    if any(0 in tensor.shape[:leading_axes] for tensor in tensors):
        return None
    shapes = [tensor.shape[leading_axes:] for tensor in tensors]
    if job.client_args:
        client_tensors, _ = trees.split(job.client_args)
        shapes += [tensor.shape[1:] for tensor in client_tensors]
    return shapes


def _is_small(job: Job, shapes: list[torch.Size], count: int) -> bool:
    weights = job.weight_count
    batch = sum(shape.numel() for shape in shapes)
    if weights > thresholds.SMALL_WEIGHTS or batch > thresholds.SMALL_BATCH:
        return False
    if count * (weights + batch) > thresholds.SMALL_JOB:
        return False
    # Under `vmap` even a small recurrent layer becomes a long loop of cells.
    return not any(issubclass(cls, nn.RNNBase) for cls in spec_of(job.model).classes)
