"""`explain`: how a call would run, and why."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from diffparams._clients import client_grads, client_stats, evaluate, federated_round, maml, members
from diffparams._clients.adapt import adapt, make_inner_loop
from diffparams._clients.client_updaters import is_stack
from diffparams._compile import cache
from diffparams._loops.unroll import unroll
from diffparams._map import (
    ClientFunction,
    ClientInputs,
    Execution,
    GroupPlan,
    Job,
    Purpose,
    check_job,
    keeps_graph,
    make_plan,
    planning,
    profiling,
)
from diffparams._map.client_function import compiled_name, run_vectorised
from diffparams._map.clients import Clients
from diffparams._map.plan import Plan
from diffparams._model import tensor_models, trees, vectorise
from diffparams._model.batches import rows
from diffparams._model.batches.micro_batches import has_pieces
from diffparams._model.gradient_terms import GradientTerms, gradient_terms
from diffparams._model.inspection import without_effects
from diffparams._model.model import functional
from diffparams._model.selection import narrowed
from diffparams._model.verb import outside_inference_mode
from diffparams._ops.terms import Dense
from diffparams._tools import slow_paths
from diffparams._utils import call_context, random_state
from diffparams._utils.fallbacks import FallbackReason, Unsupported
from diffparams._utils.pytrees import PyTree

Arguments = Mapping[str, PyTree]
Result = TypeVar("Result")

_VERBS = (
    client_grads.client_grads,
    client_stats.client_stats,
    federated_round.federated_round,
    maml.maml,
    evaluate.evaluate,
    adapt,
    unroll,
)


def explain(verb: Callable[..., object], /, *args: PyTree, **kwargs: PyTree) -> Plan:
    """Return what `verb(*args, **kwargs)` would do, without doing it.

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
    call = inspect.signature(verb).bind(*args, **kwargs)
    call.apply_defaults()
    arguments = call.arguments
    has_members = is_stack(arguments.get("model")) or is_stack(arguments.get("updater"))
    if verb is unroll or (verb is adapt and not has_members):
        return _explain_one_loop(arguments)

    if verb in (adapt, maml.maml):
        arguments["model"] = tensor_models.as_model(arguments["model"])
    if arguments.get("only") is not None:
        arguments["model"] = narrowed(functional(arguments["model"]), arguments.pop("only"))
    background = arguments["compile"] == "background"
    if background:
        arguments["compile"] = True
    with contextlib.ExitStack() as stack:
        stack.enter_context(call_context.CallContext(background=background))
        # A DataLoader shuffles with the host's generator.
        stack.enter_context(random_state.preserved())
        for argument in arguments.values():
            if isinstance(argument, Clients):
                stack.enter_context(argument.rewound())
        if torch.is_inference_mode_enabled():
            stack.enter_context(outside_inference_mode(call))
        stack.enter_context(torch.set_grad_enabled(_keeps_graph(verb, arguments)))
        return _explain_job(_make_job(verb, arguments))


def _explain_one_loop(arguments: Arguments) -> Plan:
    reasons = ["There is one loop, and no clients to vectorise."]
    compiled = bool(arguments["compile"])
    if compiled and not cache.can_run_compiled():
        compiled = False
        reasons.append(planning.UNCOMPILED_INSIDE)
    if compiled and has_pieces(arguments.get("batch", arguments.get("xs"))):
        compiled = False
        reasons.append(planning.UNCOMPILED_MICRO_BATCHES)
    return _looped(reasons, compiled=compiled)


def _keeps_graph(verb: Callable[..., object], arguments: Arguments) -> bool:
    """Return whether the verb plans and runs with grad mode on."""
    if verb in (maml.maml, adapt):
        return torch.is_grad_enabled()
    others = dict(arguments)
    create_graph = others.pop("create_graph", False)
    model = others.pop("model")
    batches = others.pop("batches")
    loss = others.get("loss", others.get("fn"))
    return keeps_graph(create_graph, loss, model, batches, others)


def _make_job(verb: Callable[..., object], arguments: Arguments) -> Job:
    """Check the arguments as the verb does, and return its job."""
    if verb is client_grads.client_grads:
        with_mode = {**arguments, "keep_graph": torch.is_grad_enabled()}
        return check_job(_call_with(client_grads.describe_job, with_mode))
    if verb is maml.maml:
        job, _ = maml.check_tasks(*_call_with(maml.describe_job, arguments))
        return job
    if verb is adapt:
        loss = tensor_models.loss_of(arguments["model"], arguments["loss"])
        job, _ = members.make_job(
            None,
            _call_with(make_inner_loop, {**arguments, "loss": loss}),
            arguments["model"],
            arguments["batch"],
            arguments["state"],
            client_args=arguments["client_args"],
            chunk_size=arguments["chunk_size"],
            vmap=arguments["vmap"],
        )
        return job
    if verb is client_stats.client_stats:
        return _call_with(client_stats.make_job, arguments).job
    if verb is federated_round.federated_round:
        return _call_with(federated_round.make_job, arguments).job
    return _call_with(evaluate.make_job, arguments)


def _call_with(function: Callable[..., Result], arguments: Arguments) -> Result:
    """Call `function` with those of the arguments that it has a parameter for."""
    return function(**{name: arguments[name] for name in inspect.signature(function).parameters})


def _explain_job(job: Job) -> Plan:
    if job.client_count == 0:
        return dataclasses.replace(_looped(["There are no clients."]), chunk_size=0)
    with random_state.preserved([job.device]):
        if isinstance(job.batches, Clients):
            job = planning.with_first_clients(job)
        plans = list(make_plan(job))
        largest = max(plans, key=lambda plan: plan.group.size)
        plan = _describe(largest, group_count=len(plans))
        if not call_context.is_eager():
            return plan
        with torch.no_grad(), without_effects(job.user_objects, [job.device]):
            plan = _with_fallbacks(job, largest, plan)
    if job.objective.factored and not plan.vectorised:
        return dataclasses.replace(plan, factored=True)
    return plan


def _describe(plan: GroupPlan, *, group_count: int) -> Plan:
    reasons = list(plan.reasons)
    if group_count > 1 and plan.execution is not Execution.PACKED:
        reasons.append(
            f"The clients have {group_count} shapes, each with a plan of its own. This is that of "
            f"client {plan.group.positions[0]} and {plan.group.size - 1} more."
        )
    if plan.execution is Execution.LOOP:
        return _looped(reasons, compiled=plan.compiled)
    return Plan(
        vectorised=True,
        factored=plan.factored,
        compiled=plan.compiled,
        chunk_size=plan.chunk_size,
        reasons=tuple(reasons),
    )


def _looped(reasons: list[str], *, compiled: bool = False) -> Plan:
    return Plan(
        vectorised=False, factored=False, compiled=compiled, chunk_size=1, reasons=tuple(reasons)
    )


def _with_fallbacks(job: Job, group_plan: GroupPlan, plan: Plan) -> Plan:
    """Return the plan after the fallbacks that the call would take, by running one client."""
    fn: Callable[..., PyTree] = gradient_terms
    if job.purpose is Purpose.EVALUATE:
        fn = evaluate.evaluate_client
    function = ClientFunction(fn, args=(job.objective,))
    client = trees.map_tensors(Tensor.detach, profiling.first_client(job, group_plan.group))
    batch, client_args = trees.map_tensors(lambda t: t[None], (client.batch, client.client_args))
    model = trees.map_tensors(Tensor.detach, rows.select(job.model, group_plan.group.positions[:1]))
    chunk = ClientInputs(model=model, batch=batch, client_args=client_args)

    reasons = []
    factored = plan.factored
    if plan.vectorised:
        obstacle = None
        try:
            results, _ = run_vectorised(function, chunk, is_real=None, factored=factored)
        except Unsupported as error:
            obstacle = error.reason
        # Outside the `except` block, a bug in the loss is raised just once.
        if obstacle is not None:
            return _loop_instead(job, function, client, obstacle)
        reasons += slow_paths.describe_slow_ops(call_context.current().slow_ops)
        if factored and not _has_factors(results):
            factored = False
            reasons.append("No use of a weight can stay factored.")

    uncompiled = []
    if plan.compiled:
        is_real = None
        uncompiled = slow_paths.obstacles_to_tracing(
            run_vectorised, function, chunk, is_real, plan.factored, name=compiled_name(job)
        )
    return dataclasses.replace(
        plan,
        factored=factored,
        compiled=plan.compiled and not uncompiled,
        reasons=(*plan.reasons, *reasons, *uncompiled),
    )


def _loop_instead(
    job: Job, function: ClientFunction, client: ClientInputs, reason: FallbackReason
) -> Plan:
    # If the fault is a bug of the user's, plain torch raises it.
    function.fn(client, *function.args)
    if job.options.vmap:
        vectorise.report_fallback(reason, required=True)
    return _looped([reason.describe("in a loop over the clients")])


def _has_factors(results: GradientTerms) -> bool:
    return any(not isinstance(term, Dense) for addends in results.terms for term in addends)
