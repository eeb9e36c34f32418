"""What an updater is."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from diffparams._model.model import did_you_mean, named_tensors
from diffparams._torch import engine, functorch
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree

Tensors = Mapping[str, Tensor]

MEMBERS_KEY = ".members"
"""The state's key for the members' numbers, if `init` was given the parameters of a stack."""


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

    # The members of a stack of updaters may differ in their numbers.
    _numbers_may_vary = True

    @property
    def _mixes_entries(self) -> bool:
        """Whether the update of a weight may depend on other weights, as through a norm."""
        return True

    def init(self, params: Tensors) -> PyTree:
        """Return the state before the first update: any pytree of tensors, by default empty."""
        return ()

    def update(
        self, grads: Tensors, state: PyTree, params: Tensors, **extra: PyTree
    ) -> tuple[dict[str, Tensor], PyTree]:
        """Return the new parameters, keyed and shaped like `params`, and the new state.

        They are the parameters themselves, and not their changes. No argument is written to.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(grads, state, params, **extra)."
        )


def check_like_params(given: PyTree, params: Tensors, what: str) -> None:
    """Raise unless `given` has a tensor of the right shape for each parameter, and no others."""
    check_names(named_tensors(given, what), params, what)
    for name, param in params.items():
        if given[name].shape != param.shape:
            raise ValueError(
                f"{what} has {name!r} with shape {tuple(given[name].shape)}, "
                f"but the parameter has shape {tuple(param.shape)}."
            )


def check_names(given: Mapping[str, PyTree], params: Tensors, what: str) -> None:
    """Raise unless `given` has an entry for each parameter, and no others."""
    if given.keys() == params.keys():
        return
    for name in given:
        if name not in params:
            raise ValueError(
                f"{what} has {name!r}, which is not a parameter. {did_you_mean(name, list(params))}"
            )
    missing = next(name for name in params if name not in given)
    raise ValueError(f"{what} has no entry for the parameter {missing!r}.")


def check_state(updater: Updater, state: object, params: Tensors, shared: tuple[str, ...]) -> None:
    """Raise unless `state` has an entry for each parameter and each `shared` key, and no more."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state is a {type(state).__name__}, with no entry for the parameter "
            f"{next(iter(params), None)!r}. {restart_advice(updater)}"
        )
    if not shared and state.keys() == params.keys():
        return
    by_parameter = {key: entry for key, entry in state.items() if not str(key).startswith(".")}
    check_names(by_parameter, params, "state")
    others = state.keys() - by_parameter.keys() - {MEMBERS_KEY}
    if others != set(shared):
        raise ValueError(
            f"state has {sorted(others)} beside the entries of {next(iter(params), None)!r} and "
            f"the other parameters, where {sorted(shared)} is expected. " + restart_advice(updater)
        )


def check_slots(
    updater: Updater, slots: object, shapes: Mapping[str, tuple[int, ...]], name: str
) -> None:
    """Raise unless the state of the parameter `name` has tensors of these shapes, and no others."""
    if not isinstance(slots, Mapping) or slots.keys() != shapes.keys():
        actual = f"a {type(slots).__name__}"
        if isinstance(slots, Mapping):
            actual = str(sorted(slots))
        raise ValueError(
            f"state[{name!r}] holds {actual}, where {sorted(shapes)} is expected. "
            + restart_advice(updater)
        )
    for slot, shape in shapes.items():
        value = slots[slot]
        if not isinstance(value, Tensor) or value.shape != shape:
            raise ValueError(
                f"state[{name!r}][{slot!r}] must be a tensor of shape {tuple(shape)}, "
                f"not {shape_or_type(value)}."
            )


def shape_or_type(value: object) -> str:
    """Describe, for an error, a value that should have been a tensor of another shape."""
    if isinstance(value, Tensor):
        return str(tuple(value.shape))
    return type(value).__name__


def remark_if_coarse(grads: Tensors) -> None:
    """Have the running call warn, if it differentiates gradients that were taken in bfloat16."""
    call = call_context.running()
    if not grads or call is None or not torch.is_grad_enabled():
        return
    first = next(iter(grads.values()))
    dtype = first.dtype
    device_type = first.device.type
    if dtype == torch.float32 and engine.any_autocast() and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    if dtype == torch.bfloat16 and any(map(functorch.needs_grad, grads.values())):
        call.remarks.add(
            "a meta-gradient through bfloat16 training may be mostly noise, since rounding "
            "swallows small changes. Train in float32, or check it with smoothness()."
        )


def restart_advice(updater: Updater) -> str:
    """Return the advice for a state that does not fit `updater`."""
    return f"Start from the init(params) of this {type(updater).__name__}."
