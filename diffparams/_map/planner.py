"""Choose how a cohort of clients runs: from shapes, the model's ops and the kind of device."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from diffparams._compile import backends, cache
from diffparams._map import costs, sizes, stages, thresholds
from diffparams._map.clients import Clients
from diffparams._map.groups import ClientGroup
from diffparams._map.job import Job, Options
from diffparams._map.plan import Plan
from diffparams._model import trees
from diffparams._model.batches import rows
from diffparams._model.batches.micro_batches import has_pieces
from diffparams._model.batches.mistakes import explaining_lists
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import Listed
from diffparams._model.gradient_terms import factoring_obstacle
from diffparams._model.inspection.survey import Profile, survey
from diffparams._model.model import Model, parts
from diffparams._torch import engine
from diffparams._utils import memory, scope
from diffparams._utils.accelerators import CPU_LOOP

UNCOMPILED = (
    "compile=True has no effect under a torch.func transform or forward mode, in another loss or "
    "in compiled code, all of which must see each op."
)
UNCOMPILED_PIECES = "compile=True has no effect on micro-batches: a program would hold them all."


def plan(job: Job, client_group: ClientGroup, shapes: int = 1, *, count: int | None = None) -> Plan:
    """For one of so many `shapes` of clients; or for `count` clients like the cohort's first."""
    options, count, why = job.options, count or len(client_group.positions), list[str]()
    if any(map(has_pieces, _sets(job, client_group))):
        return _for_pieces(options, count)
    compiled = options.compile and _compiles(job, client_group, count, shapes, why)
    factored = _factors(job, why)
    found = (
        _survey(job, client_group, count)
        if options.vmap is not False and scope.is_eager()
        else None
    )
    # A round that could be both factored and compiled is the one that is quicker.
    either = compiled and factored and job.demand.trains
    large = job.like.is_cpu and _bytes(job.model) >= thresholds.UNCOMPILED_SGD_BYTES
    in_native_code = compiled and not (either and large)
    size = _chunk_size(job, found, count, factored, in_native_code)
    if _vectorises(job, client_group, found, min(size, count), shapes, factored, why):
        if either:
            factored, compiled = large, in_native_code
            why.append(_COMPILED_SGD[compiled])
        if compiled and sizes.may_fill(job) and count % size:
            why.append(_COPIES[torch.is_grad_enabled()].format(size))
        return Plan(True, factored, compiled, size, tuple(why))
    if options.chunk_size:
        why.append("chunk_size has no effect in a loop, which holds one client at a time.")
    if compiled and found and (found.recurrent or found.attended):
        why.append("compile=True has no effect here: compiled code would lose the fused kernels.")
        compiled = False
    return Plan(False, False, compiled, 1, tuple(why))


def _sets(job: Job, client_group: ClientGroup) -> tuple[Any, ...]:
    """What the cohort, or its first client, trains on; and then what it is scored on, if any."""
    tree = client_group.members[0].batch if client_group.members else client_group.stacked
    return tree if job.demand.scores else (tree,)


def _for_pieces(options: Options, count: int) -> Plan:
    why = "Micro-batches run one at a time, and so do their clients."
    why = why if options.vmap is None else f"vmap={options.vmap} was given."
    size = min(options.chunk_size or count, count) if options.vmap else 1
    reasons = (why, *[UNCOMPILED_PIECES] * options.compile)
    return Plan(bool(options.vmap), False, False, size, reasons)


_FILLED = "Copies of a client fill a chunk up to {:,}, so that other numbers share its program."
_COPIES = {False: _FILLED, True: _FILLED + " They stay out unless its backward pass is linear."}
_COMPILED_SGD = {
    False: "compile=True has no effect: plain SGD on factors is quicker for a model of this size.",
    True: "A compiled step is quicker here than plain SGD on factors.",
}


def is_one_program(job: Job, client_groups: list[ClientGroup], *, added: int) -> bool:
    """Whether one compiled call does all the work, with so many copies, and makes the result."""
    count = len(client_groups[0].positions) + added
    found = plan(job, client_groups[0], count=count)
    whole = found.vectorised and found.compiled and found.chunk_size == count
    small = count * _bytes(job.model) < thresholds.COMPILED_RESULT_BYTES
    alike = len({like.dtype for like in job.templates}) == 1
    return whole and not job.demand.by_step and (job.demand.trains or (small and alike))


def runs_each(job: Job, client_groups: list[ClientGroup]) -> bool:
    """Whether a program for one client is to run for each. Their number plays no part in that."""
    steps, (module_spec, tensors) = job.demand.alone, parts(job.model)
    if not (steps and job.options.compile and job.like.is_cpu and can_run_each()):
        return False
    if job.model.batch_shape or job.options.chunk_size or isinstance(job.batches, Clients):
        return False
    updates = steps * len(job.model.params)
    if steps > 1 and (steps > thresholds.ALONE_STEPS or updates > thresholds.ALONE_UPDATES):
        return False
    if sum(tensor.nbytes for tensor in tensors[: module_spec.frozen.stop]) > thresholds.ALONE_BYTES:
        return False
    found = plan(job, client_groups[0], count=thresholds.ALONE_CLIENTS)
    return found.vectorised and found.compiled and not _CONVOLUTIONS & set(module_spec.classes)


_CONVOLUTIONS = {nn.Conv1d, nn.Conv2d, nn.Conv3d}
"""They stay torch's kernels, which a native loop over the clients cannot call."""


def can_run_each() -> bool:
    """Traced ops, which also stand in while a program is built in the background, are too slow."""
    return not scope.compiles_in_background() and bool(CPU_LOOP.get()) and backends.is_native(True)


def looped_at_once(job: Job) -> int:
    """How many clients' results a loop stacks before it hands them on."""
    if job.demand.graphs:
        return 1
    if torch.is_grad_enabled():
        # The graph holds them all anyway.
        return thresholds.STACKED_CLIENTS
    module_spec, tensors = parts(job.model)
    each = _bytes(job.model) + sum(t.numel() * t.itemsize for t in tensors[module_spec.buffers])
    return max(1, min(thresholds.STACKED_BYTES // max(each, 1), thresholds.STACKED_CLIENTS))


def queries_at_once(job: Job, client_groups: list[ClientGroup]) -> int:
    """How many cotangents go through a chunk's graph together."""
    weights, largest = _bytes(job.model), 0.0
    for client_group in client_groups:
        found = _survey(job, client_group, len(client_group.positions))
        each = found.activations * job.like.itemsize if found else thresholds.TRIFLING_ACTIVATIONS
        largest = max(largest, each * plan(job, client_group, len(client_groups)).chunk_size)
    budget = min(_budget(job), thresholds.CACHE_BYTES) if job.like.is_cpu else _budget(job)
    return max(1, int(budget // (weights + largest)))


def _budget(job: Job) -> float:
    """The most bytes that a chunk's forward pass may take on the job's device."""
    return min(memory.total(job.like.device), 2**38) / thresholds.SHARE_OF_MEMORY


def packs(job: Job) -> bool:
    """Whether the examples of separable clients run together, whatever the clients' sizes."""
    return _is_separable(job) and not _unpacked(job)


def examples_per_pack(job: Job, example: ClientGroup, count: int) -> int:
    """Of `count` like this one; 0 if they are not worth vectorising."""
    found = plan(job._replace(options=Options(job.options.vmap)), example, count=count)
    # All of them fit, so no client is too large.
    return found.vectorised * (2 * count if found.chunk_size == count else found.chunk_size)


def _is_separable(job: Job) -> bool:
    return isinstance(job.batches, Clients) and job.batches.separable


def _unpacked(job: Job) -> str | None:
    if job.demand.trains or not job.demand.differentiates:
        return "it is for client_grads and client_stats"
    if job.objective.has_aux or job.client_args or job.model.batch_shape:
        return "it needs shared weights, and no aux or client_args"
    if job.options.vmap is False or not scope.is_eager():
        return "it needs vmap, and values on which to check the promise"
    return _obstacle(job)


def _weights(model: Model) -> int:
    """How many numbers one client's parameters have, frozen ones included."""
    module_spec = parts(model)[0]
    return sum(shape.numel() for shape in module_spec.shapes[: module_spec.frozen.stop])


def _bytes(model: Model) -> int:
    """Of one client's trainable parameters."""
    module_spec, tensors = parts(model)
    return (
        sum(shape.numel() for shape in module_spec.shapes[module_spec.params]) * tensors[0].itemsize
    )


def _compiles(job: Job, client_group: ClientGroup, count: int, shapes: int, why: list[str]) -> bool:
    if not cache.can_run_compiled():
        why.append(UNCOMPILED)
    elif client_group.is_staged:
        why.append("compile=True has no effect on clients whose steps differ in number or shape.")
    elif shapes > 1 and count < thresholds.COMPILED_CLIENTS:
        why.append(
            f"compile=True has no effect on a shape that fewer than {thresholds.COMPILED_CLIENTS} "
            "clients have: they would not earn its compilation back."
        )
    else:
        return True
    return False


def _obstacle(job: Job) -> str | None:
    if job.objective.taps or engine.any_autocast():
        return "taps and autocast need the whole gradients"
    if job.demand.unfactored:
        return job.demand.unfactored
    return factoring_obstacle()


def _factors(job: Job, why: list[str]) -> bool:
    if obstacle := _obstacle(job):
        why.append(f"Nothing is factored: {obstacle}.")
    if _is_separable(job) and (cause := _unpacked(job)):
        why.append(f"separable=True has no effect: {cause}.")
    return not obstacle


def sample(job: Job, client_group: ClientGroup) -> tuple[Model, Any, tuple[Any, ...]]:
    """The first client's model, its batch for one gradient, and its `client_args`."""
    batch = next(next(client_group.parts(1)).apart())
    batch = batch[0] if job.demand.scores else batch
    if isinstance(batch, PerStep):
        batch = next(rows.each(batch.batches))
    elif isinstance(batch, Listed):
        batch = batch.batches[0]
    model, extra = next(
        rows.each(rows.select((job.model, job.client_args), client_group.positions[:1]))
    )
    return model, batch, extra


def _survey(job: Job, client_group: ClientGroup, count: int) -> Profile | None:
    """None for a job that is too small to be worth the run."""
    given = _sets(job, client_group)[0]
    tree = given.batches[0] if isinstance(given, Listed) else given
    tensors, axes = trees.split(tree)[0], (not client_group.members) + isinstance(tree, PerStep)
    if any(0 in tensor.shape[:axes] for tensor in tensors):
        return None
    shapes = [tensor.shape[axes:] for tensor in tensors]
    if job.client_args:
        shapes += [tensor.shape[1:] for tensor in trees.split(job.client_args)[0]]
    module_spec = parts(job.model)[0]
    weights = _weights(job.model)
    numbers = sum(shape.numel() for shape in shapes)
    small = weights <= thresholds.TRIFLING_WEIGHTS and numbers <= thresholds.TRIFLING_BATCH
    small &= count * (weights + numbers) <= thresholds.TRIFLING_JOB
    if small and not any(issubclass(cls, nn.RNNBase) for cls in module_spec.classes):
        return None
    with explaining_lists(job.demand.trains and given, "batch"):
        return survey(
            job.objective, job.model, functools.partial(sample, job, client_group), shapes
        )


def _chunk_size(job: Job, found: Profile | None, count: int, factored: bool, compiled: bool) -> int:
    fills = compiled and sizes.may_fill(job)
    if given := job.options.chunk_size:
        return min(given, sizes.rounded(count) if fills else count)
    most = _most_clients(job, found, count, factored, compiled)
    return sizes.filled(count, most) if fills else sizes.balanced(count, most, compiled=compiled)


def _most_clients(
    job: Job, found: Profile | None, count: int, factored: bool, compiled: bool
) -> int:
    """How many fit in a chunk."""
    if found is None or (torch.is_grad_enabled() and not job.demand.graphs):
        # A graph keeps every chunk's activations anyway.
        return count
    each = costs.numbers_held(job, found, factored) * job.like.itemsize
    budget = _budget(job)
    if job.like.is_cpu:
        # Each chunk reads all the weights, and must do enough work to pay for that.
        weights = _weights(job.model)
        enough = max(thresholds.CACHE_BYTES, 4 * weights * job.like.itemsize)
        budget = min(budget, enough, thresholds.MOST_CPU_BYTES)
        if compiled and job.demand.trains:
            budget /= thresholds.COMPILED_STEP_SHARE
    return max(1, int(budget // max(each, 1)))


def _vectorises(
    job: Job,
    client_group: ClientGroup,
    found: Profile | None,
    size: int,
    shapes: int,
    factored: bool,
    why: list[str],
) -> bool:
    choice, staged, company = job.options.vmap, client_group.is_staged, float(size)
    if staged and choice is None:
        # The longest clients come first, and take most of the time.
        company = stages.mean_clients_per_step(client_group.members[:size])
    if choice is not None:
        reason = f"vmap={choice} was given."
    elif not scope.is_eager():
        choice, reason = (
            True,
            "Under a transform or in a trace, a loop has no fused kernels either.",
        )
    elif not job.like.is_cpu:
        choice, reason = True, "On an accelerator, launching kernels costs more than running them."
    elif found is None:
        choice = (
            shapes <= thresholds.MANY_SHAPES and not staged
        ) or company > thresholds.FEW_CLIENTS
        reason = "The job is small, so Python's cost per op decides, and a chunk pays it once."
        reason = reason if choice else "Too few clients have this shape to pay for starting vmap."
    elif found.activations * job.like.itemsize > thresholds.MOST_CPU_BYTES / 2:
        choice, reason = False, "One client's activations are as large as a chunk's may be."
    else:
        choice, reason = costs.compare(job, found, company, factored, staged)
    why.insert(0, reason)
    return choice
