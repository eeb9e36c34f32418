"""Compare the verbs with the oracle: two clients' gradients, and a few steps of training."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from diffparams._clients.adapt import adapt
from diffparams._clients.client_grads import client_grads
from diffparams._model import trees
from diffparams._model.inspection import LossCall
from diffparams._model.model import Model
from diffparams._ops.derivatives import Grads
from diffparams._tools.check.oracle import Oracle
from diffparams._tools.check.precise import same_random_numbers
from diffparams._utils import numerics
from diffparams._utils.call_context import CallContext
from diffparams._utils.numerics import widen
from diffparams._utils.random_state import RandomState
from diffparams.updaters import SGD

_STEPS = 3
_RELATIVE_STEP = 0.03
"""The first step of training moves the parameters by this share of their norm."""


def disagreement(call: LossCall, oracle: Oracle, *, rate: float) -> str | None:
    """Describe how a verb differs from plain torch on the user's module, or return None."""
    with same_random_numbers(call.model) as start:
        with oracle.undone():
            first = oracle.run()
        # A loss that seeds the generator itself moves it only once.
        between = RandomState.capture(start.accelerators)
        with oracle.undone():
            second = oracle.run()
        is_random = between.has_moved()
    losses = torch.stack([first.loss, second.loss])
    gradients = torch.stack([first.gradient, second.gradient])
    if not (losses.isfinite().all() and gradients.isfinite().all()):
        return None

    # `vmap` takes torch's random numbers in another order. A loop takes them as the oracle does.
    vmap_options: list[bool | None] = [False]
    if not is_random:
        vmap_options.append(None)
    for vmap in vmap_options:
        if not _clients_agree(call, losses, gradients, has_aux=oracle.has_aux, vmap=vmap):
            return (
                "client_grads() does not give what the loss and backward() give on your module. "
                "Look for a way to its parameters other than the loss's first argument, for a hook "
                "on a parameter, or for state outside the module."
            )
    return _disagreement_in_training(call, oracle, rate)


def _clients_agree(
    call: LossCall, losses: Tensor, gradients: Tensor, *, has_aux: bool, vmap: bool | None
) -> bool:
    batches = trees.map_tensors(lambda tensor: torch.stack([tensor, tensor]), call.batch)
    if not trees.tensors_in(batches):
        return True
    with same_random_numbers(call.model), CallContext() as context:
        result = client_grads(
            call.loss, call.model, batches, args=call.args, has_aux=has_aux, vmap=vmap
        )
        context.take_notes()
    return _is_close(result.losses, losses) and _is_close(result.flat(), gradients)


def learning_rate(model: Model, grads: Grads) -> float:
    """Return a rate at which SGD moves the model enough to matter, and does not diverge."""
    slope = math.hypot(*(float(widen(grad).norm()) for grad in grads if grad is not None))
    distance = _RELATIVE_STEP * max(float(widen(model.flat()).norm()), 1e-2)
    return min(1.0, distance / max(slope, 1e-30))


def _disagreement_in_training(call: LossCall, oracle: Oracle, rate: float) -> str | None:
    with same_random_numbers(call.model), oracle.undone():
        expected = torch.stack([oracle.step(rate) for _ in range(_STEPS)])
    try:
        with same_random_numbers(call.model):
            adapted = adapt(
                call.loss,
                call.model,
                SGD(rate),
                call.batch,
                steps=_STEPS,
                args=call.args,
                has_aux=oracle.has_aux,
            )
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        return f"Training raises: {error}"
    if not expected.isfinite().all() or _is_close(adapted.losses, expected):
        return None

    problem = f"{_STEPS} steps of adapt() do not give the losses of SGD on your module."
    if oracle.changed_attributes:
        names = ", ".join(map(repr, sorted(oracle.changed_attributes)))
        problem += f" Each step drops what forward() has set in {names}."
    return f"{problem} Keep state between steps in a buffer of its own."


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    # `close` allows the cube root of the `eps` that it is given. A verdict of "ok" should promise
    # the square root of the dtype's. In half precision that would be loose, hence the cap.
    eps = min(numerics.epsilon(expected) ** 1.5, 1e-4)
    return bool(numerics.close(actual, expected, same_kernels=False, scale=30, eps=eps))
