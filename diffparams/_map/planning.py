"""`make_plan`: choose how a job runs, from its shapes, the model's ops and the kind of device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from diffparams._compile import cache
from diffparams._map import (
    chunk_sizes,
    cost_model,
    grad_mode,
    grouping,
    native,
    packing,
    profiling,
    separability,
    stages,
    thresholds,
)
from diffparams._map.client_job import Job, Options
from diffparams._map.clients import Client, Clients, check_count
from diffparams._map.cost_model import Choice
from diffparams._map.examples import LoadedExamples
from diffparams._map.factor_plan import FactorPlan, choose_factors
from diffparams._map.failures import explaining_failures
from diffparams._map.group_plan import Execution, GroupPlan, JobPlan
from diffparams._map.grouping import ClientGroup
from diffparams._map.obstacles import obstacle_to_factoring, obstacle_to_packing
from diffparams._model.batches import checks, rows
from diffparams._model.batches.micro_batches import has_pieces
from diffparams._model.inspection import Profile
from diffparams._model.model import spec_of
from diffparams._utils import call_context

UNCOMPILED_INSIDE = (
    "compile=True has no effect under a torch.func transform or forward mode, in another loss or "
    "in compiled code, all of which must see each op."
)
UNCOMPILED_MICRO_BATCHES = (
    "compile=True has no effect on micro-batches: a program would hold them all."
)


def make_plan(job: Job) -> JobPlan:
    """Sort the clients of a checked job into groups, and choose how each group runs.

    The plan depends on whether gradients are enabled, so call this in the mode of the run.
    """
    if job.client_count == 0:
        return JobPlan([])
    if isinstance(job.batches, LoadedExamples) and not job.trains:
        return JobPlan(_plan_blocks(job, job.batches))
    if isinstance(job.batches, Clients):
        return JobPlan(_plan_as_read(job, job.batches))

    assert job.client_count is not None
    if job.subset is None:
        group = ClientGroup(range(job.client_count), stacked=job.batches)
    else:
        group = ClientGroup(job.subset, stacked=rows.select(job.batches, job.subset))
    with explaining_failures(job, group, group.positions[:1]):
        if _suits_native_loop(job, group):
            return JobPlan([_plan_native_loop(job, group)], is_native=True)
        return JobPlan([_plan_group(job, group, count=group.size)])


def queries_at_once(job: Job) -> int:
    """Return how many vectors of a Hessian's product may go through a chunk's graph together."""
    if isinstance(job.batches, Clients):
        job = with_first_clients(job)
    largest_chunk = 0.0
    for plan in make_plan(job):
        if any(map(has_pieces, profiling.batch_sets(job, plan.group))):
            # The user has said that one piece is as much as fits.
            return 1
        profile = profiling.profile_group(job, plan.group, plan.group.size)
        client_bytes: float = thresholds.SMALL_ACTIVATIONS
        if profile is not None:
            client_bytes = profile.activations * job.dtype.itemsize
        together = 1 if plan.execution is Execution.LOOP else plan.chunk_size
        largest_chunk = max(largest_chunk, client_bytes * together)

    budget = chunk_sizes.memory_budget(job)
    if job.is_on_cpu:
        budget = min(budget, thresholds.CACHE_BYTES)
    return max(1, int(budget // (job.trainable_bytes + largest_chunk)))


def with_first_clients(job: Job) -> Job:
    """Return the job with only as many of its `clients(...)` as a run reads at first."""
    return job._replace(batches=job.batches.first_part(job.options.chunk_size), expected=None)


def _plan_as_read(job: Job, source: Clients) -> Iterator[GroupPlan]:
    for clients in _read_clients(job, source):
        if job.subset is not None:
            chosen = set(job.subset)
            clients = [client for client in clients if client.position in chosen]
        if source.separable:
            yield from _plan_separable(job, clients)
        else:
            yield from _plan_by_shapes(job, clients)


def _plan_blocks(job: Job, source: LoadedExamples) -> Iterator[GroupPlan]:
    """Plan a loader's examples, which come stacked, and so need not be taken apart."""
    count = 0
    check = grad_mode.refuse_data_grad if job.refuses_data_grad else None
    for positions, stacked in source.blocks(job.options.chunk_size, check):
        count = positions.stop
        check_count(count, job.expected, so_far=True)
        checks.check_devices(model=job.model, batches=stacked)
        group = ClientGroup(positions, stacked=stacked)
        if job.subset is not None:
            chosen = [position for position in job.subset if position in positions]
            if not chosen:
                continue
            places = [position - positions.start for position in chosen]
            group = ClientGroup(chosen, stacked=rows.select(stacked, places))
        with explaining_failures(job, group, group.positions[:1]):
            plan = _plan_group(job, group, count=group.size)
        yield plan
    check_count(count, job.expected)


def _plan_separable(job: Job, clients: Sequence[Client]) -> Iterator[GroupPlan]:
    """Pack the examples of those clients for which that pays, and plan the rest by their shapes."""
    groups = []
    obstacle = obstacle_to_packing(job)
    if obstacle is None:
        # This refuses a malformed batch before the loss is tried.
        groups = grouping.group_by_example(clients)
        obstacle = separability.obstacle_in_loss(job, clients)
    if obstacle is not None:
        note = f"separable=True has no effect: {obstacle}."
        for plan in _plan_by_shapes(job, clients):
            yield plan._replace(reasons=(*plan.reasons, note))
        return

    packs = [plan for group in groups for plan in _plan_packs(job, group)]
    yield from packs
    packed = {position for plan in packs for position in plan.group.positions}
    yield from _plan_by_shapes(job, [client for client in clients if client.position not in packed])


def _plan_by_shapes(job: Job, clients: Sequence[Client]) -> Iterator[GroupPlan]:
    if job.steps.in_stages:
        groups = grouping.group_by_step(clients)
    else:
        groups = grouping.group_by_shapes(clients)
    for group in groups:
        with explaining_failures(job, group, group.positions[:1]):
            plan = _plan_group(job, group, count=group.size, group_count=len(groups))
        yield plan


def _plan_packs(job: Job, group: ClientGroup) -> Iterator[GroupPlan]:
    """Plan the clients of `group` that are small enough to share a chunk of examples."""
    total = sum(grouping.example_count(client) for client in group.members)
    example = grouping.group_of([packing.first_example(group.members[0])])
    job_of_examples = job._replace(options=Options(vmap=job.options.vmap))
    example_plan = _plan_group(job_of_examples, example, count=total)
    if example_plan.execution is not Execution.VMAP:
        return

    most = example_plan.chunk_size
    clients = group.members
    if most < total:
        clients = [client for client in clients if 2 * grouping.example_count(client) <= most]
    reasons = ["The examples of separable clients run together, as many as fit in a chunk."]
    if job.options.compile:
        reasons.append("compile=True has no effect on separable clients.")
    packs = packing.into_packs(clients, most_examples=most, most_clients=job.options.chunk_size)
    for pack in packs:
        pack_group = grouping.group_of(pack)
        yield GroupPlan(
            pack_group, Execution.PACKED, len(pack), factored=True, reasons=tuple(reasons)
        )


def _read_clients(job: Job, source: Clients) -> Iterator[Sequence[Client]]:
    """Yield and check the clients: all at once if they are listed, or else some at a time."""
    count = 0
    device = job.device
    check = None
    if job.refuses_data_grad:
        check = grad_mode.refuse_data_grad
    for clients in source.read_ahead(job.options.chunk_size, check):
        count += len(clients)
        check_count(count, job.expected, so_far=True)
        for client in clients:
            if any(tensor.device != device for tensor in client.tensors):
                checks.check_devices(model=job.model, **{client.name: client.batch})
        yield clients
    check_count(count, job.expected)


def _suits_native_loop(job: Job, group: ClientGroup) -> bool:
    if not native.is_candidate(job) or not native.is_small_enough(job):
        return False
    # One program serves any number of clients, so their real number must play no part.
    plan = _plan_group(job, group, count=thresholds.NATIVE_CLIENTS)
    return plan.execution is Execution.VMAP and plan.compiled


def _plan_native_loop(job: Job, group: ClientGroup) -> GroupPlan:
    vectorised_job = job._replace(options=job.options._replace(vmap=True))
    plan = _plan_group(vectorised_job, group, count=group.size)
    reason = (
        "One client's program serves any number of clients, in a native loop, unless the loss "
        "draws random numbers or needs a kernel of torch's."
    )
    # The first reason says that vmap=True was given, as it was just above.
    _, *other_reasons = plan.reasons
    return plan._replace(execution=Execution.NATIVE, reasons=(reason, *other_reasons))


def _plan_group(job: Job, group: ClientGroup, *, count: int, group_count: int = 1) -> GroupPlan:
    """Plan `count` clients like the group's first, in a job with `group_count` groups."""
    if any(has_pieces(batch) for batch in profiling.batch_sets(job, group)):
        return _plan_micro_batches(job, group, count)

    profile = None
    if job.options.vmap is not False and call_context.is_eager():
        profile = profiling.profile_group(job, group, count)
    notes: list[str] = []
    compiled = job.options.compile
    if compiled:
        note = _why_uncompiled(job, group, profile, count, group_count)
        if note is not None:
            notes.append(note)
            compiled = False
    factoring_obstacle = obstacle_to_factoring(job)
    factored = factoring_obstacle is None

    factors, about_weights = choose_factors(job, group, count, compiled=compiled)
    if factors is not None:
        size = chunk_sizes.vmap_chunk_size(
            job, profile, count, factored=False, compiled=compiled, factors=factors
        )
        choice = _choose_vmap(job, group, profile, min(size, count), group_count, factors=factors)
        if choice.vectorise:
            reasons = (choice.reason, *notes, *about_weights)
            return GroupPlan(
                group,
                Execution.VMAP,
                size,
                factored=True,
                compiled=compiled,
                reasons=reasons,
                factors=factors,
            )
    elif about_weights:
        notes += about_weights
    elif not factored:
        notes.append(f"Nothing is factored: {factoring_obstacle}.")

    # Steps in place can take factored gradients or be compiled, but not both.
    must_pick_one = job.trains and compiled and factored
    prefers_factors = must_pick_one and _is_large_for_compiled_steps(job)
    compiles_stages = compiled and group.has_unequal_steps
    has_one_size = compiled and not prefers_factors and not compiles_stages
    size = chunk_sizes.vmap_chunk_size(
        job, profile, count, factored=factored, compiled=has_one_size
    )
    choice = _choose_vmap(job, group, profile, min(size, count), group_count, factored=factored)
    notes.insert(0, choice.reason)
    if not choice.vectorise:
        return _plan_loop(job, group, profile, notes, compiled=compiled)

    if prefers_factors:
        compiled = False
        notes.append(
            "compile=True has no effect: plain SGD on factors is quicker for a model of this size."
        )
    elif compiles_stages:
        notes.append(
            "Steps are compiled for the commonest shape of batch, and for any other that "
            f"{thresholds.COMPILED_CLIENTS} batches have."
        )
    elif must_pick_one:
        factored = False
        notes.append("A compiled step is quicker here than plain SGD on factors.")
    if has_one_size and chunk_sizes.may_add_copies() and count % size:
        notes.append(
            f"Copies of a client fill a chunk up to {size:,}, so that other numbers share its "
            "program."
        )
    return GroupPlan(
        group, Execution.VMAP, size, factored=factored, compiled=compiled, reasons=tuple(notes)
    )


def _plan_loop(
    job: Job, group: ClientGroup, profile: Profile | None, notes: list[str], *, compiled: bool
) -> GroupPlan:
    if job.options.chunk_size:
        notes.append("chunk_size has no effect in a loop, which holds one client at a time.")
    if compiled and profile is not None and (profile.recurrent or profile.attended):
        notes.append("compile=True has no effect here: compiled code would lose the fused kernels.")
        compiled = False
    if compiled and group.has_unequal_steps:
        notes.append("compile=True has no effect on a loop over clients whose steps differ.")
        compiled = False
    size = chunk_sizes.loop_chunk_size(job)
    return GroupPlan(group, Execution.LOOP, size, compiled=compiled, reasons=tuple(notes))


def _plan_micro_batches(job: Job, group: ClientGroup, count: int) -> GroupPlan:
    options = job.options
    if options.vmap is None:
        notes = ["Micro-batches run one at a time, and so do their clients."]
    else:
        notes = [f"vmap={options.vmap} was given."]
    if options.compile:
        notes.append(UNCOMPILED_MICRO_BATCHES)
    if options.vmap:
        size = min(options.chunk_size or count, count)
        return GroupPlan(group, Execution.VMAP, size, reasons=tuple(notes))
    return GroupPlan(group, Execution.LOOP, chunk_sizes.loop_chunk_size(job), reasons=tuple(notes))


def _why_uncompiled(
    job: Job, group: ClientGroup, profile: Profile | None, count: int, group_count: int
) -> str | None:
    """Return a sentence that says why `compile=True` has no effect on the group, if it has none."""
    if not cache.can_run_compiled():
        return UNCOMPILED_INSIDE
    if group.has_unequal_steps and not chunk_sizes.may_add_copies():
        return (
            "compile=True has no effect where a graph is kept of clients whose steps differ in "
            "number or shape."
        )
    convolves_on_cpu = job.is_on_cpu and profile is not None and profile.convolved > 0
    if group.has_unequal_steps and (convolves_on_cpu or _is_large_for_compiled_steps(job)):
        return (
            "compile=True has no effect on a CPU for unequal clients of a large or convolutional "
            "model: the copies that fill each stage would cost more than compiling saves."
        )
    if group_count > 1 and count < thresholds.COMPILED_CLIENTS:
        return (
            f"compile=True has no effect on a shape that fewer than {thresholds.COMPILED_CLIENTS} "
            "clients have: they would not earn its compilation back."
        )
    return None


def _is_large_for_compiled_steps(job: Job) -> bool:
    return job.is_on_cpu and job.trainable_bytes >= thresholds.UNCOMPILED_SGD_BYTES


def _choose_vmap(
    job: Job,
    group: ClientGroup,
    profile: Profile | None,
    size: int,
    group_count: int,
    *,
    factored: bool = False,
    factors: FactorPlan | None = None,
) -> Choice:
    """Choose between a loop and `vmap` over chunks of `size` clients."""
    if job.options.vmap is not None:
        return Choice(vectorise=job.options.vmap, reason=f"vmap={job.options.vmap} was given.")
    if not call_context.is_eager():
        reason = "Under a transform or in a trace, a loop has no fused kernels either."
        return Choice(vectorise=True, reason=reason)
    if group.has_tensor_subclasses:
        return Choice(
            vectorise=False, reason="Stacking the batches would lose their tensor classes."
        )
    if size == group.size == 1 and profile is None and factors is None and not job.options.compile:
        return Choice(
            vectorise=False, reason="One client has nobody to share the cost of vmap with."
        )
    if not job.is_on_cpu:
        return _choose_on_accelerator(profile, size, has_factors=factors is not None)

    in_stages = group.has_unequal_steps
    together: float = size
    if in_stages:
        # The clients with the most steps come first, and take most of the time.
        together = stages.mean_clients_per_step(group.members[:size])
    if profile is None:
        is_fragmented = in_stages or group_count > thresholds.MANY_SHAPES
        if is_fragmented and together <= thresholds.FEW_CLIENTS:
            reason = "Too few clients have this shape to pay for starting vmap."
            return Choice(vectorise=False, reason=reason)
        reason = "The job is small, so Python's cost per op decides, and a chunk pays it once."
        return Choice(vectorise=True, reason=reason)
    shapes = spec_of(job.model).shapes
    spared = 0 if factors is None else factors.spared_numbers(shapes)
    if (profile.activations - spared) * job.dtype.itemsize > thresholds.MOST_CPU_BYTES / 2:
        reason = "One client's activations are as large as a chunk's may be."
        return Choice(vectorise=False, reason=reason)
    return cost_model.compare_with_loop(
        job,
        profile,
        together=together,
        factored=factored,
        in_stages=in_stages,
        spared_numbers=spared,
        factor_numbers=0 if factors is None else factors.factor_numbers(shapes),
    )


def _choose_on_accelerator(profile: Profile | None, size: int, *, has_factors: bool) -> Choice:
    if size == 1 and profile is not None and not has_factors:
        reason = (
            "A chunk holds one client, so vmap would save no launch and lose the fused kernels."
        )
        return Choice(vectorise=False, reason=reason)
    reason = "On an accelerator, launching kernels costs more than running them."
    return Choice(vectorise=True, reason=reason)
