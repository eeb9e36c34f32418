"""Run a verb's work on every client once: in chunks under `vmap`, or in a loop."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from tqdm import tqdm

from diffparams._compile import function
from diffparams._map import planner, sizes
from diffparams._map.clients import Client, Clients, check_count
from diffparams._map.diagnosis import explained
from diffparams._map.groups import ClientGroup, client_groups
from diffparams._map.job import Job
from diffparams._map.plan import Plan
from diffparams._model.batches import checks, rows
from diffparams._model.batches.rows import Part, Positions
from diffparams._model.model import Model
from diffparams._model.vectorise import Attempt
from diffparams._model.worker import Worker
from diffparams._utils import copies, scope
from diffparams._utils.accelerators import FACTORED

T = TypeVar("T")


class Chunk(NamedTuple):
    """What some clients have of their own: stacked, or in a loop one client's with no such axis."""

    model: Model
    batch: Any
    client_args: tuple[Any, ...]
    own: Any
    """Their part of the verb's own stacked tree."""
    updater: Model | None = None


class Route(NamedTuple):
    """How a chunk runs: what the work must know of its plan."""

    vectorised: bool
    size: int = 1
    factored: bool = False
    compile_steps: bool = False
    """Whether the work compiles its steps. Otherwise it is compiled whole, if at all."""
    worker: Worker | None = None


class Copies(NamedTuple):
    """How a work ignores the copies that fill up a compiled chunk, after its `real` clients.

    Attributes:
        muted: `(own, real, size)` gives the chunk's `own`, such that the copies add to no sum.
        dropped: `(result, range(real))` gives the result without them.
    """

    muted: Callable[[Any, int, int], Any] = lambda own, *_: own
    dropped: Callable[[Any, Positions], Any] = rows.select


class Work(NamedTuple):
    """What a verb does with clients. Each result is a pytree.

    Attributes:
        together: `(route, chunk, *shared)` gives the result for a stacked chunk.
        alone: `(route, chunk, *shared)` does the work for one client, with no client axis.
        own: A stacked tree, of which each chunk gets its part.
        name: What messages about compiling call the user's code.
        finish: `(found, own, *shared)` gives the result from a stack of what `alone` gave.
        in_runs: Whether `finish` takes gradients that can only be written.
    """

    together: Callable[..., Any]
    alone: Callable[..., Any]
    shared: tuple[Any, ...]
    own: Any = None
    name: str = "loss"
    finish: Callable[..., Any] = lambda found, *_: found
    in_runs: bool = False
    copies: Copies = Copies()


listener: contextvars.ContextVar[Callable[[Job, list[ClientGroup]], None] | None]
listener = contextvars.ContextVar("diffparams.listener", default=None)
"""While `before_work` runs, what is given the first cohorts of a job that is about to start."""


class _Stopped(BaseException):
    """Takes an answer out of a verb."""


def before_work(verb: Callable[[], Any], look: Callable[[Job, list[ClientGroup]], T]) -> T | None:
    """What `look` makes of the verb's checked job, which does not run; None with no clients."""

    def stop(job: Job, client_groups: list[ClientGroup]) -> NoReturn:
        listener.set(None)
        raise _Stopped(look(job, client_groups))

    token = listener.set(stop)
    try:
        verb()
    except _Stopped as stopped:
        return stopped.args[0]
    finally:
        listener.reset(token)
    return None


def run(job: Job, work: Work) -> Iterator[Part]:
    """Each chunk's clients and their result, in any order. The caller has entered a `Scope`."""
    if (listen := listener.get()) is not None:
        listen(job, first_groups(job))
    found = _parts(job, work, Attempt(scope.current(), id(job.objective.loss)))
    return _shown(found, job) if job.options.progress else found


def first_groups(job: Job) -> list[ClientGroup]:
    """Those of the clients that are read first."""
    return next(_cohorts(job, window) for window in _windows(job))


def _shown(found: Iterator[Part], job: Job) -> Iterator[Part]:
    with tqdm(total=job.expected and job.expected[0], desc="clients") as bar:
        for part in found:
            bar.update(len(part[0]))
            yield part


def _parts(job: Job, work: Work, attempt: Attempt) -> Iterator[Part]:
    worker = Worker() if scope.is_eager() and not torch.is_grad_enabled() else None
    for window in _windows(job):
        if window and planner.packs(job) and not attempt.has_failed:
            window = yield from _packed(job, work, window, attempt)
        found = _cohorts(job, window)
        for client_group in found:
            with explained(job, client_group, client_group.positions[:1]):
                plan = planner.plan(job, client_group, len(found))
            if not plan.vectorised:
                yield from _looped(
                    job, work, client_group, Route(False, worker=worker), plan.compiled
                )
                attempt.settle(required=bool(job.options.vmap))
                continue
            for part in client_group.parts(plan.chunk_size):
                if not attempt.has_failed:
                    with explained(job, client_group, part.positions), attempt:
                        yield part.positions, _vectorised(job, work, part, plan)
                        continue
                if job.options.vmap:
                    # If the fault is the user's, this raises it.
                    list(_looped(job, work, next(part.parts(1)), Route(False), False))
                    attempt.settle(required=True)
                yield from _looped(job, work, part, Route(False, worker=worker), False)
                attempt.settle()


def _vectorised(job: Job, work: Work, part: ClientGroup, plan: Plan) -> Any:
    real = len(part.positions)
    if plan.compiled and sizes.may_fill(job) and real < plan.chunk_size:
        with contextlib.suppress(copies.Unfit), copies.in_graph(torch.is_grad_enabled()):
            return _filled(job, work, part, plan, plan.chunk_size)
    return _filled(job, work, part, plan, real)


def _filled(job: Job, work: Work, part: ClientGroup, plan: Plan, size: int) -> Any:
    real, part = len(part.positions), part.filled(size)
    chunk = _chunk(job, work, part.positions, part.together())
    if plan.compiled:
        chunk = chunk._replace(own=work.copies.muted(chunk.own, real, size))
    route = Route(True, size, plan.factored)
    fn, route = _compiled(job, work, route) if plan.compiled else (work.together, route)
    found = fn(route, chunk, *work.shared)
    return found if size == real else work.copies.dropped(found, range(real))


def _looped(
    job: Job, work: Work, client_group: ClientGroup, route: Route, compiled: bool
) -> Iterator[Part]:
    """Small results are stacked for a few clients, so that each op on them serves all of those."""
    fn, route = _compiled(job, work, route) if compiled else (work.alone, route)
    for part in client_group.parts(planner.looped_at_once(job)):
        some, found = _chunk(job, work, part.positions, None), []
        for position, batch, chunk in zip(
            part.positions, part.apart(), rows.each(some), strict=False
        ):
            with explained(job, client_group, [position]):
                found.append(([position], fn(route, chunk._replace(batch=batch), *work.shared)))
        found = [work.finish(rows.stacked(found, "result"), some.own, *work.shared)]
        # Nothing here holds these clients' result while the next ones run.
        yield part.positions, found.pop()


def _chunk(job: Job, work: Work, positions: Positions, batch: Any) -> Chunk:
    stacked = job.model, job.client_args, work.own, job.updaters
    everyone = job.expected and positions == range(job.expected[0])
    model, *rest = stacked if everyone else rows.select(stacked, positions)
    return Chunk(model, batch, *rest)


def _compiled(job: Job, work: Work, route: Route) -> tuple[Callable[..., Any], Route]:
    fn = work.together if route.vectorised else work.alone
    route = route._replace(compile_steps=job.demand.by_step, worker=None)
    if not route.compile_steps:
        fn = functools.partial(function.call, fn, name=work.name)
    return fn, route


def _packed(
    job: Job, work: Work, window: list[Client], attempt: Attempt
) -> Generator[Part, None, list[Client]]:
    """Run the separable clients that are worth packing, and return the others."""
    accelerator, done = FACTORED.get(), set[int]()
    assert accelerator
    with attempt:
        for positions, found in accelerator.packed(job, window, work.in_runs):
            done.update(positions)
            yield positions, work.finish(found, rows.select(work.own, positions), *work.shared)
    return [client for client in window if client.position not in done]


def _windows(job: Job) -> Iterator[list[Client] | None]:
    """The checked clients of `clients(...)`, as many at a time as are held; or once None."""
    if not isinstance(job.batches, Clients):
        yield None
        return
    found, device = 0, job.like.device
    for window in job.batches.windows(job.options.chunk_size):
        found += len(window)
        check_count(found, job.expected, so_far=True)
        for client in window:
            if any(tensor.device != device for tensor in client.tensors):
                checks.check_devices(model=job.model, **{client.name: client.batch})
        yield window
    check_count(found, job.expected)


def _cohorts(job: Job, window: list[Client] | None) -> list[ClientGroup]:
    if window is None:
        assert job.expected
        if job.only is not None:
            return [ClientGroup(job.only, rows.select(job.batches, job.only))]
        return [ClientGroup(range(job.expected[0]), job.batches)]
    if job.only is not None:
        window = [window[position] for position in job.only]
    return client_groups(window, unequal="steps" if job.demand.in_stages else None)
