"""`federated_round`: every client's local steps, then their weighted mean."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from diffparams._clients import personal, rounds, training, weighting
from diffparams._clients.average import Average, Server, changed
from diffparams._clients.rounds import Trained
from diffparams._clients.transforms import Transform
from diffparams._clients.weighting import Weights
from diffparams._compile.background import Compile
from diffparams._loops import inner
from diffparams._loops.inner import Learner, Schedule
from diffparams._loops.loop import Method
from diffparams._loops.unroll import DEFAULT_METHOD
from diffparams._map import jobs, ranks
from diffparams._map.clients import Clients
from diffparams._map.distributed.collectives import ProcessGroup
from diffparams._map.distributed.joint import joint_if_any
from diffparams._map.job import Job, Options
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.gradient import Loss, Objective
from diffparams._model.model import Model, functional, parts
from diffparams._model.taps.probe import Records
from diffparams._model.verb import verb
from diffparams._utils import scope
from diffparams._utils.pytrees import record
from diffparams.updaters._base import Updater


@record
class Round:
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
    """

    model: Model
    losses: Tensor
    clients: Model | None
    state: Any
    aux: Any = None
    local: dict[str, Tensor] | None = None
    kept: Any = None
    norms: Tensor | None = None
    dropped: Tensor | None = None
    taps: Records = dataclasses.field(default_factory=dict)
    initial: dict[str, Tensor] | None = None
    _stacked = ("losses", "state", "aux", "local", "kept", "norms", "dropped", "taps")


@verb
def federated_round(
    loss: Loss,
    model: Model | nn.Module,
    updater: Updater | Model,
    batches: Any,
    *,
    args: tuple[Any, ...] = (),
    steps: int | None = None,
    weights: Weights = None,
    keep_clients: bool = False,
    create_graph: bool = False,
    chunk_size: int | None = None,
    state: Any = None,
    first_order: bool = False,
    proximal: float | Tensor = 0.0,
    method: Method = DEFAULT_METHOD,
    compile: Compile = False,
    group: ProcessGroup | None = None,
    client_args: tuple[Any, ...] = (),
    has_aux: bool = False,
    taps: Iterable[str] = (),
    vmap: bool | None = None,
    progress: bool = False,
    local: Mapping[str, Tensor] | None = None,
    transform: Transform | None = None,
    clip: float | Tensor | None = None,
    nonfinite: Literal["raise", "drop"] = "raise",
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
            data. Inside a loop, `compile` or a `torch.func` transform they always do.
        chunk_size: How many clients to run at a time. By default it suits shapes and device.
        state: The updater's initial state: one for all, or stacked as in `Round.state`.
        group: A `torch.distributed` process group, each rank of which passes its own clients.
            `model`, `losses`, `norms` and `dropped` cover all ranks, and the rest this one.
        client_args: As in `client_grads`; so are `has_aux`, `taps`, `vmap` and `progress`.
        local: Parameters or buffers with a client axis, by name. Each client starts from its own,
            they come back in `Round.local`, and the model's stay as they were.
        transform: `transform(update, *client_args) -> (update, kept)`, on one client's dict.
        clip: Scale each update down to at most this norm.
        nonfinite: With "drop", a client whose result is NaN or infinite gets a weight of zero.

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
    objective = Objective(loss, args, has_aux, taps)  # type: ignore[arg-type]
    options, graph = (
        Options(vmap, chunk_size, checks.check_compile(compile), progress),
        jobs.keeps_graph(create_graph),
    )
    learner, schedule = Learner(objective, updater, first_order, proximal), Schedule(steps, method)  # type: ignore[arg-type]
    drops = torch.is_grad_enabled() and not graph
    with torch.set_grad_enabled(graph), joint_if_any(group, "federated_round()", model) as joint:
        given = personal.with_local(server := functional(model), local, batches)
        job = jobs.checked(joint, objective, given, batches, client_args, options)
        job, learner = _with_updaters(job, learner)
        inner.check(learner, schedule)
        _check_server(transform, clip, nonfinite)
        checks.check_devices(model=job.model, updater=learner.updater, state=state)
        if drops:
            named = {"args": args, "client_args": client_args, "proximal": proximal, "clip": clip}
            _check_nothing_dropped(updater=updater, weights=weights, transform=transform, **named)
        if not (job.is_idle or isinstance(job.batches, Clients)):
            inner.step_count(job.batches, steps, "batches", axis=1)
        job, factors = jobs.with_weights(job, weights)
        if joint is None and factors is not None:
            weighting.normalised(factors)
        if factors is not None:
            weighting.check_shares(factors)
        job, shared, own = _states(job, learner, state)
        names, first = tuple(local or ()), job.model if server.batch_shape else server
        agreed = {"keep_clients": keep_clients, "local": sorted(names), "nonfinite": nonfinite}
        job, learner, shared, transform, clip = inner.replicated(
            job, learner, schedule, agreed, state=shared, transform=transform, clip=clip
        )
        origin = _origin(job, first, factors)
        job = job._replace(demand=training.demand(job, learner, schedule))
        bound = None if clip is None else weighting.as_tensor(clip, job.templates)
        rules = Server(names, transform, bound, nonfinite == "drop")
        new = functools.partial(Average, job, factors, origin, rules)
        with scope.Scope(trains=True):
            if job.is_idle:
                kept = inner.of_nobody(learner, job.model, shared) if keep_clients else (None, None)
                trained, average = rounds.of_nobody(job, local), new()
            else:
                work = training.work(learner, schedule, shared, own)
                trained, average = rounds.train(job, work, new, keep_clients)
                carry = trained.carry
                kept = (None, None) if carry is None else (carry.model(job.model), carry.state)
        return _result(job, origin, average, trained, kept)


def _result(job: Job, origin: Model, average: Average, trained: Trained, clients: Any) -> Round:
    (outputs, (norms, finite, kept, local), _), server = trained, average.server
    factors, dropped = average.shares, ~finite if server.drops else torch.zeros_like(finite)
    if factors is None:
        factors = weighting.as_tensor(1, job.templates).expand(len(finite))
    factors, totals = factors.masked_fill(dropped, 0), average.totals()
    module_spec, firsts = parts(job.model)
    for name, tensor in local.items():
        is_new = finite.view(-1, *[1] * (tensor.ndim - 1))
        local[name] = torch.where(is_new, tensor, firsts[module_spec.slots[name]][: len(finite)])
    found = ranks.finish(
        job,
        len(finite),
        sums=[factors.sum(), factors.detach().abs().sum(), *totals.values()],
        gathered=[] if job.is_idle else [outputs.losses, norms, dropped],
        local=(*clients, outputs.aux, local or None, kept, outputs.taps),
        weighted=average.shares is not None,
    )
    (total, magnitude, *sums), dropped = found.sums, found.rows(2)
    if server.drops and weighting.is_readable(total) and not total and dropped.any():
        raise ValueError(
            f"Every client with a weight was dropped: the trained model is NaN or infinite for "
            f"{weighting.listed(dropped)}. Check their data, or lower the learning rate."
        )
    if job.joint is not None:
        weighting.check_total(total, magnitude, found.clients)
    mean = changed(origin, dict(zip(totals, sums, strict=True)), total, server.local)
    *own, taps = found.local
    initial = None
    if clients[0] is not None:
        started = job.model.params.items()
        initial = {name: p.detach().clone() for name, p in started if name not in server.local}
    return Round(mean, found.rows(0), *own, found.rows(1), dropped, taps, initial)  # type: ignore[call-arg]


def _check_server(transform: Any, clip: Any, nonfinite: Any) -> None:
    if transform is not None:
        checks.check_callable(transform, "transform", "(update, *client_args) -> (update, kept)")
    weighting.check_clip(clip)
    if nonfinite not in ("raise", "drop"):
        raise ValueError(f'nonfinite must be "raise" or "drop", not {nonfinite!r}.')


def _with_updaters(job: Job, learner: Learner) -> tuple[Job, Learner]:
    """With a stack of updaters, the learner gets the first, which has the form of them all."""
    stack: Any = learner.updater
    if not (isinstance(stack, Model) and stack.batch_shape):
        return job, learner
    stack = ranks.with_stacked(stack, lambda tensor: tensor.to(job.like.device))
    count = checks.axis_length(*trees.split(stack), "updater", "clients", expected=job.expected)
    first = ranks.with_stacked(stack, lambda t: t[0] if count else t.new_ones(t.shape[1:]))
    expected = job.expected or (count, "updater")
    return job._replace(updaters=stack, expected=expected), learner.using(first)


def _states(job: Job, learner: Learner, state: Any) -> tuple[Job, Any, Any]:
    """The job, a state for all and a stacked one. The last says how many clients there are."""
    if tensors := trees.split(state)[0]:
        one = ranks.with_stacked(job.model, lambda tensor: tensor[0])
        fresh = trees.split(inner.start(learner, one, None).state)[0]
        more = sum(t.ndim for t in tensors) > sum(t.ndim for t in fresh)
        if more if len(fresh) == len(tensors) else job.model.batch_shape:
            return jobs.with_stacked(job, state, "state"), None, state
    return job, state, None


def _origin(job: Job, model: Model, weights: Tensor | None) -> Model:
    """What changes are counted from, on every rank. Of a stack, the first client's that counts.

    The mean does not depend on which it is, so over ranks it is a constant.
    """
    if not model.batch_shape:
        return model
    own = ranks.stacked_tensors(model)
    if weights is None or job.is_idle:
        own = [tensor[0] for tensor in own]
    else:
        index = (weights != 0).int().argmax(0, keepdim=True)
        own = [tensor.index_select(0, index)[0] for tensor in own]
    if job.joint is not None:
        silent = job.is_idle or (weights is not None and not weights.any())
        first = all(job.joint.meet(silent, again=True)[: job.joint.ranks.index]) and not silent
        own = job.joint.ranks.add_up(own if first else list(map(torch.zeros_like, own)))
    common = iter(own)
    return ranks.with_stacked(model, lambda _: next(common))


def _check_nothing_dropped(**named: Any) -> None:
    for name, tree in named.items():
        if any(tensor.requires_grad for tensor in trees.split(tree)[0]):
            raise RuntimeError(
                f"{name} requires grad, but federated_round() keeps no graph and would drop its "
                "gradient. Pass create_graph=True, or call it under torch.no_grad()."
            )
