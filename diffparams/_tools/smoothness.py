"""`smoothness`: whether a gradient through a training run will predict anything."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable

import torch
from torch import Tensor

from diffparams._clients.federated_round import Round
from diffparams._loops.training import Adapted
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.trees import TreeSpec
from diffparams._utils.numerics import as_real, is_differentiable, widen
from diffparams._utils.pytrees import PyTree
from diffparams._utils.random_state import RandomState


def smoothness(train: Callable[[PyTree], PyTree], x: PyTree, *, h: float = 0.1) -> Tensor:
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
    indices = _weight_indices(tensors, tree_spec)
    if not indices:
        raise TypeError(f"x must hold a floating-point tensor, but is a {type(x).__name__}.")
    direction = {index: torch.randn_like(tensors[index]) for index in indices}

    def train_at(distance: float) -> Tensor:
        moved = [tensors[index].detach() + distance * direction[index] for index in indices]
        return _flat_weights(train(tree_spec.fill(trees.put(tensors, indices, moved))))

    a, b, c = _with_equal_noise(train_at, [0, h, 2 * h])
    if not a.shape == b.shape == c.shape:
        raise ValueError("train must return weights of the same shapes for every x.")
    sizes = (c - a).abs()
    if not sizes.sum() > 0 or not (sizes + b).isfinite().all():
        raise ValueError(
            "The trained weights are not finite, or do not depend on x. Check that train uses its "
            "argument, and try another h."
        )
    return (sizes * (b - a).sign() * (c - b).sign()).sum() / sizes.sum()


def _with_equal_noise(run: Callable[[float], Tensor], distances: list[float]) -> list[Tensor]:
    """Call `run` on each distance from one random state, on whichever devices it trains."""
    devices = _started_accelerators()
    random_state = RandomState.capture(devices)
    results = []
    for distance in distances:
        random_state.restore()
        results.append(run(distance))
        if _started_accelerators() != devices:
            # That run has started an accelerator, whose earlier random state is not known.
            return _with_equal_noise(run, distances)
    return results


def _started_accelerators() -> list[torch.device]:
    """Return the accelerators that this process has started. To ask the others would start them."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    module = torch.get_device_module(accelerator)
    is_started = getattr(module, "is_initialized", module.is_available)
    if not is_started():
        return []
    return [torch.device(accelerator.type, index) for index in range(module.device_count())]


def _weight_indices(tensors: list[Tensor], tree_spec: TreeSpec) -> list[int]:
    is_trainable = tree_spec.in_group("params", outside=True)
    return [
        index
        for index, tensor in enumerate(tensors)
        if is_trainable[index] and is_differentiable(tensor)
    ]


def _flat_weights(trained: PyTree) -> Tensor:
    """Return a copy of the weights as one vector: `train` may give the same module each time."""
    weights = trained.model if isinstance(trained, (Adapted, Round)) else trained
    tensors, tree_spec = trees.split(weights)
    indices = _weight_indices(tensors, tree_spec)
    if not indices:
        raise TypeError(f"train must return the trained weights, not {type(trained).__name__}.")
    return torch.cat([widen(as_real(tensors[index].detach())).flatten() for index in indices])
