"""`federated_round`: every client's local steps, then their weighted mean."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from diffparams._clients import average, finiteness, local_tensors, weighting
from diffparams._clients.client_updaters import expect_updaters, sort_updaters
from diffparams._clients.local_training import describe_steps
from diffparams._clients.origins import choose_origins
from diffparams._clients.rounds import RoundRequest, RoundResult, run_round
from diffparams._clients.transforms import Transform
from diffparams._clients.weighting import Weights
from diffparams._compile.background import Compile
from diffparams._loops.method import DEFAULT_METHOD, Method
from diffparams._loops.training import (
    InnerLoop,
)
from diffparams._map import (
    Job,
    Options,
    Purpose,
    check_job,
    expect_count,
    keeps_graph,
)
from diffparams._map.ranks import (
    ProcessGroup,
    join,
    local_clients,
    over_ranks,
)
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.gradient import Loss, Objective
from diffparams._model.model import Model, functional
from diffparams._model.result import ClientResult
from diffparams._model.selection import Only, narrowed, widened
from diffparams._model.taps.names import check_names
from diffparams._model.taps.probe import Records
from diffparams._model.verb import verb
from diffparams._utils.numerics import is_readable
from diffparams._utils.pytrees import PyTree, record
from diffparams.updaters._base import Updater


@record
class Round(ClientResult):
    """The result of `federated_round`.

    Attributes:
        model: The weighted mean of the clients' parameters and buffers.
        losses: Shape `[clients]`: the mean of each one's losses, taken before their updates.
        clients: With `keep_clients=True`, the clients' own models as one stack; else None.
        state: With `keep_clients=True`, their updater states, stacked; else None.
        aux: With `has_aux=True`, the mean of each client's second outputs over its steps.
        local: With `local=`, those tensors after the round. A dropped client's are as given.
        kept: With `transform=`, its second outputs, stacked.
        norms: Shape `[clients]`: the norm of each update, after `transform` and before `clip`.
        dropped: Shape `[clients]`, boolean: whom `nonfinite="drop"` has left out.
        taps: For each name in `taps`, the records of each client's last step.
        initial: With `keep_clients=True`, a copy of the parameters that the clients started from,
            without the local ones.
        clip: The bound that the call was given, without a graph.
    """

    model: Model
    losses: Tensor
    clients: Model | None
    state: PyTree
    aux: PyTree = None
    local: dict[str, Tensor] | None = None
    kept: PyTree = None
    norms: Tensor | None = None
    dropped: Tensor | None = None
    taps: Records = dataclasses.field(default_factory=dict)
    initial: dict[str, Tensor] | None = None
    clip: Tensor | None = None
    _totals = ("model",)
    _settings = ("initial", "clip")


@verb
def federated_round(
    loss: Loss,
    model: Model | nn.Module,
    updater: Updater | Model,
    batches: PyTree,
    *,
    args: tuple[PyTree, ...] = (),
    steps: int | None = None,
    weights: Weights = None,
    keep_clients: bool = False,
    create_graph: bool = False,
    chunk_size: int | None = None,
    state: PyTree = None,
    first_order: bool = False,
    proximal: float | Tensor = 0.0,
    method: Method = DEFAULT_METHOD,
    compile: Compile = False,
    group: ProcessGroup | None = None,
    client_args: tuple[PyTree, ...] = (),
    has_aux: bool = False,
    taps: Iterable[str] = (),
    vmap: bool | None = None,
    progress: bool = False,
    local: Mapping[str, Tensor] | None = None,
    transform: Transform | None = None,
    clip: float | Tensor | None = None,
    nonfinite: Literal["raise", "drop"] = "raise",
    only: Only = None,
) -> Round:
    """`adapt` a model to each client's data, and average the results.

    A client's update is its last parameters minus its first, without the `local` ones. It goes
    through `transform` and `clip`, and the weighted mean of the updates is added to the model.

    With SGD and weights that count examples, that is FedAvg (McMahan et al. 2017, arXiv
    1602.05629).

    Args:
        loss: `loss(net, batch, *args) -> scalar`, on one client's batch.
        model: The weights that all clients start from, or a `stack` with one model per client.
        updater: Takes the clients' local steps. A `stack` of updaters gives each client its own.
        batches: A pytree with the clients along axis 0, and in `per_step` with time along axis 1;
            `steps` or `micro_batches` of such pytrees; or `clients(...)`, whose items may be any
            batch that `adapt` takes, such as `steps(loader, epochs=2)`.
        args: Further inputs of the loss, which all clients share.
        steps: As in `adapt`; so are `first_order`, `proximal`, `method` and `compile`.
        weights: The clients' shares, which are normalised; FedAvg passes their example counts.
        keep_clients: Also return each client's model and state.
        create_graph: Let gradients flow back to the model, the updater, `weights`, `args` and the
            data. They always do inside a loop, `compile` or a `torch.func` transform, and if the
            data, `local`, `state` or weights that were computed require grad.
        chunk_size: How many clients to run at a time. By default it suits shapes and device.
        state: The updater's initial state: one for all, or stacked as in `Round.state`.
        group: A `torch.distributed` process group, each rank of which passes its own clients.
            `model`, `losses`, `norms` and `dropped` cover all ranks, and the rest this one.
        client_args: As in `client_grads`; so are `has_aux`, `taps`, `vmap` and `progress`.
        local: Parameters or buffers with a client axis, by name. Each client starts from its own,
            they come back in `Round.local`, and the model's stay as they were.
        transform: `transform(update, *client_args) -> (update, kept)`, on one client's dict.
        clip: Scale each update down to at most this norm. The changes of floating-point buffers
            then count as a part of the update, unless those are `local`.
        nonfinite: With "drop", a client whose result is NaN or infinite gets a weight of zero.
        only: As in `adapt`. The other parameters are no part of the updates.

    Returns:
        A `Round`. Its `model` is the new global model, and its `losses` and `norms` have the shape
        `[clients]`.

    Raises:
        RuntimeError: The gradient of a trainable updater, `weights` or `args` would be dropped.
        ValueError: The result of a client whose weight is not zero is not finite; or with
            `nonfinite="drop"`, that of every such client.

    Example:
        >>> net = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.zeros_(net.weight)
        >>> def loss(net, target):
        ...     return (net.weight - target).square().sum() / 2
        >>> targets, sgd = torch.tensor([2.0, 6.0]), dp.updaters.SGD(0.5)
        >>> dp.federated_round(loss, net, sgd, targets, weights=[3, 1]).model.params
        {'weight': tensor([[1.5000]])}
    """
    with join(group, "federated_round()", model) as call:
        # A read of a stack's `params`, as by `transform`, changes which tensors its members share.
        whole = copy.copy(functional(model))
        model = narrowed(whole, only)
        keep_graph = keeps_graph(create_graph, loss, model, batches, local, state)
        drops_graph = torch.is_grad_enabled() and not keep_graph
        if drops_graph:
            _refuse_lost_gradients(
                updater=updater,
                args=args,
                weights=weights,
                proximal=proximal,
                client_args=client_args,
                transform=transform,
                clip=clip,
            )
        with torch.set_grad_enabled(keep_graph):
            job, request = make_job(
                loss,
                model,
                updater,
                local_clients(call, batches),
                args=args,
                steps=steps,
                weights=weights,
                keep_clients=keep_clients,
                chunk_size=chunk_size,
                state=state,
                first_order=first_order,
                proximal=proximal,
                method=method,
                compile=compile,
                client_args=client_args,
                has_aux=has_aux,
                taps=taps,
                vmap=vmap,
                progress=progress,
                local=local,
                transform=transform,
                clip=clip,
                nonfinite=nonfinite,
            )
            job = job._replace(refuses_data_grad=drops_graph)
            if model.batch_shape:
                request = request._replace(origins=choose_origins(call, job, request))
            result = over_ranks(call, run_round, RoundResult)(job, request)
            return _to_round(result, model, request, whole)


class RoundJob(NamedTuple):
    """The checked arguments of `federated_round`."""

    job: Job
    request: RoundRequest


def make_job(
    loss: Loss,
    model: Model | nn.Module,
    updater: Updater | Model,
    batches: PyTree,
    *,
    args: tuple[PyTree, ...],
    steps: int | None,
    weights: Weights,
    keep_clients: bool,
    chunk_size: int | None,
    state: PyTree,
    first_order: bool,
    proximal: float | Tensor,
    method: Method,
    compile: Compile,
    client_args: tuple[PyTree, ...],
    has_aux: bool,
    taps: Iterable[str],
    vmap: bool | None,
    progress: bool,
    local: Mapping[str, Tensor] | None,
    transform: Transform | None,
    clip: float | Tensor | None,
    nonfinite: str,
) -> RoundJob:
    """Check the arguments of `federated_round`."""
    objective = Objective(loss=loss, args=args, has_aux=has_aux, taps=check_names(taps, "taps"))
    model = local_tensors.with_local(functional(model), local, batches)
    checks.check_loss(loss, model)
    inner_loop = InnerLoop(
        objective=objective,
        updater=cast(Updater, updater),
        steps=steps,
        first_order=first_order,
        proximal=proximal,
        method=method,
    )
    inner_loop, shared_state, extras = sort_updaters(inner_loop, model, state)
    job = Job(
        purpose=Purpose.TRAIN,
        objective=objective,
        model=model,
        batches=batches,
        client_args=client_args,
        options=Options(
            vmap=vmap,
            chunk_size=chunk_size,
            compile=checks.check_compile(compile),
            progress=progress,
        ),
        extras=extras,
    )
    job = check_job(job)
    _check_server_options(transform, clip, nonfinite)
    checks.check_flags(keep_clients=keep_clients)
    if weights is not None:
        weights = _check_shares(weights, job)
        job = expect_count(job, len(weights), "weights")
    job = expect_updaters(job, inner_loop, shared_state)

    request = RoundRequest(
        inner_loop=inner_loop._replace(objective=job.objective),
        state=shared_state,
        keep_clients=keep_clients,
        local=tuple(local or ()),
        transform=transform,
        clip=clip,
        nonfinite=nonfinite,
        weights=weights,
        origins={},
    )
    job = describe_steps(job, inner_loop, shared_state, "batches", in_stages=True)
    return RoundJob(job=job, request=request)


def _refuse_lost_gradients(**inputs: PyTree) -> None:
    """Raise if one of the named arguments requires grad, in a call that keeps no graph."""
    for name, tree in inputs.items():
        tensors, _ = trees.split(tree)
        if any(tensor.requires_grad for tensor in tensors):
            raise RuntimeError(
                f"{name} requires grad, but federated_round() keeps no graph and would drop its "
                "gradient. Pass create_graph=True, or call it under torch.no_grad()."
            )


def _check_server_options(transform: object, clip: object, nonfinite: object) -> None:
    if transform is not None:
        checks.check_callable(transform, "transform", "(update, *client_args) -> (update, kept)")
    if clip is not None:
        weighting.check_bound(clip, "clip")
    finiteness.check_policy(nonfinite)


def _check_shares(weights: Weights, job: Job) -> Tensor:
    shares = weighting.check_weights(weights, job.client_count, job.templates)
    weighting.check_not_negative(shares)
    return shares


def _to_round(result: RoundResult, model: Model, request: RoundRequest, whole: Model) -> Round:
    """Return the result of a round of `model`, which `only` has narrowed from `whole`."""
    _check_some_weight(result.sums.weight, result.dropped)
    # This comes first, since reading `params` gives every tensor of a stack the client axis.
    mean = average.mean_model(model, request.origins, result.sums, request.local)
    initial = None
    if request.keep_clients:
        shared = {name: p for name, p in model.params.items() if name not in request.local}
        initial = {name: param.detach().clone() for name, param in shared.items()}
    return Round(
        model=widened(mean, whole),
        losses=result.losses,
        clients=None if result.clients is None else widened(result.clients, whole),
        state=result.state,
        aux=result.aux,
        local=result.local,
        kept=result.kept,
        norms=result.norms,
        dropped=result.dropped,
        taps=result.taps or {},
        initial=initial,
        clip=weighting.copy_of_bound(request.clip, result.norms),
    )


def _check_some_weight(total: Tensor, dropped: Tensor) -> None:
    """Refuse a mean over clients whose weights have a `total` of zero."""
    if not is_readable(total) or total != 0:
        return
    finiteness.check_some_kept(total, dropped, "trained model")
    weighting.check_total(total, magnitude=total, count=len(dropped))
