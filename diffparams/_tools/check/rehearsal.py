"""Try one client's gradient the ways that a verb would run it, and say what would fall back."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._compile import cache
from diffparams._model import trees
from diffparams._model.gradient import Loss, differentiate
from diffparams._model.model import Model
from diffparams._model.vectorise import vmap_or_loop
from diffparams._utils import scope


class Problem(NamedTuple):
    """One client's loss, on one model."""

    loss: Loss
    model: Model
    batch: Any
    args: tuple[Any, ...]

    @property
    def device(self) -> torch.device:
        return next(iter(self.model.params.values())).device


def alone(problem: Problem, first_order: bool) -> tuple[Tensor, list[Tensor]]:
    found = differentiate(*problem, has_aux=None, first_order=first_order)
    return found.loss, found.dense(problem.model)


def as_a_client(problem: Problem, first_order: bool) -> tuple[Tensor, list[Tensor]]:
    def one(batch: Any, _: Tensor) -> Any:
        return alone(problem._replace(batch=batch), first_order)

    # The second input gives `vmap` an axis even if the batch has no tensor.
    inputs = trees.map_tensors(lambda tensor: tensor[None], (problem.batch, torch.zeros(())))
    return trees.map_tensors(lambda tensor: tensor[0], vmap_or_loop(one, *inputs, key="check"))


def vectorisation(problem: Problem) -> tuple[bool, list[str]]:
    with scope.Scope() as call:
        as_a_client(problem, True)
        loops = call.take_notes()
    slow = [f"torch runs {op} once per client: it has no batching rule." for op in call.slow_ops]
    return not loops, loops or sorted(slow)


def compilation(problem: Problem) -> list[str]:
    """Why the loss cannot be traced; nothing is handed to Inductor."""
    with scope.Scope(differentiable=True) as call:
        try:
            cache.find(as_a_client, *trees.split((problem, True)), "loss")
        except RuntimeError as error:
            return [f"compile=True raises: {error}"]
        finally:
            notes = call.take_notes("uncompiled")
    return notes
