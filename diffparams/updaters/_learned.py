"""Updaters whose rule is learned."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._model.batches import checks
from diffparams._model.model import Model, check_single, functional, named_tensors
from diffparams._utils.numerics import as_real
from diffparams.updaters._base import Tensors, Updater, check_like_params, check_state, restart
from diffparams.updaters._formulas import at_least_single, cast
from diffparams.updaters._sgd import SGD

MEMORY = ".memory"
"""The state's key for what a recurrent network remembers of all coordinates."""


class MetaSGD(SGD):
    """SGD with a learned rate for every single weight (Li et al. 2017). Rates may turn negative.

    Args:
        params: A module, a Model, or a mapping from names to tensors. Only shapes, dtypes and
            devices are taken from it.
        lr: Every rate's first value.

    Example:
        >>> dp.updaters.MetaSGD(nn.Linear(2, 1), lr=0.5).state_dict()["lr.weight"]
        tensor([[0.5000, 0.5000]])
    """

    def __init__(self, params: Tensors | Model | nn.Module, lr: float = 0.01) -> None:
        if isinstance(params, (Model, nn.Module)):
            check_single(params := functional(params), "MetaSGD()")
            params = params.params
        if not isinstance(lr, numbers.Real):
            raise TypeError(
                f"lr must be a number, the rates' first value, not {type(lr).__name__}."
            )
        rates = {
            name: nn.Parameter(p.new_full(p.shape, lr, dtype=at_least_single(p.dtype)))
            for name, p in named_tensors(params, "params").items()
        }
        super().__init__(rates)


class Coordinatewise(Updater):
    """Add to every weight what one small network makes of its gradient.

    All `N` weights of a model go through the network in one call, so it fits a model of any shape.

    Args:
        net: Maps inputs `[N, features]` to changes `[N, 1]` or `[N]`. A recurrent network also
            has a method `init(weights) -> memory`, for `weights` of shape `[N]`, and is called as
            `net(inputs, memory) -> (changes, memory)`. The memory is any pytree of tensors.
        features: `features(grads, weights) -> inputs`, from two vectors `[N]`. By default the
            gradient is the only feature.

    Example:
        >>> updater = dp.updaters.Coordinatewise(nn.Linear(1, 1, bias=False))
        >>> _ = nn.init.constant_(updater.net.weight, -0.5)
        >>> params, grads = {"w": torch.ones(2)}, {"w": torch.tensor([2.0, 4.0])}
        >>> updater.update(grads, updater.init(params), params)[0]["w"].tolist()
        [0.0, -1.0]
    """

    def __init__(
        self, net: nn.Module, *, features: Callable[[Tensor, Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be an nn.Module, not {type(net).__name__}.")
        if features is not None:
            checks.check_callable(features, "features", "(grads, weights) -> inputs")
        self.net: Any = net
        self.features = features

    @property
    def _is_recurrent(self) -> bool:
        return hasattr(type(self.net), "init")

    def init(self, params: Tensors) -> dict[str, Any]:
        # An entry with no tensor, whose key lets `update` tell a state of other parameters.
        state: dict[str, Any] = {
            name: {_size_key(p): ()} for name, p in named_tensors(params, "params").items()
        }
        if self._is_recurrent:
            state[MEMORY] = self.net.init(_joined(self, params))
        return state

    def update(
        self, grads: Tensors, state: Any, params: Tensors, **extra: Any
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        check_like_params(grads, named_tensors(params, "params"), "grads")
        check_state(self, state, params, (MEMORY,) if self._is_recurrent else ())
        for name, param in params.items():
            if not isinstance(state[name], Mapping) or list(state[name]) != [_size_key(param)]:
                raise ValueError(
                    f"state[{name!r}] is of another updater, or of a parameter of another shape. "
                    + restart(self)
                )
        slopes = _joined(self, grads)
        if self.features is None:
            inputs = slopes[:, None]
        else:
            inputs = self.features(slopes, _joined(self, params))
        if not self._is_recurrent:
            return moved(params, self.net(inputs)), dict(state)
        out = self.net(inputs, state[MEMORY])
        if not isinstance(out, tuple) or len(out) != 2:
            raise TypeError("net has an init method, so it must return a pair (changes, memory).")
        return moved(params, out[0]), {**state, MEMORY: out[1]}


def _size_key(param: Tensor) -> str:
    return str(list(as_real(param).shape))


def precision(updater: Updater, default: Tensor) -> torch.dtype:
    """A network runs in its own dtype, whatever the model's."""
    return next((p for p in updater.parameters() if p.is_floating_point()), default).dtype


def _joined(updater: Updater, tensors: Tensors) -> Tensor:
    """One vector, in the order of the sorted names: a memory must outlast a reordered dict."""
    vector = torch.cat([as_real(tensors[name]).reshape(-1) for name in sorted(tensors)])
    return cast(vector, precision(updater, vector))


def moved(params: Tensors, changes: Any) -> dict[str, Tensor]:
    """`params` plus `changes`, which is in the order of `_joined`."""
    real = {name: as_real(params[name]) for name in sorted(params)}
    sizes = [param.numel() for param in real.values()]
    if getattr(changes, "shape", None) not in ((sum(sizes),), (sum(sizes), 1)):
        found = tuple(changes.shape) if isinstance(changes, Tensor) else type(changes).__name__
        raise ValueError(
            f"net must return one change for each weight, a tensor of shape ({sum(sizes)}, 1), not "
            f"{found}. A network with a memory needs a method init(weights)."
        )
    new = {}
    for (name, param), change in zip(real.items(), changes.split(sizes), strict=True):
        value = cast(param + change.reshape(param.shape), param.dtype)
        new[name] = value if param is params[name] else torch.view_as_complex(value.contiguous())
    return {name: new[name] for name in params}
