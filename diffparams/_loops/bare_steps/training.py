"""A looped client's later steps of SGD, as the user's own loop would take them.

The guards around a pass cost as much as a small model's arithmetic. They have nothing to catch in
torch's own layers under a loss of plain ops, once the client's first step has gone through them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from diffparams._clients.gradients import Outputs
from diffparams._loops import in_place
from diffparams._loops.inner import Carry, Learner
from diffparams._map.executor import Chunk
from diffparams._model import trees
from diffparams._model.inspection import known
from diffparams._model.model import parts
from diffparams._model.worker import Worker
from diffparams._torch import engine
from diffparams.updaters._hypers import is_on


def later_steps(
    learner: Learner, chunk: Chunk, carry: Carry, batches: list[Any], worker: Worker
) -> Iterator[Outputs]:
    """Take as many of the steps as is safe, by writing to the carry that the first one made."""
    (loss, args, has_aux, taps), sgd, _, proximal = learner
    module_spec, tensors = parts(model := carry.model(chunk.model))
    stateless = len(tensors) == module_spec.frozen.stop and not engine.any_autocast()
    plain = stateless and not (has_aux is not False or taps or is_on(proximal))
    plain = plain and bool(batches) and in_place.can_write(sgd, model.params, chunk.model.params)
    if plain and known.is_known(loss, module_spec, args + chunk.client_args):
        yield from unguarded(learner, chunk, carry, batches, worker)


def unguarded(
    learner: Learner, chunk: Chunk, carry: Carry, batches: list[Any], worker: Worker
) -> Iterator[Outputs]:
    """It stops before a step whose batch or loss is unusual."""
    (loss, args), sgd, model = learner.objective[:2], learner.updater, carry.model(chunk.model)
    if (copy := worker.holding(model)) is None:
        return
    args, params = args + chunk.client_args, model.params
    leaves = copy.tensors[: len(params)]
    for batch in batches:
        own, tree_spec = trees.split(batch)
        if type(batch) not in (Tensor, tuple, list, dict) or any(tree_spec.leaves):
            return
        with torch.enable_grad():
            value = loss(copy.modules[0], tree_spec.fill([t.clone() for t in own]), *args)
        if not (type(value) is Tensor and value.requires_grad and not value.ndim):
            return
        grads = torch.autograd.grad(value, leaves, allow_unused=True)
        # A loss may be a view of a weight.
        found = Outputs(value.detach().clone(), None, {})
        in_place.step(sgd, (g if g is None else g.to_dense() for g in grads), carry.state, params)
        del grads
        yield found
