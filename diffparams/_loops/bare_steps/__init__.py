"""Run later steps without the function mode and the guards, where the first has shown no need."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from diffparams._loops.bare_steps.rollouts import BareSteps, runner
from diffparams._loops.bare_steps.training import later_steps, unguarded
from diffparams._loops.inner import Learner, descend, start
from diffparams._loops.tangents import run_steps
from diffparams._map.executor import Chunk
from diffparams._model import trees
from diffparams._model.gradient import Objective
from diffparams._model.model import functional
from diffparams._model.worker import Worker
from diffparams._utils import scope
from diffparams.updaters._sgd import SGD

__all__ = ["agrees", "available", "later_steps", "runner"]


def available() -> bool:
    return True


def agrees() -> bool:
    return _rolls_out_alike() and _trains_alike()


def _rolls_out_alike() -> bool:
    def step(y: Tensor, _: None) -> tuple[Tensor, Tensor]:
        return y.sin(), y.cos()

    # With no tangents: forward mode has one level for all threads, and takes long to load.
    job = step, (), torch.ones((), device="cpu"), [None] * 3
    found, expected = (trees.split(run(*job))[0] for run in (BareSteps(), run_steps))
    return torch.equal(torch.stack(found), torch.stack(expected))


def _trains_alike() -> bool:
    def loss(net: nn.Module, x: Tensor) -> Tensor:
        return net(x).sin().sum()

    net, x, worker = (
        nn.PReLU(device="cpu", dtype=torch.float32),
        -torch.ones(2, device="cpu", dtype=torch.float32),
        Worker(),
    )
    learner, chunk = (
        Learner(Objective(loss), SGD(0.5, 0.5), False, 0),
        Chunk(functional(net), x, (), None),
    )
    with scope.Scope(), torch.no_grad():
        carry = descend((start(learner, chunk.model, None), chunk), learner)[0]
        expected = descend((carry, chunk), learner)[0].params[0]
        list(unguarded(learner, chunk, carry, [x], worker))
    return torch.allclose(carry.params[0], expected)
