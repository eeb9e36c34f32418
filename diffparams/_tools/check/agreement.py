"""Compare the verbs with the oracle: two clients' gradients, and a few steps of training."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from diffparams._clients.client_grads import client_grads
from diffparams._loops.adapt import adapt
from diffparams._model import trees
from diffparams._tools.check.oracle import Oracle, Pass
from diffparams._tools.check.precise import rewinding
from diffparams._tools.check.rehearsal import Problem
from diffparams._utils import scope
from diffparams._utils.numerics import epsilon
from diffparams.updaters._sgd import SGD

_STEPS = 3


def disagreements(problem: Problem, oracle: Oracle) -> Iterator[str]:
    """Each way in which a verb's result is not that of plain torch on the user's module."""
    passes, states = [], []
    with rewinding(problem.device):
        for _ in range(2):
            with oracle.undone():
                passes.append(oracle.run())
            states.append(_random_state(problem.device))
    expected = Pass(*map(torch.stack, zip(*passes, strict=True)))
    if not all(part.isfinite().all() for part in expected):
        return
    options: Any = {"args": problem.args, "has_aux": oracle.has_aux}
    # `vmap` takes torch's random numbers in another order. A loop takes them as the oracle does.
    advances = not torch.equal(*states)
    batches = trees.map_tensors(lambda tensor: torch.stack([tensor] * 2), problem.batch)
    for vmap in (False, None)[: 2 - advances] if trees.split(batches)[0] else ():
        with rewinding(problem.device), scope.Scope() as call:
            found = client_grads(problem.loss, problem.model, batches, vmap=vmap, **options)
            call.take_notes()
        if _differ(found.losses, expected.loss) or _differ(found.flat(), expected.gradient):
            yield (
                "client_grads() does not give what the loss and backward() give on your module. "
                "Look for a way to its parameters other than the loss's first argument, for a hook "
                "on a parameter, or for state outside the module."
            )
            return
    yield from _in_training(problem, oracle, expected.gradient[0], options)


def _in_training(problem: Problem, oracle: Oracle, slope: Tensor, options: Any) -> Iterator[str]:
    size = torch.cat([p.detach().flatten() for p in oracle.params]).norm().clamp(min=1e-2)
    rate = min(1.0, 0.03 * float(size) / max(float(slope.norm()), 1e-30))
    with rewinding(problem.device), oracle.undone():
        expected = torch.stack([oracle.step(rate) for _ in range(_STEPS)])
    try:
        with rewinding(problem.device):
            found = adapt(*problem[:2], SGD(rate), problem.batch, steps=_STEPS, **options).losses
    except ValueError as error:
        yield f"Training raises: {error}"
        return
    if expected.isfinite().all() and _differ(found, expected):
        names = ", ".join(map(repr, sorted(oracle.changed)))
        cause = f" Each step drops what forward() has set in {names}." if names else ""
        yield (
            f"{_STEPS} steps of adapt() do not give the losses of SGD on your module.{cause} Keep "
            "state between steps in a buffer of its own."
        )


def _random_state(device: torch.device) -> Tensor:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return torch.cat([torch.get_rng_state(), *own])


def _differ(found: Tensor, expected: Tensor) -> bool:
    eps, wide = epsilon(expected), torch.promote_types(expected.dtype, torch.float32)
    error, size = (t.to(wide).norm() for t in (found - expected, expected))
    return not error <= min(0.2, 4 * eps**0.5) * size + eps**0.75
