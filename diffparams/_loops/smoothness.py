"""`smoothness`: whether a gradient through a training run will predict anything."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffparams._clients.federated_round import Round
from diffparams._clients.weighting import at_least_single
from diffparams._loops.inner import Adapted
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._utils.numerics import as_real, is_differentiable
from diffparams._utils.replay_context import ReplayContext


def smoothness(train: Callable[[Any], Any], x: Any, *, h: float = 0.1) -> Tensor:
    """Measure how steadily the trained weights move as `x` does.

    It trains at `x`, `x + h v` and `x + 2 h v`, with `v` standard normal, to get `a`, `b` and `c`.
    With `d = |c - a|`, the result is `sum(d * sign(b - a) * sign(c - b)) / sum(d)` (Engstrom et
    al., arXiv 2503.13751). Near 1, the gradient by `x` predicts changes of that size; near 0, it
    does not. All three runs get the same random numbers from torch's generators.

    Args:
        train: Maps `x` to the trained weights: a Model, a module, the result of `adapt` or of a
            round, or any pytree of tensors. Of a model, the trainable parameters count.
        x: A tensor or a pytree, such as the examples' weights. `train` gets it with no graph.
        h: The size of the steps, in the units of `x`.

    Returns:
        A 0-d tensor between -1 and 1.

    Example:
        >>> def train(rates):
        ...     sgd = dp.updaters.SGD(rates.exp().mean() / 10)
        ...     return dp.adapt(lambda net, x: net(x).square().sum(), net, sgd, torch.ones(2))
        >>> net = nn.Linear(2, 1)
        >>> dp.smoothness(train, torch.zeros(()))
        tensor(1.)
    """
    checks.check_callable(train, "train", "(x) -> weights")
    if not (isinstance(h, numbers.Real) and 0 < float(h) < math.inf):
        raise ValueError(f"h must be a positive number, not {h!r}.")
    tensors, tree_spec = trees.split(x)
    moved = _weights(tensors, tree_spec)
    if not moved:
        raise TypeError(f"x must hold a floating-point tensor, but is a {type(x).__name__}.")
    direction = {index: torch.randn_like(tensors[index]) for index in moved}
    replay_context, runs = ReplayContext(tensors), []
    state = replay_context.random_state()
    for distance in (0, h, 2 * h):
        own = [
            t.detach() + distance * direction[i] if i in direction else t
            for i, t in enumerate(tensors)
        ]
        replay_context.set_random_state(state)
        runs.append(_flat(train(tree_spec.fill(own))))
    if len({run.shape for run in runs}) > 1:
        raise ValueError("train must return weights of the same shapes for every x.")
    a, b, c = runs
    sizes = (c - a).abs()
    if not sizes.sum() > 0 or not (sizes + b).isfinite().all():
        raise ValueError(
            "The trained weights are not finite, or do not depend on x. Check that train uses its "
            "argument, and try another h."
        )
    return (sizes * (b - a).sign() * (c - b).sign()).sum() / sizes.sum()


def _weights(tensors: list[Tensor], tree_spec: trees.TreeSpec) -> list[int]:
    flags = tree_spec.in_group("params", outside=True)
    return [i for i, flag in enumerate(flags) if flag and is_differentiable(tensors[i])]


def _flat(trained: Any) -> Tensor:
    """A copy: `train` may give the same module each time."""
    tensors, tree_spec = trees.split(
        trained.model if isinstance(trained, (Adapted, Round)) else trained
    )
    if not (chosen := _weights(tensors, tree_spec)):
        raise TypeError(f"train must return the trained weights, not {type(trained).__name__}.")
    return torch.cat([at_least_single(as_real(tensors[i].detach())).flatten() for i in chosen])
