"""`evaluate`: any function of a model and a batch, for every client, with no gradient."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._clients import personal
from diffparams._compile.background import Compile
from diffparams._map import executor, jobs
from diffparams._map import old_ranks as ranks
from diffparams._map.distributed.collectives import ProcessGroup
from diffparams._map.distributed.joint import joint_if_any
from diffparams._map.executor import Chunk, Route, Work
from diffparams._map.job import Demand, Job, Options
from diffparams._model import trees
from diffparams._model.batches import rows
from diffparams._model.gradient import Objective, evaluate_metric
from diffparams._model.model import Model, functional
from diffparams._model.vectorise import vmapped
from diffparams._model.verb import verb
from diffparams._utils import pytrees, scope

_DEMAND = Demand(unfactored="evaluate takes no gradient", differentiates=False)


@verb
def evaluate(
    fn: Callable[..., Any],
    model: Model | nn.Module,
    batches: Any,
    *,
    local: Mapping[str, Tensor] | None = None,
    args: tuple[Any, ...] = (),
    client_args: tuple[Any, ...] = (),
    has_aux: bool = False,
    chunk_size: int | None = None,
    compile: Compile = False,
    group: ProcessGroup | None = None,
    vmap: bool | None = None,
    progress: bool = False,
) -> Any:
    """`fn(net, batch, *args, *client_args)` for each client, stacked along axis 0, with no graph.

    The module runs in the mode that it is in, and what it writes to its buffers is dropped.

    Args:
        fn: Sees one client's batch, and returns a pytree of tensors with the same shapes for all.
        model: The weights that all clients share, or a `stack` with one model per client.
        batches: A pytree with the clients along axis 0, or `clients(...)`.
        local: Parameters or buffers with a client axis, by name, as in `federated_round`.
        has_aux: Whether `fn` must return a pair, as a loss with an `aux` does.
        group: A `torch.distributed` process group, each rank of which passes its own clients.
            The result covers all clients, in the order of the ranks.
        args: As in `client_grads`; so are the other options.

    Returns:
        The pytree that `fn` returns, with a leading axis of clients on each tensor.

    Example:
        >>> def accuracy(net, batch):
        ...     x, y = batch
        ...     return (net(x).argmax(1) == y).float().mean()
        >>> batches = torch.randn(25, 8, 4), torch.randint(3, (25, 8))
        >>> dp.evaluate(accuracy, nn.Linear(4, 3), batches).shape
        torch.Size([25])
    """
    objective, options = Objective(fn, args, has_aux), Options(vmap, chunk_size, compile, progress)
    with torch.no_grad(), joint_if_any(group, "evaluate()", model) as joint:
        model = personal.with_local(functional(model), local, batches)
        job = jobs.checked(joint, objective, model, batches, client_args, options, demand=_DEMAND)
        (job,), found = ranks.replicated(job, {}), None
        if not job.is_idle:
            with scope.Scope():
                work = Work(_together, one_client, (job.objective,), name="fn")
                found = rows.in_order(list(executor.run(job, work)), "result")
        # It may be a view of the model or of the batches.
        return trees.map_tensors(torch.clone, found) if joint is None else _of_all_ranks(job, found)


def _together(route: Route, chunk: Chunk, objective: Objective) -> Any:
    return vmapped(lambda own: one_client(Route(False), own, objective), chunk)


def one_client(route: Route, chunk: Chunk, objective: Objective) -> Any:
    args = objective.args + chunk.client_args
    out = evaluate_metric(objective.loss, chunk.model, chunk.batch, args)
    if objective.has_aux and not (isinstance(out, tuple) and len(out) == 2):
        raise TypeError("fn must return a pair, since has_aux=True.")
    tensors, tree_spec = trees.split(out)
    for leaf in (leaf for leaf in tree_spec.leaves if isinstance(leaf, trees.Constant)):
        raise TypeError(
            f"fn must return tensors, not the {type(leaf.value).__name__} {leaf.value!r:.40}. "
            "Leave item() out, and wrap a count in torch.tensor()."
        )
    return tree_spec.fill(list(map(Tensor.detach, tensors)))


def _of_all_ranks(job: Job, own: Any) -> Any:
    """A rank without clients has not seen the result's containers, and gets dicts and lists."""
    tensors, tree_spec = trees.split(own)
    outline = json.dumps(tree_spec.fill(range(len(tensors))), default=vars)
    count = len(tensors[0]) if tensors else 0
    found = ranks.finish(job, count, gathered=tensors, note=outline if count else None)
    if len(outlines := set(filter(None, found.notes))) > 1:
        raise ValueError(f"fn gives the ranks results of unlike structures: {sorted(outlines)}.")
    places, spec = pytrees.flatten(json.loads(outlines.pop()))
    return (tree_spec.spec if count else spec).unflatten(map(found.rows, places))
