"""`client_stats`: what is wanted of the clients' gradients, without holding them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._clients import features, queries, weighting
from diffparams._clients import gram as grams
from diffparams._clients.features import Wanted
from diffparams._clients.hashing import Hashes
from diffparams._clients.sketch import Sketch, hashes_for
from diffparams._clients.weighting import Weights
from diffparams._compile.background import Compile
from diffparams._map import jobs, memory, ranks
from diffparams._map.distributed.collectives import ProcessGroup
from diffparams._map.distributed.joint import joint_if_any
from diffparams._map.job import Job, Options
from diffparams._model.batches import checks
from diffparams._model.gradient import Loss, Objective
from diffparams._model.model import Model
from diffparams._model.taps.probe import Records
from diffparams._model.verb import verb
from diffparams._utils import scope
from diffparams._utils.numerics import as_real
from diffparams._utils.pytrees import record
from diffparams.updaters._base import check_names


@record
class ClientStats:
    """The result of `client_stats`. A field that was not asked for is None.

    All but `sum` are of the gradients before clipping.

    Attributes:
        losses: Shape `[clients]`.
        norms: Each client's gradient norm.
        gram: The inner products between the clients, `[clients, clients]`.
        sum: The sum of the clipped, weighted gradients, keyed like `model.params`.
        parameter_norms: For each parameter's name, the norms of its gradients, `[clients]`.
        dots: The inner products with `dot`: `[clients]`, or `[clients, queries]`.
        sketch: Shape `[clients, size]`.
        squares: The weighted sum of the squared gradients, entry by entry, keyed like `sum`.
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
    aux: Any = None
    taps: Records = dataclasses.field(default_factory=dict)
    _stacked = ("losses", "norms", "parameter_norms", "dots", "sketch", "aux", "taps")


@verb
def client_stats(
    loss: Loss,
    model: Model | nn.Module,
    batches: Any,
    *,
    args: tuple[Any, ...] = (),
    weights: Weights = None,
    clip: float | Tensor | Mapping[str, float | Tensor] | None = None,
    gram: bool = False,
    chunk_size: int | None = None,
    compile: Compile = False,
    group: ProcessGroup | None = None,
    per_parameter: bool = False,
    dot: Mapping[str, Tensor] | None = None,
    sketch: Sketch | None = None,
    squares: bool = False,
    create_graph: bool = False,
    client_args: tuple[Any, ...] = (),
    has_aux: bool = False,
    taps: Iterable[str] = (),
    vmap: bool | None = None,
    progress: bool = False,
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
        clip: Scale each client's gradient down to at most this norm. With a bound for each
            parameter's name, each parameter's gradient is scaled on its own.
        gram: Also take the inner products. That keeps each parameter's factors or gradients,
            whichever are smaller, for all clients.
        chunk_size: How many clients to run at a time. By default it suits shapes and device.
        compile: Compile the pass.
            With "background", calls run uncompiled until the program is ready.
        group: A `torch.distributed` process group, each rank of which passes its own clients.
            The whole result is global: it covers all clients, in the order of the ranks.
        per_parameter: Also take the norm of each parameter's gradient.
        dot: Also take the inner product with this dict, which is keyed like `model.params`. With
            a leading axis on all of its tensors, it holds that many queries.
        sketch: Also map each gradient by this `Sketch`.
        squares: Also add up the squared gradients, as for a diagonal Fisher matrix.
        create_graph: As in `client_grads`; so are the remaining options.

    Returns:
        A `ClientStats`. Its `losses` and `norms` have the shape `[clients]`, and each tensor of its
        `sum` has its parameter's shape.

    Raises:
        ValueError: The gradient of a client whose weight is not zero is not finite.

    Example:
        >>> def loss(net, x):
        ...     return net(x).sum()
        >>> batches = torch.tensor([[[3.0, 4.0]], [[6.0, 8.0]]])
        >>> stats = dp.client_stats(loss, nn.Linear(2, 1, bias=False), batches, clip=5.0)
        >>> stats.norms, stats.sum
        (tensor([ 5., 10.]), {'weight': tensor([[6., 8.]])})
    """
    objective = Objective(loss, args, has_aux, taps)  # type: ignore[arg-type]
    options, graph = (
        Options(vmap, chunk_size, checks.check_compile(compile), progress),
        jobs.keeps_graph(create_graph),
    )
    with torch.set_grad_enabled(graph), joint_if_any(group, "client_stats()", model) as joint:
        job = jobs.checked(
            joint, objective, model, batches, client_args, options, may_be_empty=True
        )
        checks.check_flags(per_parameter=per_parameter, squares=squares)
        templates = dict(zip(job.model.params, job.templates, strict=True))
        directions, many = (None, False) if dot is None else queries.stacked(dot, templates, "dot")
        clip, hashes = _checked_clip(clip, templates), _hashes(sketch, job, templates)
        agreed = {"gram": gram, "per_parameter": per_parameter, "squares": squares}
        agreed |= {"sketch": repr(sketch)}  # type: ignore[dict-item]
        job, clip, directions = ranks.replicated(job, agreed, clip=clip, dot=directions)
        wanted = Wanted(_bounds(clip, templates), gram, per_parameter, directions, hashes, squares)
        job, factors = jobs.with_weights(job, weights)
        with scope.Scope():
            outputs, own, totals, kept = features.of_own_clients(job, factors, wanted)
        forms = [*templates.values(), *(like.real for like in templates.values() if squares)]
        stacked = [outputs.losses, *(tensor for tensor in own if tensor is not None)]
        tensors, outline = grams.packed(kept) if joint else ([], None)
        found = ranks.finish(
            job,
            len(own.norms),
            sums=list(map(_whole, totals, forms)),
            gathered=[] if joint and job.is_idle else stacked + tensors,
            local=outputs[1:],
            note=outline,
            weighted=weights is not None,
        )
        losses, *rest = map(found.rows, range(len(stacked)))
        norms, apart, dots, sketches = (
            rest.pop(0),
            *(t if t is None else rest.pop(0) for t in own[1:]),
        )
        kept = grams.unpacked(found, len(stacked)) if joint and gram else kept
        sums = [total.to(form.dtype) for total, form in zip(found.sums, forms, strict=True)]
        return ClientStats(
            losses,
            norms,
            grams.gram(kept, job.templates, norms) if gram else None,
            dict(zip(templates, sums, strict=False)),
            None if apart is None else dict(zip(templates, apart.unbind(1), strict=True)),
            dots if dots is None or many else dots[:, 0],
            sketches,
            dict(zip(templates, found.sums[len(templates) :], strict=True)) if squares else None,
            *found.local,
        )


def _checked_clip(clip: Any, templates: dict[str, Tensor]) -> Any:
    if not isinstance(clip, Mapping):
        weighting.check_clip(clip)
        return clip
    check_names(clip, templates, "clip")
    for name, bound in clip.items():
        weighting.check_clip("None" if bound is None else bound, f"clip[{name!r}]")
    return {name: clip[name] for name in templates}


def _bounds(clip: Any, templates: dict[str, Tensor]) -> Tensor | list[Tensor] | None:
    if isinstance(clip, Mapping):
        return [weighting.as_tensor(clip[name], templates.values()) for name in templates]
    return None if clip is None else weighting.as_tensor(clip, templates.values())


def _hashes(sketch: Any, job: Job, templates: dict[str, Tensor]) -> list[Hashes] | None:
    if sketch is None:
        return None
    if not isinstance(sketch, Sketch):
        raise TypeError(f"sketch must be a Sketch, such as Sketch(4096), not {sketch!r}.")
    if job.expected:
        count = job.expected[0]
        memory.check_room(4 * count * sketch.size, job.like.device, f"{count:,} sketches")
    return [hashes_for(sketch, name, as_real(t).shape, t.device) for name, t in templates.items()]


def _whole(total: Tensor | None, like: Tensor) -> Tensor:
    """In at least single precision, and with zeros if no client uses the parameter."""
    zero = weighting.at_least_single(like.new_zeros(()))
    return zero.expand_as(like).clone() if total is None else total.to(zero)
