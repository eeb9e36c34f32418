"""`client_grads`: every client's gradient of a loss."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._clients import features, gradients
from diffparams._clients.gradients import Gradients, Outputs
from diffparams._clients.results import ClientGrads, RankGrads
from diffparams._clients.term_rows import write_rows
from diffparams._compile.background import Compile
from diffparams._map import jobs, memory, whole
from diffparams._map import old_ranks as ranks
from diffparams._map.clients import held_tensors
from diffparams._map.distributed.collectives import ProcessGroup
from diffparams._map.distributed.joint import joint_if_any
from diffparams._map.job import Demand, Job, Options
from diffparams._model import trees
from diffparams._model.batches import rows
from diffparams._model.gradient import Loss, Objective, unaliased
from diffparams._model.model import Model, parts
from diffparams._model.verb import verb
from diffparams._ops import terms
from diffparams._torch import engine, functorch
from diffparams._utils import scope


@verb
def client_grads(
    loss: Loss,
    model: Model | nn.Module,
    batches: Any,
    *,
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    taps: Iterable[str] = (),
    chunk_size: int | None = None,
    create_graph: bool = False,
    out: ClientGrads | None = None,
    compile: Compile = False,
    group: ProcessGroup | None = None,
    client_args: tuple[Any, ...] = (),
    vmap: bool | None = None,
    progress: bool = False,
) -> ClientGrads:
    """The gradient of `loss(net, batch, *args, *client_args)` for each client's batch.

    Args:
        loss: Sees one client's batch. Returns a scalar, or `(scalar, aux)` with `has_aux=True`.
        model: The weights that all clients share, or a `stack` with one model per client.
        batches: A pytree with the clients along axis 0, or `clients(...)`.
        args: Further inputs of the loss, which all clients share.
        has_aux: Whether the loss also returns a pytree, to be stacked over the clients.
        taps: Names, as for `Taps`, whose records to return too, stacked over the clients.
        chunk_size: How many clients to run at a time, which bounds the memory for activations.
            By default it suits the shapes and the device.
        create_graph: Keep the result differentiable. Inside a loop, `compile` or a `torch.func`
            transform it always is.
        out: An earlier result of the same shapes, whose `grads` are overwritten and reused.
        compile: Compile the pass.
            With "background", calls run uncompiled until the program is ready.
        group: A `torch.distributed` process group, each rank of which passes its own clients.
            The result holds those alone, but its `sum` and `mean` are over all ranks.
        client_args: Pytrees with the clients along axis 0. A client's part of each follows `args`.
        vmap: True vectorises or raises, and False loops. By default the quicker is chosen.
        progress: Show a progress bar over the clients.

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
    if compile is True and not create_graph and (done := _compiled_whole(locals())):
        return done
    objective = Objective(loss, args, has_aux, taps)  # type: ignore[arg-type]
    options, graph = Options(vmap, chunk_size, compile, progress), jobs.keeps_graph(create_graph)
    with torch.set_grad_enabled(graph), joint_if_any(group, "client_grads()", model) as joint:
        job = jobs.checked(joint, objective, model, batches, client_args, options)
        if not (graph or progress or joint) and out is None:
            job = job._replace(demand=Demand(alone=1))
        (job,) = ranks.replicated(job, {})
        templates, in_place = job.templates, scope.is_eager() and not graph
        if out is not None and not job.is_idle:
            job = _check_out(out, job, templates, in_place)
        elif job.expected is not None:
            _check_fits(job.expected[0], templates)
        with scope.Scope():
            if job.is_idle:
                grads, buffers, outputs = _of_nobody(job)
            elif in_place:
                grads, buffers, outputs = _written(job, templates, out)
            else:
                found = list(gradients.run(job, _formed, templates))
                grads, buffers, outputs = rows.in_order(found, "result")
                grads = unaliased(grads)
        names = dict(zip(job.model.params, grads, strict=True))
        state = dict(zip(job.model.buffers, buffers, strict=True))
        own = ClientGrads(names, outputs.losses, state, outputs.aux, outputs.taps)
        own = ranks.finish(job, len(own.losses), local=own, tied=[own.losses, *grads]).local
    return own if group is None else RankGrads(*vars(own).values(), group)  # type: ignore[call-arg]


def _of_nobody(job: Job) -> tuple[list[Tensor], list[Tensor], Outputs]:
    module_spec, tensors = parts(job.model)
    none = [t.new_zeros(0, *shape) for t, shape in zip(tensors, module_spec.shapes, strict=False)]
    return (
        none[module_spec.params],
        none[module_spec.buffers],
        Outputs(none[0].real.new_zeros(0), None, {}),
    )


def _formed(found: Gradients, _: None, templates: list[Tensor]) -> tuple[Any, ...]:
    """With ops that autograd, a transform or a trace can follow."""
    count, pairs = len(found.outputs.losses), zip(found.terms, templates, strict=True)
    return [terms.dense(own, like, count) for own, like in pairs], *found[1:]


def _compiled_whole(arguments: dict[str, Any]) -> ClientGrads | None:
    if jobs.keeps_graph(False):
        return None
    with torch.no_grad():
        job = client_grads, arguments, ("batches", "client_args"), "loss", _as_matrix
        if (found := whole.for_each(*job) or whole.call(*job)) is None:
            return None
    matrix, shapes, rest = found
    return ClientGrads(
        dict(zip(shapes, memory.columns(matrix, shapes.values()), strict=True)), *rest
    )


def _as_matrix(found: ClientGrads) -> tuple[Any, ...]:
    """Compiled code cannot return views of one tensor."""
    shapes = {name: grad.shape[1:] for name, grad in found.grads.items()}
    return found.flat(), shapes, (found.losses, found.buffers, found.aux, found.taps)


def _written(job: Job, templates: list[Tensor], out: ClientGrads | None) -> tuple[Any, ...]:
    """Each term goes straight to its place in the result."""
    found: Iterable[rows.Part] = gradients.run(job, _as_it_is, in_runs=job.expected is not None)
    found, count = (found, job.expected[0]) if job.expected else _read_to_end(found, templates)
    grads = memory.allocate(count, templates) if out is None else list(out.grads.values())
    rest = []
    for positions, chunk in found:
        with engine.without_autocast():
            for own, grad in zip(chunk.terms, grads, strict=True):
                write_rows(own, grad, positions)
        rest.append((positions, chunk[1:]))
        del chunk, own
    return grads, *rows.in_order(rest, "result")


def _as_it_is(found: Gradients, _: None) -> Gradients:
    return found


def _read_to_end(
    found: Iterable[rows.Part], templates: list[Tensor]
) -> tuple[list[rows.Part], int]:
    """A generator's gradients in their smallest form, and the number of clients."""
    kept, count = [], 0
    for positions, chunk in found:
        _check_fits(count := count + len(positions), templates)
        with engine.without_autocast():
            small = features.compacted(chunk, templates)
        kept.append((positions, chunk._replace(terms=small)))
    return kept, count


def _check_fits(count: int, templates: list[Tensor]) -> None:
    way_out = "client_stats() gives their norms and their weighted, clipped sum without them."
    memory.check_fits(count, templates, "gradients", way_out)


def _check_out(out: Any, job: Job, templates: list[Tensor], in_place: bool) -> Job:
    """`job`, with the number of clients that a valid `out` has."""
    if not isinstance(out, ClientGrads):
        raise TypeError(f"out must be a result of client_grads(), not a {type(out).__name__}.")
    if not in_place or any(grad.requires_grad for grad in out.grads.values()):
        raise ValueError(
            "out cannot hold a differentiable result: not with create_graph=True, nor inside a "
            "loop, compile or a torch.func transform. Leave it out."
        )
    if list(out.grads) != list(job.model.params):
        raise ValueError(f"out has the parameters {[*out.grads]}, not {[*job.model.params]}.")
    count, _ = expected = job.expected or (len(out.losses), "out")
    for (name, grad), like in zip(out.grads.items(), templates, strict=True):
        found = tuple(grad.shape), grad.dtype, str(grad.device)
        if found != (needed := ((count, *like.shape), like.dtype, str(like.device))):
            raise ValueError(f"out.grads[{name!r}] is {found}, but the result is {needed}.")
    written = set(map(functorch.storage_id, out.grads.values()))
    inputs = job.model, job.batches, job.objective.args, job.client_args
    read = trees.split(inputs)[0] + held_tensors(job.batches)
    if not written.isdisjoint(map(functorch.storage_id, read)):
        raise ValueError("out shares memory with model, batches or args. Pass a copy of those.")
    return job._replace(expected=expected)
