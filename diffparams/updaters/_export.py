"""`to_torch`: any updater as a `torch.optim.Optimizer`, for an ordinary training loop."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from diffparams._model import binding, patterns, trees
from diffparams._model.model import Model, check_single, functional, spec_and_tensors
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._adam import Adam, Adamax, AdamW, NAdam, RAdam
from diffparams.updaters._adaptive import Adadelta, Adagrad, RMSprop, Rprop
from diffparams.updaters._base import Tensors, Updater, check_like_params
from diffparams.updaters._clip import Clip
from diffparams.updaters._hypers import OptionValue, PerParameter, is_on
from diffparams.updaters._matrix import Adafactor, Muon
from diffparams.updaters._rule import Rule
from diffparams.updaters._sgd import ASGD, SGD

RULES: dict[type[Rule], Callable[..., torch.optim.Optimizer]] = {
    rule: getattr(torch.optim, rule.__name__)
    for rule in (
        SGD,
        Adam,
        AdamW,
        Adamax,
        NAdam,
        RAdam,
        RMSprop,
        Adagrad,
        Adadelta,
        ASGD,
        Rprop,
        Adafactor,
        Muon,
    )
}
"""For each rule, the class of `torch.optim` that has its name."""
EXTRA_OPTIONS = ("eps_root",)
"""The options that torch's classes lack."""


def torch_arguments(rule: type[Rule]) -> list[str]:
    """Return the arguments that a rule shares with torch's class."""
    return [
        key for key in inspect.signature(rule).parameters if key not in ("switches", *EXTRA_OPTIONS)
    ]


def to_torch(
    updater: Updater | Model, module: nn.Module, state: PyTree = None
) -> torch.optim.Optimizer:
    """An optimiser that trains `module` in place, with copies of `updater` and `state`.

    A rule of `torch.optim` becomes torch's own class, with a parameter group for each distinct
    set of options. Anything else (a schedule, a rate per weight, `eps_root`, `Clip`, a learned or
    a custom updater) runs inside an optimiser with one group. That group's `"lr"`, which schedulers
    can change, is the rule's own if it has just one, and otherwise a factor on every step, at
    first 1.

    Args:
        updater: Any updater, or one member of a stack of them.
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
    if isinstance(updater, Model):
        check_single(updater, "to_torch()")
        updater = cast(Updater, binding.private_copy(*spec_and_tensors(updater)))
    if not isinstance(updater, Updater):
        raise TypeError(f"updater must be an Updater, not {type(updater).__name__}.")
    check_module(module)
    params = functional(module).params
    if not params:
        raise ValueError(f"module ({type(module).__name__}) has no parameter that requires grad.")
    with torch.no_grad():
        updater = _snapshot(updater)
        values = {name: param.detach() for name, param in params.items()}
        core = _without_clip(updater)
        if state is None:
            state = updater.init(values)
        elif isinstance(core, Rule):
            core._checked_options(state, values)
        state = _snapshot(state)
    if isinstance(updater, Rule) and _has_torch_class(updater):
        return _torch_optimizer(updater, params, state)
    return Deployed(updater, params, state)


def check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"module must be the nn.Module that the optimiser trains, not {type(module).__name__}."
        )


def _snapshot(tree: PyTree) -> PyTree:
    """Copy a tree. `copy.deepcopy` refuses tensors with a graph, and shares what closures hold."""

    def copy(tensor: Tensor) -> Tensor:
        new = tensor.detach().clone()
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(new, tensor.requires_grad)
        return new

    return trees.map_tensors(copy, tree)


def _without_clip(updater: Updater) -> Updater:
    while type(updater) is Clip:
        updater = updater.inner
    return updater


def _has_torch_class(rule: Rule) -> bool:
    """Return whether torch's class can do all that `rule` does."""
    if type(rule) not in RULES or rule._has_schedule():
        return False
    for name, option in rule._options().items():
        values = option.values() if isinstance(option, PerParameter) else [option]
        for value in values:
            if name in EXTRA_OPTIONS and is_on(value):
                return False
            if not isinstance(value, Tensor):
                continue
            # A learned number may have left the range that torch accepts.
            if value.ndim > 0 or not rule._OPTIONS[name].contains(value.item()):
                return False
    return True


def _plain_value(option: OptionValue, name: str) -> OptionValue:
    """Return an option's value for the parameter `name`, with numbers in place of tensors."""
    if isinstance(option, tuple):
        return tuple(_plain_value(entry, name) for entry in option)
    if isinstance(option, PerParameter):
        option = next(value for key, value in option.items() if patterns.matches(key, name))
    if isinstance(option, Tensor):
        return option.item()
    return option


def _torch_optimizer(rule: Rule, params: Tensors, state: PyTree) -> torch.optim.Optimizer:
    """Return torch's own optimiser, with a parameter group for each distinct set of options."""
    keys = torch_arguments(type(rule))
    trained = [name for name in params if _plain_value(rule.lr, name) is not None]
    members: dict[tuple[OptionValue, ...], list[Tensor]] = {}
    for name in trained:
        values = tuple(_plain_value(getattr(rule, key), name) for key in keys)
        members.setdefault(values, []).append(params[name])

    groups = []
    defaults: dict[str, OptionValue] = {}
    for values, group_params in members.items():
        options = dict(zip(keys, values, strict=True))
        groups.append(options | {"params": group_params})
        defaults = defaults or options
    optimizer = RULES[type(rule)](groups, **defaults)

    for name in trained:
        slots = _torch_slots(rule, state[name], params[name])
        if slots:
            optimizer.state[params[name]] = slots
    return optimizer


def _torch_slots(rule: Rule, slots: dict[str, Tensor], param: Tensor) -> dict[str, Tensor]:
    """Return one parameter's state as torch's optimiser keeps it."""
    slots = dict(slots)
    for slot, value in slots.items():
        if param.is_complex() and value.ndim > 0:
            slots[slot] = torch.view_as_complex(value.contiguous())
    if "step" not in slots:
        return slots
    if not isinstance(rule, SGD):
        slots["step"] = torch.tensor(float(slots["step"]), dtype=torch.float32, device="cpu")
        return slots
    # torch's SGD has no counter, and no buffer before its first step.
    if slots.pop("step") == 0:
        return {}
    return slots


class Deployed(torch.optim.Optimizer):
    """Runs an updater on the `.grad` of a module's parameters. `to_torch` makes it.

    Its `state_dict` holds the updater's state. Save the updater's own weights as for any module.
    """

    def __init__(self, updater: Updater, params: Tensors, state: PyTree) -> None:
        self.updater = updater
        self._names = tuple(params)
        # The group's rate is the rule's own if that is one number, and otherwise a factor.
        self._sets_lr = False
        lr = 1.0
        core = _without_clip(updater)
        if isinstance(core, Rule) and not callable(core.lr):
            self._sets_lr = True
            lr = float(core.lr)
        super().__init__(list(params.values()), {"lr": lr})
        self._store_state(state)

    @property
    def _state_by_name(self) -> dict[str, dict[str, PyTree]]:
        """The optimiser's `state`, which here is keyed by a name and not by parameters."""
        return cast(dict[str, dict[str, PyTree]], self.state)

    def _store_state(self, state: PyTree) -> None:
        """Keep the updater's state as a flat dict, which loads with `weights_only=True`."""
        leaves, self._spec = pytrees.flatten(state)
        self._state_by_name["updater"] = dict(
            zip(pytrees.leaf_paths(self._spec), leaves, strict=True)
        )

    def _stored_state(self) -> PyTree:
        return self._spec.unflatten(self._state_by_name["updater"].values())

    def _current_updater(self) -> Updater:
        """Return a private copy of the updater, with the group's rate."""
        updater = trees.isolated(self.updater)
        if self._sets_lr:
            lr = float(self.param_groups[0]["lr"])
            _without_clip(updater).lr = torch.tensor(lr, dtype=torch.float64, device="cpu")
        return updater

    @torch.no_grad()
    def step(self, closure: Callable[[], PyTree] | None = None, **extra: PyTree) -> PyTree:
        """Update every parameter that has a `.grad`. `extra` goes to the updater."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        (group,) = self.param_groups
        params = dict(zip(self._names, group["params"], strict=True))
        unused = {name for name, param in params.items() if param.grad is None}
        if len(unused) == len(params):
            return loss

        # The updater gets copies, because it may keep what it is given in its state.
        values = {name: param.detach().clone() for name, param in params.items()}
        grads = {name: _copy_of_grad(param) for name, param in params.items()}
        old_state = self._stored_state()
        new, state = self._current_updater().update(grads, old_state, values, **extra)
        check_like_params(new, params, f"The result of {type(self.updater).__name__}.update()")

        # As in torch.optim, a parameter without a gradient keeps its value and its state.
        is_by_name = isinstance(old_state, Mapping) and old_state.keys() >= params.keys()
        if is_by_name and isinstance(state, Mapping):
            state = {**state, **{name: old_state[name] for name in unused}}
        self._store_state(state)
        for name, param in params.items():
            if name in unused:
                continue
            if self._sets_lr or group["lr"] == 1:
                param.copy_(new[name])
            else:
                param.copy_(param + group["lr"] * (new[name] - param))
        return loss

    def contents(self, module: nn.Module) -> tuple[Updater, PyTree]:
        """Return copies of the updater and of its present state, for `from_torch`."""
        if tuple(functional(module).params) != self._names:
            raise ValueError("module has other trainable parameters than to_torch() was given.")
        if not self._sets_lr and self.param_groups[0]["lr"] != 1:
            raise ValueError(
                f"optimizer scales its updater's steps by lr={self.param_groups[0]['lr']}, which "
                "the updater alone would not. Set that rate back to 1."
            )
        return _snapshot((self._current_updater(), self._stored_state()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("An updater's parameters are fixed. Call to_torch() on all of them.")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        current = self._state_by_name["updater"]
        given = state_dict["state"].get("updater")
        difference = _first_difference(current, given)
        if difference is not None:
            raise ValueError(
                "state_dict is of another optimiser, updater or model: they differ in "
                f"{difference}."
            )
        loaded = {}
        for path, value in current.items():
            loaded[path] = given[path]
            if isinstance(value, Tensor):
                loaded[path] = given[path].to(value, copy=True)
        super().load_state_dict(state_dict | {"state": {"updater": loaded}})

    def __getstate__(self) -> dict[str, object]:
        attributes = ("updater", "_names", "_sets_lr", "_spec")
        return super().__getstate__() | {name: getattr(self, name) for name in attributes}


def _copy_of_grad(param: Tensor) -> Tensor:
    if param.grad is None:
        return torch.zeros_like(param)
    return param.grad.to_dense().detach().clone()


def _first_difference(current: dict[str, PyTree], given: dict[str, PyTree] | None) -> str | None:
    """Return the path of an entry that one flat state lacks, or has in another shape."""
    if given is None:
        return "its state"
    for path in [*current, *given]:
        if path not in current or path not in given:
            return path
        if getattr(current[path], "shape", None) != getattr(given[path], "shape", None):
            return path
    return None
