"""`client_grads`: every client's gradient in one vectorised pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from diffparams._clients.results import ClientGrads
from diffparams._compile import function
from diffparams._core import checks, private, scope
from diffparams._core.gradient import Loss, differentiate, unaliased
from diffparams._core.model import Model, functional
from diffparams._core.vectorise import in_chunks, vectorise


def client_grads(
    loss: Loss,
    model: Model | nn.Module,
    batches: Any,
    *,
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    chunk_size: int | None = None,
    create_graph: bool = False,
    compile: bool = False,
) -> ClientGrads:
    """The gradient of `loss(net, batch, *args)` for each client's batch.

    Args:
        loss: Sees one client's batch. Returns a scalar, or `(scalar, aux)` with `has_aux=True`.
        model: The weights that all clients share, or a `stack` with one model per client.
        batches: A pytree with the clients along axis 0.
        args: Further inputs of the loss, which all clients share.
        has_aux: Whether the loss also returns a pytree, to be stacked over the clients.
        chunk_size: How many clients to run at a time, which bounds the memory for activations.
        create_graph: Keep the result differentiable. Inside a loop, `compile` or a `torch.func`
            transform it always is.
        compile: Compile the pass.

    Example:
        >>> def loss(net, x):
        ...     return net(x).sum()
        >>> batches = torch.tensor([[[3.0, 4.0]], [[6.0, 8.0]]])  # 2 clients, 1 example each
        >>> dp.client_grads(loss, nn.Linear(2, 1, bias=False), batches).norms()
        tensor([ 5., 10.])
    """
    model, args = functional(model), checks.check_args(args)
    checks.check_loss(loss, model)
    checks.check_count(chunk_size, "chunk_size", least=1)
    count = checks.client_count(model, batches, "batches", "clients")
    checks.check_devices(model=model, batches=batches, args=args)

    def chunk(model: Model, batches: Any) -> ClientGrads:
        if compile:
            return function.call(_all_clients, loss, model, batches, args, has_aux, name="loss")
        return _all_clients(loss, model, batches, args, has_aux)

    with torch.set_grad_enabled(keeps_graph(create_graph)), scope.Scope():
        return in_chunks(chunk, model, batches, count=count, size=chunk_size)


def keeps_graph(create_graph: bool) -> bool:
    """Whether a client verb records a graph."""
    wanted = create_graph or scope.in_differentiable_scope() or private.transforms_active()
    return wanted and torch.is_grad_enabled()


def _all_clients(
    loss: Loss, model: Model, batches: Any, args: tuple[Any, ...], has_aux: bool
) -> ClientGrads:
    def one(model: Model, batch: Any) -> Any:
        found = differentiate(loss, model, batch, args, has_aux=has_aux)
        return found.dense(model), found.loss, found.buffers, found.aux

    grads, losses, buffers, aux = vectorise(one, model, batches, key=id(loss))
    named_grads = dict(zip(model.params, unaliased(grads), strict=True))
    return ClientGrads(named_grads, losses, dict(zip(model.buffers, buffers, strict=True)), aux)
