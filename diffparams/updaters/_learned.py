"""Updaters whose rule is learned."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from diffparams._model.batches import checks
from diffparams._model.model import Model, check_single, functional, named_tensors
from diffparams._utils.numerics import as_real
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._base import (
    Tensors,
    Updater,
    check_like_params,
    check_state,
    restart_advice,
    shape_or_type,
)
from diffparams.updaters._formulas import scalar_dtype, to_dtype
from diffparams.updaters._members import init_by_member, update_by_member
from diffparams.updaters._sgd import SGD

MEMORY_KEY = ".memory"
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
            model = functional(params)
            check_single(model, "MetaSGD()")
            params = model.params
        if not isinstance(lr, numbers.Real):
            raise TypeError(
                f"lr must be a number, the rates' first value, not {type(lr).__name__}."
            )
        rates = {
            name: nn.Parameter(p.new_full(p.shape, lr, dtype=scalar_dtype(p.dtype)))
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
        self.net = net
        self.features = features

    @property
    def _is_recurrent(self) -> bool:
        return hasattr(type(self.net), "init")

    @init_by_member
    def init(self, params: Tensors) -> dict[str, PyTree]:
        # An entry with no tensor, whose key lets `update` tell a state of other parameters.
        state: dict[str, PyTree] = {
            name: {_size_key(p): ()} for name, p in named_tensors(params, "params").items()
        }
        if self._is_recurrent:
            init_memory = cast(Callable[[Tensor], PyTree], self.net.init)
            state[MEMORY_KEY] = init_memory(_joined(self, params))
        return state

    @update_by_member
    def update(
        self, grads: Tensors, state: PyTree, params: Tensors, **extra: PyTree
    ) -> tuple[dict[str, Tensor], dict[str, PyTree]]:
        check_like_params(grads, named_tensors(params, "params"), "grads")
        check_state(self, state, params, (MEMORY_KEY,) if self._is_recurrent else ())
        for name, param in params.items():
            if not isinstance(state[name], Mapping) or list(state[name]) != [_size_key(param)]:
                raise ValueError(
                    f"state[{name!r}] is of another updater, or of a parameter of another shape. "
                    + restart_advice(self)
                )
        flat_grads = _joined(self, grads)
        if self.features is None:
            inputs = flat_grads[:, None]
        else:
            inputs = self.features(flat_grads, _joined(self, params))
        if not self._is_recurrent:
            return add_changes(params, self.net(inputs)), dict(state)
        out = self.net(inputs, state[MEMORY_KEY])
        if not isinstance(out, tuple) or len(out) != 2:
            raise TypeError("net has an init method, so it must return a pair (changes, memory).")
        changes, memory = out
        return add_changes(params, changes), {**state, MEMORY_KEY: memory}


def _size_key(param: Tensor) -> str:
    return str(list(as_real(param).shape))


def network_dtype(updater: Updater, default: Tensor) -> torch.dtype:
    """Return the dtype of the updater's network, in which it runs whatever the model's is."""
    return next((p for p in updater.parameters() if p.is_floating_point()), default).dtype


def _joined(updater: Updater, tensors: Tensors) -> Tensor:
    """Return one vector, sorted by name so that a memory still fits after a dict is reordered."""
    vector = torch.cat([as_real(tensors[name]).reshape(-1) for name in sorted(tensors)])
    return to_dtype(vector, network_dtype(updater, vector))


def add_changes(params: Tensors, changes: object) -> dict[str, Tensor]:
    """Return `params` plus the vector `changes`, which is in the order of `_joined`."""
    real = {name: as_real(params[name]) for name in sorted(params)}
    sizes = [param.numel() for param in real.values()]
    count = sum(sizes)
    if not isinstance(changes, Tensor) or changes.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"net must return one change for each weight, a tensor of shape ({count}, 1), not "
            f"{shape_or_type(changes)}. A network with a memory needs a method init(weights)."
        )
    new = {}
    for (name, param), change in zip(real.items(), changes.split(sizes), strict=True):
        new[name] = to_dtype(param + change.reshape(param.shape), param.dtype)
        if params[name].is_complex():
            new[name] = torch.view_as_complex(new[name].contiguous())
    return {name: new[name] for name in params}
