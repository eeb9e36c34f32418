"""`evaluate`: any function of a model and a batch, for every client."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffparams._clients import local_tensors
from diffparams._compile.background import Compile
from diffparams._map import (
    ClientInputs,
    Job,
    Options,
    Purpose,
    check_job,
    collect,
    keeps_graph,
    make_plan,
    map_clients,
    ranks,
)
from diffparams._map.ranks import Gathered, ProcessGroup
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.gradient import Objective, evaluate_metric
from diffparams._model.model import Model, functional
from diffparams._model.verb import verb
from diffparams._torch import functorch
from diffparams._utils.pytrees import PyTree


class _Evaluated(NamedTuple):
    """What the function gave for all clients, as a record that ranks can combine."""

    values: Gathered[PyTree]


@verb
def evaluate(
    fn: Callable[..., PyTree],
    model: Model | nn.Module,
    batches: PyTree,
    *,
    local: Mapping[str, Tensor] | None = None,
    args: tuple[PyTree, ...] = (),
    client_args: tuple[PyTree, ...] = (),
    has_aux: bool = False,
    chunk_size: int | None = None,
    compile: Compile = False,
    group: ProcessGroup | None = None,
    vmap: bool | None = None,
    progress: bool = False,
) -> PyTree:
    """Return `fn(net, batch, *args, *client_args)` for each client, stacked along axis 0.

    The module runs in the mode that it is in, and what it writes to its buffers is dropped. The
    result has a graph only where that of `client_grads` would have one without `create_graph`.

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
    with ranks.join(group, "evaluate()", model) as call:
        model = functional(model)
        keep_graph = keeps_graph(False, fn, model, batches, local, args, client_args)
        refuses_data_grad = torch.is_grad_enabled() and not keep_graph
        with torch.set_grad_enabled(keep_graph):
            job = make_job(
                fn,
                model,
                ranks.local_clients(call, batches),
                local=local,
                args=args,
                client_args=client_args,
                has_aux=has_aux,
                chunk_size=chunk_size,
                compile=compile,
                vmap=vmap,
                progress=progress,
            )
            job = job._replace(refuses_data_grad=refuses_data_grad)
            return ranks.over_ranks(call, _run, _Evaluated)(job, None).values


def make_job(
    fn: Callable[..., PyTree],
    model: Model | nn.Module,
    batches: PyTree,
    *,
    local: Mapping[str, Tensor] | None,
    args: tuple[PyTree, ...],
    client_args: tuple[PyTree, ...],
    has_aux: bool,
    chunk_size: int | None,
    compile: Compile,
    vmap: bool | None,
    progress: bool,
) -> Job:
    """Check the arguments of `evaluate`."""
    job = Job(
        purpose=Purpose.EVALUATE,
        objective=Objective(fn, args=args, has_aux=has_aux),
        model=local_tensors.with_local(functional(model), local, batches),
        batches=batches,
        client_args=client_args,
        options=Options(
            vmap=vmap,
            chunk_size=chunk_size,
            compile=checks.check_compile(compile),
            progress=progress,
        ),
    )
    return check_job(job)


def _run(job: Job, request: None) -> _Evaluated:
    plan = make_plan(job)
    values = collect(map_clients(evaluate_client, plan, job, args=(job.objective,)))
    # They may be views of the model or of the batches.
    return _Evaluated(trees.map_tensors(torch.clone, values))


def evaluate_client(client: ClientInputs, objective: Objective) -> PyTree:
    """Return what the user's function gives for one client."""
    args = objective.args + client.client_args
    output = evaluate_metric(objective.loss, client.model, client.batch, args)
    if objective.has_aux and not (isinstance(output, tuple) and len(output) == 2):
        raise TypeError("fn must return a pair, since has_aux=True.")

    tensors, tree_spec = trees.split(output)
    for leaf in tree_spec.leaves:
        if isinstance(leaf, trees.Constant):
            raise TypeError(
                f"fn must return tensors, not the {type(leaf.value).__name__} {leaf.value!r:.40}. "
                "Leave item() out, and wrap a count in torch.tensor()."
            )
    if not torch.is_grad_enabled():
        # The function may have turned gradients on for itself.
        tensors = [functorch.without_graph(tensor) for tensor in tensors]
    return tree_spec.fill(tensors)
