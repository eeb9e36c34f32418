"""`explain`: how a call would run, and why."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffparams._clients import gradients
from diffparams._clients.client_grads import client_grads
from diffparams._clients.client_stats import client_stats
from diffparams._clients.evaluate import evaluate, one_client
from diffparams._clients.federated_round import federated_round
from diffparams._clients.maml import maml
from diffparams._compile import cache
from diffparams._loops.adapt import adapt
from diffparams._loops.unroll_verb import unroll
from diffparams._map import executor, planner
from diffparams._map.clients import Clients
from diffparams._map.executor import Chunk, Route
from diffparams._map.groups import ClientGroup
from diffparams._map.job import Job
from diffparams._map.plan import Plan
from diffparams._model import trees
from diffparams._model.batches.micro_batches import has_pieces
from diffparams._model.vectorise import vectorise
from diffparams._ops.terms import Dense
from diffparams._tools.check import rehearsal
from diffparams._tools.check.precise import rewinding
from diffparams._utils import scope

_VERBS = (client_grads, client_stats, federated_round, maml, evaluate, adapt, unroll)


def explain(verb: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """What `verb(*args, **kwargs)` would do, without doing it.

    It checks the arguments, and tries the loss on one client. Nothing is compiled, no other rank is
    met, and generators of clients or of random numbers are left where they were. Of unequal
    clients, it describes those with the commonest shapes.

    Args:
        verb: `client_grads`, `client_stats`, `federated_round`, `maml`, `evaluate`, `adapt` or
            `unroll`.

    Returns:
        A `Plan`, which prints as a short table.

    Example:
        >>> def loss(net, x):
        ...     return net(x).square().mean()
        >>> plan = dp.explain(dp.client_grads, loss, nn.Linear(4, 2), torch.randn(25, 8, 4))
        >>> plan.vectorised, plan.compiled, plan.chunk_size
        (True, False, 25)
        >>> plan.reasons[0]
        "The job is small, so Python's cost per op decides, and a chunk pays it once."
    """
    if not any(verb is known for known in _VERBS):
        names = ", ".join(known.__name__ for known in _VERBS)
        raise TypeError(f"explain() takes one of {names} first, and then its arguments.")
    given = inspect.signature(verb).bind(*args, **kwargs).arguments
    if verb in (adapt, unroll):
        compiled = bool(given.get("compile")) and cache.can_run_compiled()
        why = ["There is one loop, and no clients to vectorise."]
        why += [planner.UNCOMPILED] * (bool(given.get("compile")) and not compiled)
        if compiled and has_pieces(given.get("batch", given.get("xs"))):
            compiled, why = False, [*why, planner.UNCOMPILED_PIECES]
        return Plan(False, False, compiled, 1, tuple(why))
    kwargs.pop("group", None)
    with contextlib.ExitStack() as stack:
        # A DataLoader shuffles with the host's generator.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for source in given.values():
            if isinstance(source, Clients):
                stack.enter_context(source.rewound())
        plan = executor.before_work(lambda: verb(*args, **kwargs), _plan)
    return plan or Plan(False, False, False, 0, ("There are no clients.",))


def _plan(job: Job, client_groups: list[ClientGroup]) -> Plan:
    client_group = max(client_groups, key=lambda client_group: len(client_group.positions))
    with rewinding(job.like.device):
        plan = planner.plan(job, client_group, len(client_groups))
        why = list(plan.reasons)
        if planner.packs(job):
            count = sum(len(client_group.positions) for client_group in client_groups)
            plan = Plan(True, True, False, min(count, job.options.chunk_size or count), ())
            why = ["The examples of separable clients run together, as many as fit in a chunk."]
            why += ["compile=True has no effect on separable clients."] * job.options.compile
        elif planner.runs_each(job, client_groups):
            why.append(
                "One client's program serves any number of clients, in a native loop, unless the "
                "loss draws random numbers or needs a kernel of torch's."
            )
        elif len(client_groups) > 1:
            why.append(
                f"The clients have {len(client_groups)} shapes, each with a plan of its own. "
                f"This is that of client {client_group.positions[0]} and "
                f"{len(client_group.positions) - 1} more."
            )
        plan = dataclasses.replace(plan, reasons=tuple(why))
        return _rehearsed(job, client_group, plan) if scope.is_eager() else plan


def _rehearsed(job: Job, client_group: ClientGroup, plan: Plan) -> Plan:
    """The plan, less what turns out not to work for the loss."""
    model, batch, extra = trees.map_tensors(Tensor.detach, planner.sample(job, client_group))
    if not job.demand.differentiates:
        return _evaluated(job, Chunk(model, batch, extra, None), plan)
    problem = rehearsal.Problem(job.objective.loss, model, batch, job.objective.args + extra)
    with torch.no_grad():
        vectorised, slow = rehearsal.vectorisation(problem) if plan.vectorised else (False, [])
        if plan.vectorised and not vectorised:
            if job.options.vmap:
                raise RuntimeError(f"vmap=True, but {slow[0]}")
            return Plan(False, False, False, 1, tuple(slow))
        uncompiled = rehearsal.compilation(problem) if plan.compiled else []
        factored = plan.factored and _has_factors(job, Chunk(model, batch, extra, None))
    dense = ["No use of a weight can stay factored."] * (plan.factored and not factored)
    reasons = (*plan.reasons, *slow, *uncompiled, *dense)
    return Plan(vectorised, factored, plan.compiled and not uncompiled, plan.chunk_size, reasons)


def _evaluated(job: Job, chunk: Chunk, plan: Plan) -> Plan:
    stacked = trees.map_tensors(lambda tensor: tensor[None], chunk)
    with scope.Scope() as call:
        fn = functools.partial(one_client, Route(False), objective=job.objective)
        vectorise(fn, stacked, key="explain", vmap=plan.vectorised and job.options.vmap)
        loops = call.take_notes()
    return Plan(False, False, False, 1, tuple(loops)) if loops else plan


def _has_factors(job: Job, chunk: Chunk) -> bool:
    stacked = trees.map_tensors(lambda tensor: tensor[None], chunk)
    found = gradients.factored(stacked, job.objective)
    return any(type(term) is not Dense for own in found.terms for term in own)
