"""`client_stats`: what is wanted of the clients' gradients, without holding them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from diffparams._clients import finiteness, queries, weighting
from diffparams._clients.gradient_stats import Stats, StatsRequest, compute_stats
from diffparams._clients.gram import gram_matrix
from diffparams._clients.sketch import Sketch
from diffparams._clients.weighting import Weights
from diffparams._compile.background import Compile
from diffparams._map import Job, Options, Purpose, check_job, expect_count, keeps_graph, memory
from diffparams._map.ranks import ProcessGroup, join, local_clients, over_ranks
from diffparams._model import patterns
from diffparams._model.batches import checks
from diffparams._model.gradient import Loss, Objective
from diffparams._model.model import Model, functional, spec_of
from diffparams._model.named_grads import Grad, mark_unused, unused_by_all
from diffparams._model.result import ClientResult
from diffparams._model.selection import Only, narrowed
from diffparams._model.taps.names import check_names
from diffparams._model.taps.probe import Records
from diffparams._model.verb import verb
from diffparams._utils.pytrees import PyTree, record

Clip = float | Tensor | Mapping[str, float | Tensor] | None


@record
class ClientStats(ClientResult):
    """The result of `client_stats`. A field that was not asked for is None.

    All but `sum` are of the gradients before clipping.

    Attributes:
        losses: Shape `[clients]`.
        norms: Each client's gradient norm.
        gram: The inner products between the clients, `[clients, clients]`.
        sum: The sum of the clipped, weighted gradients, keyed like `model.params`. With `clip`, it
            has at least single precision, since rounding could exceed the bound.
        parameter_norms: For each parameter's name, the norms of its gradients, `[clients]`.
        dots: The inner products with `dot`: `[clients]`, or `[clients, queries]`.
        sketch: Shape `[clients, size]`.
        squares: The weighted sum of the squared gradients, entry by entry, keyed like `sum`.
        dropped: Shape `[clients]`, boolean: whom `nonfinite="drop"` has left out of the sums.
        clip: The bound that the call was given, or each parameter's, without a graph.
        aux, taps: As in `ClientGrads`. With `group=`, they cover this rank's clients alone.
    """

    losses: Tensor
    norms: Tensor
    gram: Tensor | None
    sum: dict[str, Tensor]
    parameter_norms: dict[str, Tensor] | None = None
    dots: Tensor | None = None
    sketch: Tensor | None = None
    squares: dict[str, Tensor] | None = None
    aux: PyTree = None
    taps: Records = dataclasses.field(default_factory=dict)
    dropped: Tensor | None = None
    clip: Tensor | dict[str, Tensor] | None = None
    _totals = ("sum", "squares")
    _settings = ("clip",)
    _pairs = ("gram",)


@verb
def client_stats(
    loss: Loss,
    model: Model | nn.Module,
    batches: PyTree,
    *,
    args: tuple[PyTree, ...] = (),
    weights: Weights = None,
    clip: Clip = None,
    gram: bool = False,
    chunk_size: int | None = None,
    compile: Compile = False,
    group: ProcessGroup | None = None,
    per_parameter: bool = False,
    dot: Mapping[str, Grad] | None = None,
    sketch: Sketch | None = None,
    squares: bool = False,
    create_graph: bool = False,
    client_args: tuple[PyTree, ...] = (),
    has_aux: bool = False,
    taps: Iterable[str] = (),
    vmap: bool | None = None,
    progress: bool = False,
    only: Only = None,
    nonfinite: Literal["raise", "drop"] = "raise",
) -> ClientStats:
    """Features of each client's gradient, and the sum of the gradients, in the memory of one chunk.

    With client `i`'s gradient `g[i]`, the sum is that of
    `weights[i] * min(1, clip / |g[i]|) * g[i]`.

    Args:
        loss: `loss(net, batch, *args) -> scalar`, on one client's batch.
        model: The weights that all clients share, or a `stack` with one model per client.
        batches: A pytree with the clients along axis 0, or `clients(...)`. In one process that axis
            may be empty, as in a Poisson sample; the sum is then zero.
        args: Further inputs of the loss, which all clients share.
        weights: One factor per client, applied after clipping; by default ones.
        clip: Scale each client's gradient down to at most this norm. With a mapping from
            names or patterns to bounds, each parameter's gradient is scaled on its own.
        gram: Also take the inner products. That keeps each parameter's factors or gradients,
            whichever are smaller, for all clients.
        chunk_size: How many clients to run at a time. By default it suits shapes and device.
        compile: Compile the pass.
            With "background", calls run uncompiled until the program is ready.
        group: A `torch.distributed` process group, each rank of which passes its own clients.
            The whole result is global: it covers all clients, in the order of the ranks.
        per_parameter: Also take the norm of each parameter's gradient.
        dot: Also take the inner product with this dict, which is keyed like `model.params`. With
            a leading axis on all of its tensors, it holds that many queries. It may hold a
            `LowRank` for a matrix, as `client_grads(factored=True)` gives it.
        sketch: Also map each gradient by this `Sketch`.
        squares: Also add up the squared gradients, as for a diagonal Fisher matrix.
        nonfinite: With "drop", a client whose gradient is NaN or infinite gets a weight of zero.
        create_graph: As in `client_grads`; so are the remaining options.

    Returns:
        A `ClientStats`. Its `losses` and `norms` have the shape `[clients]`, and each tensor of its
        `sum` has its parameter's shape.

    Raises:
        ValueError: The gradient of a client whose weight is not zero is not finite; or with
            `nonfinite="drop"`, that of every such client.

    Example:
        >>> def loss(net, x):
        ...     return net(x).sum()
        >>> batches = torch.tensor([[[3.0, 4.0]], [[6.0, 8.0]]])
        >>> stats = dp.client_stats(loss, nn.Linear(2, 1, bias=False), batches, clip=5.0)
        >>> stats.norms, stats.sum
        (tensor([ 5., 10.]), {'weight': tensor([[6., 8.]])})
    """
    with join(group, "client_stats()", model) as call:
        model = narrowed(functional(model), only)
        inputs = (args, client_args, weights, clip, dot)
        keep_graph = keeps_graph(create_graph, loss, model, batches, *inputs)
        drops_graph = torch.is_grad_enabled() and not keep_graph
        with torch.set_grad_enabled(keep_graph):
            checked = make_job(
                loss,
                model,
                local_clients(call, batches),
                args=args,
                weights=weights,
                clip=clip,
                gram=gram,
                chunk_size=chunk_size,
                compile=compile,
                per_parameter=per_parameter,
                dot=dot,
                sketch=sketch,
                squares=squares,
                client_args=client_args,
                has_aux=has_aux,
                taps=taps,
                vmap=vmap,
                progress=progress,
                nonfinite=nonfinite,
            )
            job = checked.job._replace(refuses_data_grad=drops_graph)
            stats = over_ranks(call, compute_stats, Stats)(job, checked.request)
            return _to_result(stats, checked)


class StatsJob(NamedTuple):
    """The checked arguments of `client_stats`.

    Attributes:
        templates: A tensor like each parameter, by its name.
        has_query_axis: Whether `dot` holds several queries.
    """

    job: Job
    request: StatsRequest
    templates: dict[str, Tensor]
    has_query_axis: bool


def make_job(
    loss: Loss,
    model: Model | nn.Module,
    batches: PyTree,
    *,
    args: tuple[PyTree, ...],
    weights: Weights,
    clip: Clip,
    gram: bool,
    chunk_size: int | None,
    compile: Compile,
    per_parameter: bool,
    dot: Mapping[str, Grad] | None,
    sketch: Sketch | None,
    squares: bool,
    client_args: tuple[PyTree, ...],
    has_aux: bool,
    taps: Iterable[str],
    vmap: bool | None,
    progress: bool,
    nonfinite: str,
) -> StatsJob:
    """Check the arguments of `client_stats`."""
    job = Job(
        purpose=Purpose.GRADIENT,
        objective=Objective(loss=loss, args=args, has_aux=has_aux, taps=check_names(taps, "taps")),
        model=functional(model),
        batches=batches,
        client_args=client_args,
        options=Options(
            vmap=vmap,
            chunk_size=chunk_size,
            compile=checks.check_compile(compile),
            progress=progress,
        ),
    )
    job = check_job(job, may_be_empty=True)
    checks.check_flags(gram=gram, per_parameter=per_parameter, squares=squares)
    _check_sketch(sketch, job)
    finiteness.check_policy(nonfinite)

    templates = dict(zip(spec_of(job.model).param_names, job.templates, strict=True))
    directions = None
    has_query_axis = False
    if dot is not None:
        directions, has_query_axis = queries.checked(dot, templates, "dot")
    if weights is not None:
        weights = weighting.check_weights(weights, job.client_count, job.templates)
        job = expect_count(job, len(weights), "weights")

    request = StatsRequest(
        weights=weights,
        clip=_check_clip(clip, templates),
        gram=gram,
        per_parameter=per_parameter,
        dot=directions,
        sketch=sketch,
        squares=squares,
        nonfinite=nonfinite,
    )
    return StatsJob(job=job, request=request, templates=templates, has_query_axis=has_query_axis)


def _check_clip(
    clip: Clip, templates: dict[str, Tensor]
) -> float | Tensor | dict[str, float | Tensor] | None:
    """Return `clip`, with the bounds of a mapping in the order of the parameters."""
    if isinstance(clip, Mapping):
        for name, bound in clip.items():
            weighting.check_bound(bound, f"clip[{name!r}]")
        return patterns.by_name(clip, templates, "clip")
    if clip is not None:
        weighting.check_bound(clip, "clip")
    return clip


def _check_sketch(sketch: object, job: Job) -> None:
    if sketch is None:
        return
    if not isinstance(sketch, Sketch):
        raise TypeError(f"sketch must be a Sketch, such as Sketch(4096), not {sketch!r}.")
    count = job.client_count
    if count is not None:
        needed = count * sketch.size * torch.float32.itemsize
        memory.check_room(needed, job.device, f"{count:,} sketches")


def _to_result(stats: Stats, checked: StatsJob) -> ClientStats:
    features = stats.features
    templates = checked.templates

    def by_name(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        return dict(zip(templates, tensors, strict=True))

    if stats.kept_weight is not None:
        finiteness.check_some_kept(stats.kept_weight, stats.dropped, "gradient")
    sums = by_name(stats.sums)
    if checked.request.clip is None:
        sums = {name: total.to(templates[name].dtype) for name, total in sums.items()}
    totals = list(sums.values())
    for index in unused_by_all(stats.unused):
        mark_unused(totals[index])
    gram = None
    if checked.request.gram:
        gram = gram_matrix(stats.gram_terms, list(templates.values()), features.norms)
    parameter_norms = None
    if features.parameter_norms is not None:
        parameter_norms = by_name(features.parameter_norms.unbind(1))
    dots = features.dots
    if dots is not None and not checked.has_query_axis:
        dots = dots[:, 0]
    squares = None
    if stats.squares is not None:
        squares = by_name(stats.squares)

    return ClientStats(
        losses=features.losses,
        norms=features.norms,
        gram=gram,
        sum=sums,
        parameter_norms=parameter_norms,
        dots=dots,
        sketch=features.sketch,
        squares=squares,
        aux=stats.aux,
        taps=stats.taps or {},
        dropped=stats.dropped,
        clip=weighting.copy_of_bound(checked.request.clip, features.norms),
    )
