"""Plain SGD with no graph: each term of the gradient is added to the clients' weights in place.

A step then passes over the weights twice, where making the gradients first would take seven.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._clients import factored, terms
from diffparams._core import private, scope, trees
from diffparams._core.model import Model, with_tensors
from diffparams._core.per_step import PerStep
from diffparams._recipes.inner import Carry, Learner
from diffparams.updaters._sgd import SGD


def applies(learner: Learner) -> bool:
    sgd: Any = learner.updater
    if type(sgd) is not SGD or torch.is_grad_enabled() or not scope.is_eager():
        return False
    extras = (sgd.momentum, sgd.weight_decay, sgd.maximize, learner.proximal)
    return type(sgd.lr) is float and all(isinstance(v, (int, float)) and not v for v in extras)


def train(
    learner: Learner, model: Model, carry: Carry, batch: Any, steps: int
) -> tuple[Carry, Tensor]:
    """The carry after `steps` steps, and the sum of their losses."""
    rate: Any = learner.updater.lr
    params = [param.clone(memory_format=torch.contiguous_format) for param in carry.params]
    written = set(map(private.storage_id, params))

    def apart(tensor: Tensor) -> Tensor:
        """One weight may be the input of another's use."""
        return tensor.clone() if private.storage_id(tensor) in written else tensor

    buffers, losses = carry.buffers, []
    columns, skeleton = trees.split(batch.batches if isinstance(batch, PerStep) else None)
    with scope.Scope(differentiable=True):
        for step in range(steps):
            own = skeleton.fill([column[:, step] for column in columns]) if columns else batch
            current = with_tensors(model, params=params, buffers=buffers)
            chunk = factored.run(learner.loss, current, own, learner.args, False)
            buffers = list(map(apart, chunk.buffers))
            losses.append(apart(chunk.losses))
            found = [[terms.apply(apart, term) for term in own] for own in chunk.terms]
            with private.without_autocast():
                for param, addends in zip(params, found, strict=True):
                    for term in addends:
                        terms.add(term, param, -rate)
    return Carry(params, buffers, carry.state), torch.stack(losses).sum(0)
