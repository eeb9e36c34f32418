"""`from_torch`: continue a `torch.optim` optimiser's run differentiably."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from diffparams._model.model import functional
from diffparams._torch import internals
from diffparams._utils.numerics import as_real
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._base import Updater
from diffparams.updaters._export import RULES, Deployed, check_module, torch_arguments
from diffparams.updaters._hypers import OptionValue, is_mapping
from diffparams.updaters._rule import SWITCHES, Rule

_BOOKKEEPING = frozenset(
    {"params", "param_names", "name", "initial_lr", "max_lr", "min_lr", "swa_lr"}
    | {"base_momentum", "max_momentum"}
)
"""Keys of a parameter group that `step` never reads: labels, and what schedulers leave there."""
_SLOTS_OF_OPTIONS = frozenset({"momentum_buffer", "max_exp_avg_sq", "grad_avg"})
"""Slots that torch keeps, unused, after their option has been turned off."""

ParamGroup = dict[str, OptionValue]


def from_torch(
    optimizer: torch.optim.Optimizer, module: nn.Module, **overrides: OptionValue
) -> tuple[Updater, PyTree]:
    """An updater and a state that go on from where `optimizer` is. Both are copies.

    An option in which the parameter groups differ becomes a mapping. A trainable parameter that
    the optimiser does not hold gets a rate of None, and stays as it is. A scheduler carries over
    only as the rate that it last set; pass `lr=` a function of the step to continue it.

    Args:
        optimizer: One of `torch.optim`'s dense first-order optimisers, or a result of `to_torch`.
        module: The module whose parameters it holds, which gives them their names.
        **overrides: Arguments of the updater, in place of the optimiser's own values.

    Returns:
        A pair `(updater, state)`. The state is `{parameter name: {slot: tensor}}`.

    Raises:
        TypeError: For any other optimiser, subclasses included.
        ValueError: For an unknown flag or state, a step hook, or a rate of zero that `lr=` does
            not replace.

    Example:
        >>> net = nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
        >>> net(torch.ones(2)).backward()
        >>> optimizer.step()
        >>> adam, state = dp.updaters.from_torch(optimizer, net)
        >>> adam.lr, state["bias"]["step"]
        (0.1, tensor(1))
    """
    check_module(module)
    kind = type(optimizer)
    rule = next((rule for rule, torch_class in RULES.items() if torch_class is kind), None)
    if rule is None and kind is not Deployed:
        raise TypeError(
            f"from_torch() does not know the rule of {kind.__module__}.{kind.__name__}. It takes "
            f"exactly torch.optim's {', '.join(cls.__name__ for cls in RULES)}, and no subclass. "
            "Write other rules as a subclass of Updater."
        )
    if internals.has_step_hooks(optimizer):
        raise ValueError("optimizer has step hooks, which an updater would not run. Remove them.")
    groups = _groups_by_name(optimizer, module)
    if "lr" not in overrides and not any(group["lr"] for group in optimizer.param_groups):
        raise ValueError(
            "optimizer has a rate of 0, as at the start of a warm-up. An updater would keep that "
            "rate, so nothing would train and every meta-gradient would be zero. Pass the whole "
            "schedule, as in lr=lambda step: 1e-3 * ((step + 1) / 100).clamp(max=1), or call "
            "from_torch() after the scheduler's first step."
        )
    if rule is None:
        if overrides:
            raise TypeError("An optimiser that runs an updater takes no overrides.")
        assert isinstance(optimizer, Deployed)
        return optimizer.contents(module)

    params = functional(module).params
    options = (
        _rule_arguments(rule, {name: groups[name] for name in params if name in groups}) | overrides
    )
    left_out = [name for name in params if name not in groups]
    if left_out:
        lr = options["lr"]
        if not is_mapping(lr):
            lr = {name: lr for name in params if name in groups}
        options["lr"] = dict.fromkeys(left_out) | dict(lr.items())
    make_rule: Callable[..., Rule] = rule
    updater = make_rule(**options)
    state = updater.init(params)
    for name, param in params.items():
        _copy_slots(optimizer.state.get(param, {}), state[name], name)
    return updater, state


def _groups_by_name(optimizer: torch.optim.Optimizer, module: nn.Module) -> dict[str, ParamGroup]:
    """Return the group of each parameter that the optimiser holds."""
    names = {id(param): name for name, param in module.named_parameters()}
    groups: dict[str, ParamGroup] = {}
    for number, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if id(param) not in names:
                raise ValueError(
                    f"Group {number} of optimizer holds a tensor of shape {tuple(param.shape)} "
                    f"that is not a parameter of this {type(module).__name__}. Pass the module "
                    "that it trains, or an nn.ModuleDict of all of them."
                )
            name = names[id(param)]
            if name in groups:
                raise ValueError(f"optimizer holds {name!r} twice, and would update it twice.")
            groups[name] = group
    return groups


def _rule_arguments(rule: type[Rule], groups: dict[str, ParamGroup]) -> dict[str, OptionValue]:
    """Return the arguments of `rule`, from each parameter's group."""
    if not groups:
        raise ValueError("optimizer holds no parameter of module that requires grad.")
    known = set(torch_arguments(rule))
    for name, group in groups.items():
        _check_group(rule, known, group, name)
    options = {}
    for key in known:
        values = {name: group[key] for name, group in groups.items()}
        if key in rule._TUPLES:
            columns = zip(*values.values(), strict=True)
            options[key] = tuple(
                _shared_or_mapping(dict(zip(values, c, strict=True))) for c in columns
            )
        else:
            options[key] = _shared_or_mapping(values)
    return options


def _check_group(rule: type[Rule], known: set[str], group: ParamGroup, name: str) -> None:
    """Raise if the group of the parameter `name` has an option that `rule` would ignore."""
    for key in group.keys() - known - SWITCHES - _BOOKKEEPING:
        # torch's AdamW is an Adam with this flag set.
        is_implied = key == "decoupled_weight_decay" and key in rule._OPTIONS and group[key]
        if not is_implied:
            raise ValueError(
                f"The parameter group of {name!r} has {key}={group[key]!r}, which "
                f"{rule.__name__} does not know. Delete the key if it does not affect a step."
            )


def _shared_or_mapping(values: dict[str, OptionValue]) -> OptionValue:
    """Return the value that all parameters share, or else a mapping from their names."""
    # By identity, so that parameters which share a tensor still share one.
    distinct = {id(value): _present_value(value) for value in values.values()}
    first, *others = distinct.values()
    has_tensor = any(isinstance(value, Tensor) for value in distinct.values())
    if not others or (not has_tensor and set(others) == {first}):
        return first
    return {name: distinct[id(value)] for name, value in values.items()}


def _present_value(value: OptionValue) -> OptionValue:
    """Return an option's present value. A scheduler may later overwrite a tensor in place."""
    if not isinstance(value, Tensor):
        return value
    if not value.requires_grad:
        return value.item()
    if value.ndim > 0:
        return value.reshape(())
    return value


def _copy_slots(torch_slots: dict[str, PyTree], slots: dict[str, Tensor], name: str) -> None:
    """Overwrite the slots of the parameter `name` with copies of those of torch's optimiser."""
    if not slots:
        return
    for slot, value in torch_slots.items():
        if slot not in slots and slot not in _SLOTS_OF_OPTIONS:
            raise ValueError(f"optimizer has the unknown state {slot!r} for {name!r}.")
        if slot in slots and value is not None:
            value = as_real(torch.as_tensor(value).detach())
            slots[slot] = value.to(slots[slot].device, slots[slot].dtype, copy=True)
    # torch's SGD has no counter: it has taken its first step when it has a buffer.
    lacks_counter = "step" in slots and "step" not in torch_slots
    if lacks_counter and torch_slots.get("momentum_buffer") is not None:
        slots["step"] = slots["step"] + 1
