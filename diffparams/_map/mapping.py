"""`map_clients`: run one client's function on every client, in the way that the plan says."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from diffparams._compile.function import compiled
from diffparams._map import chunk_sizes, native, packing
from diffparams._map.client_function import (
    ClientFunction,
    Epilogue,
    compiled_name,
    run_epilogue,
    run_vectorised,
    with_shared_batch,
)
from diffparams._map.client_job import Job, Purpose
from diffparams._map.failures import explaining_failures
from diffparams._map.group_plan import Execution, GroupPlan, JobPlan
from diffparams._map.grouping import ClientGroup
from diffparams._map.separability import NonfiniteExamples
from diffparams._model import vectorise
from diffparams._model.batches import rows
from diffparams._model.batches.rows import Positions
from diffparams._model.vectorise import ClientInputs, vmap_call
from diffparams._utils import call_context
from diffparams._utils.fallbacks import FallbackReason, Unsupported
from diffparams._utils.pytrees import PyTree


class Chunk(NamedTuple):
    """The results of some clients.

    Attributes:
        positions: The clients' places in the order in which the user gave them.
        rows: Their results, stacked along axis 0.
        totals: What the epilogue has added up over them, if there is one.
    """

    positions: Positions
    rows: PyTree
    totals: PyTree = None


def map_clients(
    fn: Callable[..., PyTree],
    plan: JobPlan,
    job: Job,
    *,
    args: tuple[PyTree, ...] = (),
    stacked_fn: Callable[..., PyTree] | None = None,
    prologue: Callable[[PyTree], PyTree] | None = None,
    epilogue: Epilogue | None = None,
) -> Iterator[Chunk]:
    """Run `fn(client, *args)` once for each client, and yield the results a chunk at a time.

    If `vmap` cannot run the function, the remaining clients run in a loop, with a warning.

    Args:
        fn: Takes one client's `ClientInputs`. It also gets `factored=True` or `factors=` if the
            plan has those. If `job.steps.vmap_inside`, a compiled loop adds `compile_steps=True`.
        stacked_fn: If `job.steps.vmap_inside`, this takes the place of `vmap(fn)`. It is called as
            `stacked_fn(clients, *args, count=, factored=, factors=, compile_steps=)`.
        prologue: Replaces the tensors of each chunk's stacked inputs before they are used.
    """
    function = ClientFunction(fn, args, epilogue)
    if plan.is_native:
        (native_plan,) = plan
        results, plan = _try_native_loop(function, native_plan, job)
        if results is not None:
            yield Chunk(native_plan.group.positions, results)
            return

    runner = _Runner(job, function, stacked_fn, prologue)
    nonfinite = NonfiniteExamples(job)
    for chunk_plan, inputs in _cut_into_chunks(plan, job):
        group = chunk_plan.group
        if chunk_plan.execution is Execution.LOOP:
            yield from runner.loop(group, inputs, compile=chunk_plan.compiled)
            continue
        try:
            with explaining_failures(job, group, group.positions):
                if chunk_plan.execution is Execution.PACKED:
                    yield from runner.packed(group, nonfinite)
                elif job.steps.vmap_inside and not chunk_plan.is_written_out:
                    yield runner.by_step(chunk_plan, inputs)
                elif chunk_plan.compiled:
                    yield runner.as_one_program(chunk_plan, inputs)
                else:
                    # A helper here would deepen the stack that a debugger shows above the loss.
                    planned = function._replace(factors=chunk_plan.factors)
                    one_client = planned.bind(factored=chunk_plan.factored)
                    with vmap_call(one_client, runner.stack(group, inputs), *args) as call:
                        results = call.unflatten(call.run())
                    yield runner.finish(group.positions, results, inputs.extras)
                    # The next chunk needs their memory.
                    del call, results
            continue
        except Unsupported as error:
            reason = vectorise.record_vmap_failure(error, key=id(job.objective.loss))
        yield from runner.loop_instead(group, reason)
    nonfinite.check()


def collect(chunks: Iterable[Chunk]) -> PyTree:
    """Return the rows of all chunks as one stacked pytree, in the user's order."""
    return rows.in_order([(chunk.positions, chunk.rows) for chunk in chunks], "result")


def _try_native_loop(
    function: ClientFunction, plan: GroupPlan, job: Job
) -> tuple[PyTree | None, JobPlan]:
    """Return all clients' results, or None if the native loop cannot serve; and a plan for then."""
    plan = plan._replace(execution=Execution.VMAP)
    try:
        return native.run(function, job), JobPlan([plan])
    except Unsupported as error:
        # The uncompiled run raises it in torch's words, or has its own way to go on.
        call_context.report(error.reason, "uncompiled")
        return None, JobPlan([plan._replace(compiled=False)])


def _cut_into_chunks(plan: JobPlan, job: Job) -> Iterator[tuple[GroupPlan, ClientInputs]]:
    """Yield the plan of each chunk, and its clients' inputs without their batches."""
    with contextlib.ExitStack() as stack:
        # Even a hidden bar would start a thread, and fix the start method of `multiprocessing`.
        bar = None
        if job.options.progress:
            bar = stack.enter_context(tqdm(total=job.client_count, desc="clients"))
        for group_plan in plan:
            for group, inputs in _cut(job, group_plan.group, group_plan.chunk_size):
                if group_plan.execution is not Execution.LOOP and _vmap_failed_earlier(job):
                    for part, part_inputs in _cut(job, group, chunk_sizes.loop_chunk_size(job)):
                        yield GroupPlan(part, Execution.LOOP, part.size), part_inputs
                else:
                    yield group_plan._replace(group=group), inputs
                if bar is not None:
                    bar.update(group.size)


def _vmap_failed_earlier(job: Job) -> bool:
    return not job.options.vmap and vectorise.vmap_has_failed(id(job.objective.loss))


def _cut(job: Job, group: ClientGroup, size: int) -> Iterator[tuple[ClientGroup, ClientInputs]]:
    """Cut a group into chunks, each with all of its clients' inputs but their batches."""
    inputs = ClientInputs(job.model, batch=None, client_args=job.client_args, extras=job.extras)
    has_all_in_order = group.size == job.client_count and rows.as_slice(group.positions) is not None
    if not has_all_in_order:
        for chunk in group.chunks(size):
            yield chunk, rows.select(inputs, chunk.positions)
    elif size >= group.size:
        yield group, inputs
    else:
        yield from zip(group.chunks(size), rows.split(inputs, size), strict=False)


class _FilledChunk(NamedTuple):
    """A chunk's stacked inputs, with any copies of a client that fill it to its program's size.

    Attributes:
        size: The number of clients, the copies included.
        is_real: The mask that an `Epilogue` takes.
    """

    positions: Positions
    clients: ClientInputs
    size: int
    is_real: Tensor | None

    def without_copies(self, results: PyTree, totals: PyTree) -> Chunk:
        """Return the results of the real clients."""
        count = len(self.positions)
        if self.size > count:
            results = rows.select(results, range(count))
        return Chunk(self.positions, results, totals)


class _Runner(NamedTuple):
    """The arguments of `map_clients`, with a method for each way to run a chunk."""

    job: Job
    function: ClientFunction
    stacked_fn: Callable[..., PyTree] | None
    prologue: Callable[[PyTree], PyTree] | None

    def stack(self, group: ClientGroup, inputs: ClientInputs) -> ClientInputs:
        """Return the chunk's inputs with its batches, which are stacked only now."""
        clients = inputs._replace(batch=group.stack_batches())
        if self.prologue is None:
            return clients
        return self.prologue(clients)

    def finish(self, positions: Positions, results: PyTree, extras: PyTree) -> Chunk:
        """Run the epilogue on some clients' stacked results."""
        results, totals = run_epilogue(self.function, results, extras)
        return Chunk(positions, results, totals)

    def packed(self, group: ClientGroup, nonfinite: NonfiniteExamples) -> Iterator[Chunk]:
        """Run all examples of separable clients together. It takes the place of `fn`."""
        examples = packing.example_gradients(self.job, group.members)
        nonfinite.add(group.members, examples.loss)
        for positions, results in packing.client_gradients(self.job, group.members, examples):
            yield self.finish(positions, results, rows.select(self.job.extras, positions))

    def as_one_program(self, plan: GroupPlan, inputs: ClientInputs) -> Chunk:
        """Run a chunk and its epilogue as one compiled program."""
        chunk = self._fill(plan, inputs)
        function = self.function._replace(factors=plan.factors)
        # A program would copy a shared batch for each client, and repeat the work on it.
        clients = with_shared_batch(chunk.clients)
        arguments = (function, clients, chunk.is_real, plan.factored)
        results, totals = compiled(run_vectorised, *arguments, name=compiled_name(self.job))
        return chunk.without_copies(results, totals)

    def by_step(self, plan: GroupPlan, inputs: ClientInputs) -> Chunk:
        """Run a chunk through `stacked_fn`, which vectorises, and may compile, each step."""
        assert self.stacked_fn is not None
        chunk = self._fill(plan, inputs)
        results = self.stacked_fn(
            chunk.clients,
            *self.function.args,
            count=chunk.size,
            factored=plan.factored,
            factors=plan.factors,
            compile_steps=plan.compiled,
        )
        results, totals = run_epilogue(self.function, results, chunk.clients.extras, chunk.is_real)
        return chunk.without_copies(results, totals)

    def _fill(self, plan: GroupPlan, inputs: ClientInputs) -> _FilledChunk:
        count = plan.group.size
        clients = self.stack(plan.group, inputs)
        size = count
        is_real = None
        # Clients that train in stages get their copies at each step.
        if plan.compiled and chunk_sizes.may_add_copies() and not plan.group.has_unequal_steps:
            size = plan.chunk_size
            if size > count:
                clients = rows.select(clients, rows.with_copies(count, size - count))
            if self.function.epilogue is not None:
                # A full chunk gets a mask too, and so runs the same program.
                is_real = torch.arange(size, device=self.job.device) < count
        return _FilledChunk(plan.group.positions, clients, size=size, is_real=is_real)

    def loop(
        self, group: ClientGroup, inputs: ClientInputs, *, compile: bool = False
    ) -> list[Chunk]:
        """Run a chunk's clients one after another, and stack their results."""
        fn = self.function.fn
        if compile and self.job.steps.vmap_inside:
            fn = functools.partial(fn, compile_steps=True)
        elif compile:
            fn = functools.partial(compiled, fn, name=compiled_name(self.job))
        if self.prologue is not None:
            inputs, stacked = self.prologue((inputs, group.stacked))
            group = group._replace(stacked=stacked)

        singles = []
        clients = zip(group.positions, group.each_batch(), rows.each(inputs), strict=False)
        for position, batch, client in clients:
            with explaining_failures(self.job, group, [position]):
                singles.append(([position], fn(client._replace(batch=batch), *self.function.args)))
        try:
            results = rows.stacked(singles, "result")
        except ValueError:
            if self.job.purpose is not Purpose.GRADIENT:
                raise
            # The clients have used other parameters, or other numbers of rows. If their `aux`
            # differs, joining the chunks raises the error again.
            extras = rows.split(inputs.extras, 1)
            return [
                self.finish(single[0], rows.stacked([single], "result"), own_extras)
                for single, own_extras in zip(singles, extras, strict=False)
            ]
        # The epilogue needs their memory.
        singles.clear()
        return [self.finish(group.positions, results, inputs.extras)]

    def loop_instead(self, group: ClientGroup, reason: FallbackReason) -> Iterator[Chunk]:
        """Loop over a chunk on which `vmap` has failed, and then report the reason."""
        if self.job.options.vmap:
            # If the fault is a bug of the user's, one client raises it.
            first_client, inputs = next(_cut(self.job, group, 1))
            self.loop(first_client, inputs)
            vectorise.report_fallback(reason, required=True)
        for part, inputs in _cut(self.job, group, chunk_sizes.loop_chunk_size(self.job)):
            yield from self.loop(part, inputs)
        vectorise.report_fallback(reason)
