"""A loop's later steps of SGD write over the weights that its earlier ones made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from diffparams._model import trees
from diffparams._model.gradient import Differentiated
from diffparams._torch import functorch
from diffparams.updaters._base import Tensors
from diffparams.updaters._sgd import SGD


def can_write(sgd: Any, params: Tensors, initial: Tensors) -> bool:
    """Whether all `params`, and so their states, come from such steps."""
    return (
        type(sgd) is SGD
        and all(type(option) in (bool, float) for option in sgd._options().values())
        and not (sgd.dampening or sgd.maximize or sgd.weight_decay or sgd.nesterov)
        and not any(p is initial[name] or p.is_complex() for name, p in params.items())
    )


def is_safe(sgd: Any, params: Tensors, initial: Tensors, found: Differentiated) -> bool:
    """Whether it `can_write`, and `found` holds none of the `params`."""
    if not can_write(sgd, params, initial):
        return False
    return set(map(functorch.storage_id, params.values())).isdisjoint(_storages(tuple(found)))


def _storages(tree: Any) -> set[int]:
    return set(map(functorch.storage_id, trees.split(tree)[0]))


def step(sgd: Any, grads: Iterable[Tensor | None], state: Any, params: Tensors) -> None:
    for (name, param), grad in zip(params.items(), grads, strict=True):
        if grad is not None and sgd.momentum:
            velocity = state[name]["momentum_buffer"]
            grad = torch.add(grad, velocity, alpha=sgd.momentum, out=velocity)
        if grad is not None:
            param.sub_(grad, alpha=sgd.lr)
