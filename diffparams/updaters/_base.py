"""What an updater is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._model.model import did_you_mean, named_tensors
from diffparams._torch import engine, functorch
from diffparams._utils import scope

Tensors = Mapping[str, Tensor]


class Updater(nn.Module):
    """A differentiable optimiser. Its own parameters and submodules are what meta-learning learns.

    Subclasses define `update`, and `init` if they have a memory. That memory belongs in the state:
    the verbs run each update on a fresh private copy of the updater.

    Example:
        >>> class Learned(dp.Updater):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = nn.Linear(1, 1)
        ...
        ...     def update(self, grads, state, params, **extra):
        ...         steps = {name: self.net(g[..., None])[..., 0] for name, g in grads.items()}
        ...         return {name: p - steps[name] for name, p in params.items()}, state
        >>> updater = Learned()
        >>> adapted = dp.adapt(lambda net, x: net(x).sum(), nn.Linear(2, 1), updater, torch.ones(2))
        >>> adapted.model(torch.ones(2)).sum().backward()
        >>> updater.net.bias.grad
        tensor([-3.])
    """

    def init(self, params: Tensors) -> Any:
        """Return the state before the first update: any pytree of tensors, by default empty."""
        return ()

    def update(
        self, grads: Tensors, state: Any, params: Tensors, **extra: Any
    ) -> tuple[dict[str, Tensor], Any]:
        """Return the new parameters, keyed and shaped like `params`, and the new state.

        They are the parameters themselves, and not their changes. No argument is written to.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(grads, state, params, **extra)."
        )


def check_like_params(given: Any, params: Tensors, what: str) -> None:
    """`given` has a tensor of the right shape for each parameter, and no others."""
    check_names(named_tensors(given, what), params, what)
    for name, param in params.items():
        if given[name].shape != param.shape:
            raise ValueError(
                f"{what} has {name!r} with shape {tuple(given[name].shape)}, "
                f"but the parameter has shape {tuple(param.shape)}."
            )


def check_names(given: Mapping[str, Any], params: Tensors, what: str) -> None:
    """`given` has an entry for each parameter, and no others."""
    if given.keys() == params.keys():
        return
    for name in given:
        if name not in params:
            raise ValueError(
                f"{what} has {name!r}, which is not a parameter. {did_you_mean(name, list(params))}"
            )
    missing = next(name for name in params if name not in given)
    raise ValueError(f"{what} has no entry for the parameter {missing!r}.")


def check_state(updater: Updater, state: Any, params: Tensors, shared: tuple[str, ...]) -> None:
    """`state` has an entry for each parameter and for each key in `shared`, and no others."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state is a {type(state).__name__}, with no entry for the parameter "
            f"{next(iter(params), None)!r}. {restart(updater)}"
        )
    if not shared and state.keys() == params.keys():
        return
    own = {key: entry for key, entry in state.items() if not str(key).startswith(".")}
    check_names(own, params, "state")
    if (others := state.keys() - own.keys()) != set(shared):
        raise ValueError(
            f"state has {sorted(others)} beside the entries of {next(iter(params), None)!r} and "
            f"the other parameters, where {sorted(shared)} is expected. {restart(updater)}"
        )


def check_slots(updater: Updater, slots: Any, shapes: Mapping[str, Any], name: str) -> None:
    """One parameter's entry in the state has tensors of these shapes, and no others."""
    if not isinstance(slots, Mapping) or slots.keys() != shapes.keys():
        found = sorted(slots) if isinstance(slots, Mapping) else f"a {type(slots).__name__}"
        raise ValueError(
            f"state[{name!r}] holds {found}, where {sorted(shapes)} is expected. "
            + restart(updater)
        )
    for slot, shape in shapes.items():
        value = slots[slot]
        if not isinstance(value, Tensor) or value.shape != shape:
            other = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"state[{name!r}][{slot!r}] must be a tensor of shape {tuple(shape)}, not {other}."
            )


def remark_if_coarse(grads: Tensors) -> None:
    """Have the running call warn, if it differentiates gradients that were taken in bfloat16."""
    first = next(iter(grads.values()), None)
    if first is None or (call := scope.running()) is None or not torch.is_grad_enabled():
        return
    kind = first.device.type
    cast = (
        engine.any_autocast() and torch.is_autocast_enabled(kind) and first.dtype == torch.float32
    )
    dtype = torch.get_autocast_dtype(kind) if cast else first.dtype
    if dtype == torch.bfloat16 and any(map(functorch.needs_grad, grads.values())):
        call.remarks.add(
            "a meta-gradient through bfloat16 training may be mostly noise, since rounding "
            "swallows small changes. Train in float32, or check it with smoothness()."
        )


def restart(updater: Updater) -> str:
    return f"Start from the init(params) of this {type(updater).__name__}."
