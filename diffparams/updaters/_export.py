"""`to_torch`: any updater as a `torch.optim.Optimizer`, for an ordinary training loop."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._model import trees
from diffparams._model.model import functional
from diffparams._utils import pytrees
from diffparams.updaters._adam import Adam, Adamax, AdamW, NAdam, RAdam
from diffparams.updaters._adaptive import Adadelta, Adagrad, RMSprop, Rprop
from diffparams.updaters._base import Tensors, Updater, check_like_params
from diffparams.updaters._clip import Clip
from diffparams.updaters._hypers import PerParameter, is_on, is_schedule
from diffparams.updaters._matrix import Adafactor, Muon
from diffparams.updaters._rule import Rule
from diffparams.updaters._sgd import ASGD, SGD

RULES: dict[type[Rule], Any] = {
    rule: getattr(torch.optim, rule.__name__)
    for rule in (
        *(SGD, Adam, AdamW, Adamax, NAdam, RAdam, RMSprop),
        *(Adagrad, Adadelta, ASGD, Rprop, Adafactor, Muon),
    )
}
"""Each rule's namesake in `torch.optim`."""
OUR_OWN = ("eps_root",)
"""The options that those lack."""


def torch_arguments(rule: type[Rule]) -> list[str]:
    """The arguments that a rule shares with its namesake."""
    return [key for key in inspect.signature(rule).parameters if key not in ("switches", *OUR_OWN)]


def to_torch(updater: Updater, module: nn.Module, state: Any = None) -> torch.optim.Optimizer:
    """An optimiser that trains `module` in place, with copies of `updater` and `state`.

    A rule of `torch.optim` becomes torch's own class, with a parameter group for each distinct
    set of options. Anything else (a schedule, a rate per weight, `eps_root`, `Clip`, a learned or
    a custom updater) runs inside an optimiser with one group. That group's `"lr"`, which schedulers
    can change, is the rule's own if it has just one, and otherwise a factor on every step, at
    first 1.

    Args:
        updater: Any updater.
        module: Its parameters that require grad are trained. To take over adapted weights, first
            call `module.load_state_dict(model.state_dict())`.
        state: The state to go on from; by default `updater.init(params)`.

    Returns:
        A `torch.optim.Optimizer`.

    Example:
        >>> net = nn.Linear(2, 1)
        >>> optimizer = dp.updaters.to_torch(dp.updaters.LSTM(), net)
        >>> net(torch.ones(2)).backward()
        >>> optimizer.step()
        >>> type(dp.updaters.to_torch(dp.updaters.Adam(), net))
        <class 'torch.optim.adam.Adam'>
    """
    if not isinstance(updater, Updater):
        raise TypeError(f"updater must be an Updater, not {type(updater).__name__}.")
    check_module(module)
    params = functional(module).params
    if not params:
        raise ValueError(f"module ({type(module).__name__}) has no parameter that requires grad.")
    with torch.no_grad():
        updater = _snapshot(updater)
        values = {name: param.detach() for name, param in params.items()}
        if state is not None and isinstance(_core_of(updater), Rule):
            _core_of(updater)._checked_settings(state, values)
        state = _snapshot(updater.init(values) if state is None else state)
    if isinstance(updater, Rule) and _has_namesake(updater):
        return _namesake(updater, params, state)
    return Deployed(updater, params, state)


def check_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"module must be the nn.Module that the optimiser trains, not {type(module).__name__}."
        )


def _snapshot(tree: Any) -> Any:
    """`copy.deepcopy` refuses tensors that have a graph, and shares what a closure holds."""

    def copied(tensor: Tensor) -> Tensor:
        new = tensor.detach().clone()
        return nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new

    return trees.map_tensors(copied, tree)


def _core_of(updater: Any) -> Any:
    return _core_of(updater.inner) if type(updater) is Clip else updater


def _has_namesake(rule: Rule) -> bool:
    """Whether torch's class can do all that `rule` does. Learned numbers may leave its ranges."""
    for name, option in rule._options().items():
        for value in option.values() if isinstance(option, PerParameter) else [option]:
            if name in OUR_OWN and is_on(value):
                return False
            if isinstance(value, Tensor) and (
                value.ndim or not rule._OPTIONS[name].contains(value.item())
            ):
                return False
    return type(rule) in RULES and not any(map(is_schedule, rule._options().values()))


def _namesake(rule: Rule, params: Tensors, state: Any) -> torch.optim.Optimizer:
    def value(option: Any, name: str) -> Any:
        if isinstance(option, tuple):
            return tuple(value(entry, name) for entry in option)
        option = option[name] if isinstance(option, PerParameter) else option
        return option.item() if isinstance(option, Tensor) else option

    keys = torch_arguments(type(rule))
    trained = [name for name in params if value(rule.lr, name) is not None]
    groups: dict[Any, list[Tensor]] = {}
    for name in trained:
        options = tuple(value(getattr(rule, key), name) for key in keys)
        groups.setdefault(options, []).append(params[name])
    listed = [dict(zip(keys, options, strict=True)) for options in groups]
    optimizer = RULES[type(rule)](
        [own | {"params": members} for own, members in zip(listed, groups.values(), strict=True)],
        **(listed[0] if listed else {}),
    )
    for name in trained:
        if slots := _torch_slots(rule, state[name], params[name]):
            optimizer.state[params[name]] = slots
    return optimizer


def _torch_slots(rule: Rule, ours: dict[str, Tensor], param: Tensor) -> dict[str, Tensor]:
    slots = {
        slot: torch.view_as_complex(value.contiguous())
        if param.is_complex() and value.ndim
        else value
        for slot, value in ours.items()
    }
    if isinstance(rule, SGD):  # It has no counter, and no buffer before its first step.
        return slots if slots.pop("step", 1) else {}
    if "step" in slots:
        slots["step"] = torch.tensor(float(slots["step"]), dtype=torch.float32, device="cpu")
    return slots


class Deployed(torch.optim.Optimizer):
    """Runs an updater on the `.grad` of a module's parameters. `to_torch` makes it.

    Its `state_dict` holds the updater's state. Save the updater's own weights as for any module.
    """

    def __init__(self, updater: Updater, params: Tensors, state: Any) -> None:
        self.updater, self._names = updater, tuple(params)
        core = _core_of(updater)
        self._sets_lr = isinstance(core, Rule) and not callable(core.lr)
        super().__init__(list(params.values()), {"lr": float(core.lr) if self._sets_lr else 1.0})
        self._keep(state)

    def _keep(self, state: Any) -> None:
        """As a flat dict, which loads with `weights_only=True` whatever the state's containers."""
        leaves, self._spec = pytrees.flatten(state)
        self.state["updater"] = dict(zip(pytrees.leaf_paths(self._spec), leaves, strict=True))  # type: ignore[index]

    def _kept(self) -> Any:
        return self._spec.unflatten(self.state["updater"].values())  # type: ignore[index]

    def _current(self) -> Updater:
        """A private copy of the updater, with the group's rate."""
        updater = trees.isolated(self.updater)
        if self._sets_lr:
            core, lr = _core_of(updater), float(self.param_groups[0]["lr"])
            core.lr = torch.tensor(lr, dtype=torch.float64, device="cpu")
        return updater

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, **extra: Any) -> Any:
        """Update every parameter that has a `.grad`. `extra` goes to the updater."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        (group,) = self.param_groups
        params = dict(zip(self._names, group["params"], strict=True))
        used = {name: p.grad.to_dense() for name, p in params.items() if p.grad is not None}
        if not used:
            return loss
        grads = {n: used[n] if n in used else torch.zeros_like(p) for n, p in params.items()}
        # Copies, because the updater may keep what it is given in its state.
        values = {name: param.detach().clone() for name, param in params.items()}
        old = self._kept()
        new, state = self._current().update(_snapshot(grads), old, values, **extra)
        check_like_params(new, params, f"The result of {type(self.updater).__name__}.update()")
        if isinstance(state, Mapping) and isinstance(old, Mapping) and old.keys() >= params.keys():
            state = {**state, **{name: old[name] for name in params if name not in used}}
        self._keep(state)
        factor = 1 if self._sets_lr else group["lr"]
        for name in used:
            param = params[name]
            param.copy_(new[name] if factor == 1 else param + factor * (new[name] - param))
        return loss

    def contents(self, module: nn.Module) -> tuple[Updater, Any]:
        """Copies of the updater and of its present state, for `from_torch`."""
        if tuple(functional(module).params) != self._names:
            raise ValueError("module has other trainable parameters than to_torch() was given.")
        if not self._sets_lr and self.param_groups[0]["lr"] != 1:
            raise ValueError(
                f"optimizer scales its updater's steps by lr={self.param_groups[0]['lr']}, which "
                "the updater alone would not. Set that rate back to 1."
            )
        return _snapshot((self._current(), self._kept()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("An updater's parameters are fixed. Call to_torch() on all of them.")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own: dict[str, Any] = self.state["updater"]  # type: ignore[index]
        given = state_dict["state"].get("updater")
        for path in [*own, *(given or ())] if given is not None else ["its state"]:
            shapes = [getattr(side.get(path), "shape", path in side) for side in (own, given or {})]
            if given is None or shapes[0] != shapes[1]:
                raise ValueError(
                    f"state_dict is of another optimiser, updater or model: they differ in {path}."
                )
        loaded = {
            path: given[path].to(now, copy=True) if isinstance(now, Tensor) else given[path]
            for path, now in own.items()
        }
        super().load_state_dict(state_dict | {"state": {"updater": loaded}})

    def __getstate__(self) -> dict[str, Any]:
        own = ("updater", "_names", "_sets_lr", "_spec")
        return super().__getstate__() | {name: getattr(self, name) for name in own}
