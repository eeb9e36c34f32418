"""Compare each client verb under `vmap` with its own loop, on two clients that differ.

Equal clients cannot show that an op mixes them up. And each verb has paths of its own under `vmap`:
gradients that stay factored, and weights that differ between the clients after one step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffparams._clients.client_grads import client_grads
from diffparams._clients.client_stats import client_stats
from diffparams._clients.federated_round import federated_round
from diffparams._clients.maml import maml
from diffparams._model import trees
from diffparams._model.gradient import Loss
from diffparams._model.inspection import LossCall, noise
from diffparams._model.model import Model, tensors_of, with_tensors
from diffparams._tools.check.differences import TOLERANCE
from diffparams._tools.check.precise import same_random_numbers
from diffparams._utils.call_context import CallContext
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import PyTree
from diffparams.updaters import SGD

_STEPS = 2
_SECOND_CLIENT = 0.9
"""The factor on its data and its loss. It keeps a probability valid, and integers stay as given."""
_ROUNDING = 1e-10


class _TwoClients(NamedTuple):
    """The arguments of a verb. `options` holds the keywords."""

    loss: Loss
    model: Model
    updater: SGD
    batches: PyTree
    options: dict[str, Any]


def _client_grads(clients: _TwoClients) -> PyTree:
    result = client_grads(clients.loss, clients.model, clients.batches, **clients.options)
    return result.losses, result.flat(), result.buffers


def _client_stats(clients: _TwoClients) -> PyTree:
    result = client_stats(clients.loss, clients.model, clients.batches, **clients.options)
    return result.norms, _flat(list(result.sum.values()))


def _federated_round(clients: _TwoClients) -> PyTree:
    loss, model, updater, batches, options = clients
    result = federated_round(loss, model, updater, batches, steps=_STEPS, **options)
    return result.losses, result.model.flat() - model.flat()


def _maml(clients: _TwoClients) -> PyTree:
    loss, model, updater, batches, options = clients
    leaves = [param.detach().requires_grad_() for param in model.params.values()]
    with torch.enable_grad():
        start = with_tensors(model, params=leaves)
        losses = maml(loss, start, updater, batches, batches, steps=_STEPS, **options).losses
        meta_gradient = torch.autograd.grad(losses.sum(), leaves, materialize_grads=True)
    return losses.detach(), _flat(list(meta_gradient))


_VERBS = {
    "client_grads": _client_grads,
    "client_stats": _client_stats,
    "federated_round": _federated_round,
    "maml": _maml,
}


def difference_from_loop(call: LossCall, *, rate: float, is_random: bool) -> str | None:
    """Name the first verb whose vectorised results are not those of its loop, or return None.

    Args:
        call: One client's call, in double precision.
        rate: The learning rate of the verbs that train.
        is_random: Whether the loss draws random numbers, which `vmap` takes in another order.
    """
    loss = _with_factor(call.loss)
    device = tensors_of(call.model)[0].device
    factors = torch.tensor([1, _SECOND_CLIENT], dtype=torch.float64, device=device)
    clients = _TwoClients(
        loss=noise.with_held_noise(loss) if is_random else loss,
        model=call.model,
        updater=SGD(rate),
        # The factors give a batch without tensors its client axis.
        batches=(trees.map_tensors(_for_two_clients, call.batch), factors),
        options={"args": call.args},
    )
    with noise.HeldNoise() if is_random else contextlib.nullcontext():
        for name, run in _VERBS.items():
            actual = _results(run, clients, vmap=True)
            expected = _results(run, clients, vmap=False)
            if actual is None or expected is None or all(map(_agree, actual, expected)):
                continue
            return (
                f"{name}() gives other results vectorised than in a loop over the clients. Pass "
                "vmap=False, and look for a custom vmap rule or an op that few models use."
            )
    return None


def _with_factor(loss: Loss) -> Loss:
    def loss_with_factor(net: nn.Module, batch_and_factor: PyTree, *args: PyTree) -> Tensor:
        batch, factor = batch_and_factor
        output = loss(net, batch, *args)
        return factor * (output[0] if isinstance(output, tuple) else output)

    return loss_with_factor


def _for_two_clients(tensor: Tensor) -> Tensor:
    first = tensor.detach()
    second = _SECOND_CLIENT * first if tensor.is_floating_point() else first
    return torch.stack([first, second]).requires_grad_(tensor.requires_grad)


def _results(
    run: Callable[[_TwoClients], PyTree], clients: _TwoClients, *, vmap: bool
) -> list[Tensor] | None:
    """Return None if the verb raises, which is no wrong result: by default it then loops."""
    with same_random_numbers(clients.model), torch.no_grad(), CallContext() as context:
        try:
            results = run(clients._replace(options=clients.options | {"vmap": vmap}))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError):
            return None
        finally:
            context.take_notes()
    return [tensor.to_dense() for tensor in trees.tensors_in(results)]


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if not is_differentiable(expected):
        return torch.equal(actual, expected)
    is_finite = expected.isfinite()
    error = (actual - expected)[is_finite].norm()
    return bool(error <= TOLERANCE * expected[is_finite].norm() + _ROUNDING)
