"""`client_grads`: every client's gradient of a loss."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from diffparams._clients import gradient_rows, nonfinite_policy
from diffparams._clients.factor_rows import FactorCollector
from diffparams._clients.gradient_rows import GradientRows, RowCollector
from diffparams._clients.results import ClientGrads, with_group
from diffparams._compile.background import Compile
from diffparams._map import (
    NO_CLIENTS,
    Chunk,
    ClientFunction,
    Job,
    JobPlan,
    Options,
    Purpose,
    check_job,
    expect_count,
    keeps_graph,
    make_plan,
    map_clients,
    native,
    ranks,
)
from diffparams._map.clients import held_tensors
from diffparams._map.ranks import ProcessGroup
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.batches.rows import Positions
from diffparams._model.gradient import Loss, Objective
from diffparams._model.gradient_terms import gradient_terms
from diffparams._model.model import Model, functional, spec_of
from diffparams._model.named_grads import mark_unused
from diffparams._model.selection import Only, narrowed
from diffparams._model.taps.names import check_names
from diffparams._model.verb import verb
from diffparams._ops.low_rank import LowRank
from diffparams._torch import functorch
from diffparams._utils.pytrees import PyTree


@verb
def client_grads(
    loss: Loss,
    model: Model | nn.Module,
    batches: PyTree,
    *,
    args: tuple[PyTree, ...] = (),
    has_aux: bool = False,
    taps: Iterable[str] = (),
    chunk_size: int | None = None,
    create_graph: bool = False,
    out: ClientGrads | None = None,
    compile: Compile = False,
    group: ProcessGroup | None = None,
    client_args: tuple[PyTree, ...] = (),
    vmap: bool | None = None,
    progress: bool = False,
    only: Only = None,
    factored: bool = False,
) -> ClientGrads:
    """Return the gradient of `loss(net, batch, *args, *client_args)` for each client's batch.

    Args:
        loss: Sees one client's batch. Returns a scalar, or `(scalar, aux)` with `has_aux=True`.
        model: The weights that all clients share, or a `stack` with one model per client.
        batches: A pytree with the clients along axis 0, or `clients(...)`.
        args: Further inputs of the loss, which all clients share.
        has_aux: Whether the loss also returns a pytree, to be stacked over the clients.
        taps: Names, as for `Taps`, whose records to return too, stacked over the clients.
        chunk_size: How many clients to run at a time, which bounds the memory for activations.
            By default it suits the shapes and the device.
        create_graph: Keep the result differentiable. It always is inside a loop, `compile` or a
            `torch.func` transform, and if the data, `args` or weights that were computed require
            grad.
        out: An earlier result of the same shapes, whose `grads` are overwritten and reused.
        compile: Compile the pass.
            With "background", calls run uncompiled until the program is ready.
        group: A `torch.distributed` process group, each rank of which passes its own clients.
            The result holds those alone, but its `sum` and `mean` are over all ranks.
        client_args: Pytrees with the clients along axis 0. A client's part of each follows `args`.
        vmap: True vectorises or raises, and False loops. By default the quicker is chosen.
        progress: Show a progress bar over the clients.
        only: As in `gradient`. The other parameters are left out of `grads`, and of their norms.
        factored: As in `gradient`; both factors have the client axis. A client with fewer rows than
            another is filled up with zeros.

    Returns:
        A `ClientGrads`. Its `grads[name]` has the shape `[clients, *parameter.shape]`, and its
        `losses` the shape `[clients]`.

    Raises:
        MemoryError: The result is larger than the device's memory; see `client_stats`.

    Example:
        >>> def loss(net, x):
        ...     return net(x).sum()
        >>> batches = torch.tensor([[[3.0, 4.0]], [[6.0, 8.0]]])  # 2 clients, 1 example each
        >>> dp.client_grads(loss, nn.Linear(2, 1, bias=False), batches).norms()
        tensor([ 5., 10.])
    """
    with ranks.join(group, "client_grads()", model) as call:
        model = narrowed(functional(model), only)
        keep_graph = keeps_graph(create_graph, loss, model, batches, args, client_args)
        job = describe_job(
            loss,
            model,
            ranks.local_clients(call, batches),
            args=args,
            has_aux=has_aux,
            taps=taps,
            chunk_size=chunk_size,
            compile=compile,
            client_args=client_args,
            vmap=vmap,
            progress=progress,
            out=out,
            group=group,
            factored=factored,
            keep_graph=keep_graph,
        )
        with torch.set_grad_enabled(keep_graph):
            rows = _rerun_native_loop(job)
            if rows is not None:
                return _name_rows(rows, model)

            job = _check_room(check_job(job), out)
            job, _ = ranks.share_inputs(call, job, None)
            if job.batches is not NO_CLIENTS:
                collector, chunks = _start(job, out)
                for chunk in chunks:
                    collector.add(chunk)
                    # The next chunk needs its memory.
                    del chunk
                rows = collector.result()
            rows = ranks.combine_results(call, job, None, rows, GradientRows)
    return with_group(_name_rows(rows, model), group)


def describe_job(
    loss: Loss,
    model: Model | nn.Module,
    batches: PyTree,
    *,
    args: tuple[PyTree, ...],
    has_aux: bool,
    taps: Iterable[str],
    chunk_size: int | None,
    compile: Compile,
    client_args: tuple[PyTree, ...],
    vmap: bool | None,
    progress: bool,
    out: ClientGrads | None,
    group: ProcessGroup | None,
    factored: bool,
    keep_graph: bool,
) -> Job:
    """Return the job of `client_grads` with these arguments, which are not yet checked."""
    checks.check_flags(factored=factored)
    if factored and out is not None:
        raise ValueError("out cannot hold factors, whose sizes the run decides. Leave it out.")
    taps = check_names(taps, "taps")
    return Job(
        purpose=Purpose.GRADIENT,
        objective=Objective(loss, args=args, has_aux=has_aux, taps=taps, factored=factored),
        model=functional(model),
        batches=batches,
        client_args=client_args,
        options=Options(
            vmap=vmap,
            chunk_size=chunk_size,
            compile=checks.check_compile(compile),
            progress=progress,
        ),
        allows_native=not (keep_graph or factored) and out is None and group is None,
        refuses_data_grad=torch.is_grad_enabled() and not keep_graph,
    )


def _start(
    job: Job, out: ClientGrads | None
) -> tuple[RowCollector | FactorCollector, Iterable[Chunk]]:
    """Return the collector for the job's chunks, and the chunks, which run as they are read."""
    isolates_failures = nonfinite_policy.can_isolate_failures()
    if isolates_failures:
        job = nonfinite_policy.repeatable(job)
    plan = make_plan(job)
    collector: RowCollector | FactorCollector
    if job.objective.factored:
        collector = FactorCollector(job)
    else:
        collector = RowCollector(job, plan, _tensors_of(out))

    def run(job: Job, plan: JobPlan) -> Iterable[Chunk]:
        epilogue = collector.epilogue
        return map_clients(gradient_terms, plan, job, args=(job.objective,), epilogue=epilogue)

    def run_again(subset: Positions) -> Iterable[Chunk]:
        others = job._replace(subset=subset)
        return run(others, make_plan(others))

    if isolates_failures:
        return collector, nonfinite_policy.with_failures_isolated(run(job, plan), run_again)
    return collector, run(job, plan)


def _rerun_native_loop(job: Job) -> GradientRows | None:
    """Return the rows at once if an equal call has been checked, planned and run natively."""
    if not native.is_candidate(job):
        return None
    templates = job.templates
    function = ClientFunction(
        gradient_terms, (job.objective,), gradient_rows.matrix_epilogue(templates)
    )
    rows = native.rerun(function, job)
    if rows is None:
        return None
    return gradient_rows.from_matrix(rows, templates)


def _tensors_of(out: ClientGrads | None) -> list[Tensor] | None:
    if out is None:
        return None
    return list(out.grads.values())


def _name_rows(rows: GradientRows, model: Model) -> ClientGrads:
    spec = spec_of(model)
    for index in rows.unused:
        mark_unused(rows.grads[index])
    return ClientGrads(
        grads=dict(zip(spec.param_names, rows.grads, strict=True)),
        losses=rows.losses,
        buffers=dict(zip(spec.names[spec.buffers], rows.buffers, strict=True)),
        aux=rows.aux,
        taps=rows.taps or {},
    )


def _check_room(job: Job, out: ClientGrads | None) -> Job:
    """Check that the result has a place, and return a job that expects as many clients as `out`."""
    if job.objective.factored:
        # Only the run shows which gradients are formed.
        return job
    if out is None or job.batches is NO_CLIENTS:
        gradient_rows.check_fits(job.client_count or 0, job.templates)
        return job

    if not isinstance(out, ClientGrads):
        raise TypeError(f"out must be a result of client_grads(), not a {type(out).__name__}.")
    if any(isinstance(grad, LowRank) for grad in out.grads.values()):
        raise ValueError("out holds factors, and so cannot take formed gradients. Leave it out.")
    has_graph = any(grad.requires_grad for grad in out.grads.values())
    if has_graph or not gradient_rows.can_write_in_place():
        raise ValueError(
            "out cannot hold a differentiable result: not with create_graph=True or with inputs "
            "that require grad, nor inside a loop, compile or a torch.func transform. Leave it out."
        )
    job = expect_count(job, len(out.losses), "out")
    _check_shapes(out.grads, job)

    written = {functorch.storage_id(grad) for grad in out.grads.values()}
    inputs, _ = trees.split((job.model, job.batches, job.objective.args, job.client_args))
    inputs += held_tensors(job.batches)
    if any(functorch.storage_id(tensor) in written for tensor in inputs):
        raise ValueError("out shares memory with model, batches or args. Pass a copy of those.")
    return job


def _check_shapes(grads: dict[str, Tensor], job: Job) -> None:
    names = list(spec_of(job.model).param_names)
    if list(grads) != names:
        raise ValueError(f"out has the parameters {list(grads)}, not {names}.")
    for (name, grad), template in zip(grads.items(), job.templates, strict=True):
        given = (tuple(grad.shape), grad.dtype, str(grad.device))
        needed = ((job.client_count, *template.shape), template.dtype, str(template.device))
        if given != needed:
            raise ValueError(f"out.grads[{name!r}] is {given}, but the result is {needed}.")
