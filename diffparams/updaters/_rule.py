"""What the hand-written optimisers share, so that each can read like its formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from diffparams._model import trees
from diffparams._model.model import named_tensors
from diffparams._torch import functorch
from diffparams._utils import scope
from diffparams._utils.numerics import as_real
from diffparams.updaters import _lean
from diffparams.updaters._base import (
    Tensors,
    Updater,
    check_like_params,
    check_names,
    check_slots,
    check_state,
    remark_if_coarse,
)
from diffparams.updaters._formulas import at_least_single, cast
from diffparams.updaters._hypers import (
    FLAG,
    RATE,
    Domain,
    Moment,
    Scalar,
    checked,
    is_on,
    is_schedule,
)

__all__ = ["CLOCK", "SWITCHES", "Rule", "Shapes", "Slots", "Stepped", "is_on"]

Slots = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]
Stepped = tuple[Tensor, Slots]

CLOCK = ".step"
"""The state's key for the step that schedules get. No parameter's name starts with a dot."""
SWITCHES = frozenset({"foreach", "fused", "capturable", "differentiable"})
"""The arguments of `torch.optim` that choose an implementation, and do not change the maths."""


class Rule(Updater):
    """An updater that treats each parameter apart.

    Its state maps each parameter's name to a dict with the keys of `torch.optim`'s state. In the
    methods that subclasses define, `h` holds the options' values for one parameter at one step.
    """

    # A training loop changes `lr` at every step, which must not cost a new trace.
    _numbers_as_tensors = ("lr",)

    _OPTIONS: ClassVar[dict[str, Domain]] = {"lr": RATE, "weight_decay": RATE, "maximize": FLAG}
    _TUPLES: ClassVar[dict[str, tuple[str, ...]]] = {}
    """The arguments whose entries are attributes of their own, so that each can be a Parameter."""
    _ELEMENTWISE: ClassVar[bool] = True
    """Whether `_step` gives each entry from that entry of its inputs alone."""
    _LINEAR: ClassVar[bool] = False
    """Whether `_step` is linear, so that its graph holds less than its inputs."""
    lr: Any

    def __init__(self, switches: Mapping[str, Any], /, **options: Any) -> None:
        super().__init__()
        for name in switches.keys() - SWITCHES:
            raise TypeError(f"{type(self).__name__}() has no argument {name!r}.")
        for name, value in options.items():
            setattr(self, name, value)
        vars(self)["_complete"] = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OPTIONS:
            value = checked(value, name, self._OPTIONS[name])
            # nn.Module refuses to put a number where a Parameter was.
            if "_complete" in vars(self):
                delattr(self, name)
            if type(value) in (float, bool):
                vars(self)[name] = value
                return
        elif name in self._TUPLES:
            parts = self._TUPLES[name]
            if not isinstance(value, (tuple, list)) or len(value) != len(parts):
                raise ValueError(f"{name} must be a tuple ({', '.join(parts)}), not {value!r}.")
            for part, entry in zip(parts, value, strict=True):
                setattr(self, part, entry)
            return
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in self._TUPLES:
            return tuple(getattr(self, part) for part in self._TUPLES[name])
        return super().__getattr__(name)

    def _slots(self, shape: tuple[int, ...], h: Any) -> Shapes:
        """The keys and shapes of a parameter's state. `"step"` counts its updates by itself."""
        raise NotImplementedError

    def _initial(self, h: Any) -> dict[str, Scalar]:
        """The first values of the slots that do not start at zero."""
        return {}

    def _factors(self, t: Tensor, h: Any) -> tuple[Tensor, ...]:
        """The terms that depend only on the options and on the count `t`, which starts at 1."""
        return ()

    def _step(self, param: Tensor, grad: Tensor, state: Slots, h: Any, factors: Any) -> Stepped:
        """The formula, for one real parameter, to go down `grad`."""
        raise NotImplementedError

    def init(self, params: Tensors) -> dict[str, Any]:
        return self._init(params, writable=True)

    def _init(self, params: Tensors, *, writable: bool) -> dict[str, Any]:
        """Unless it must be `writable`, a large tensor of zeros takes no memory."""
        params = named_tensors(params, "params")
        state: dict[str, Any] = {name: {} for name in params}
        options = self._options()
        if any(map(is_schedule, options.values())):
            device = next((param.device for param in params.values()), None)
            state[CLOCK] = torch.zeros((), dtype=torch.int64, device=device)
        for name, h in self._settings(options, params, state.get(CLOCK)).items():
            param, initial = as_real(params[name]), self._initial(h)
            for slot, shape in self._shapes(name, params[name], h).items():
                dtype = _slot_dtype(slot, shape, param)
                whole = writable or not _lean.suits(param)
                zeros = torch.zeros(shape if whole else (), dtype=dtype, device=param.device)
                zeros = zeros if whole else zeros.expand(shape)
                state[name][slot] = cast(zeros + initial[slot], dtype) if slot in initial else zeros
        return state

    def update(
        self, grads: Tensors, state: Any, params: Tensors, **extra: Any
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        check_like_params(grads, named_tensors(params, "params"), "grads")
        new_params, new_state = dict(params), dict(state) if isinstance(state, Mapping) else state
        self._advance(dict(grads), new_state, new_params)
        return new_params, new_state

    def _advance(
        self,
        grads: Slots,
        state: dict[str, Any],
        params: Slots,
        *,
        scale: Tensor | None = None,
        done: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Replace the entries of these dicts one by one, so that what is spent can be freed.

        The gradients count `scale` times. Each new tensor is passed through `done`.
        """
        settings = self._checked_settings(state, params)
        remark_if_coarse(grads)
        counts = {name: state[name]["step"] + 1 for name in settings if "step" in state[name]}
        factors = self._all_factors(counts, settings, params)
        for name, h in settings.items():
            param, grad, old = as_real(params[name]), as_real(grads.pop(name)), state[name]
            formula = self._leanly if self._pays(param, grad) else self._formula
            new, slots = formula(param, grad, old, h, factors.get(name), scale)
            new = new if param is params[name] else torch.view_as_complex(new.contiguous())
            if done:
                new, slots = done(new), {slot: done(value) for slot, value in slots.items()}
            params[name] = new
            state[name] = {slot: counts[name] if slot == "step" else slots[slot] for slot in old}
        if CLOCK in state:
            state[CLOCK] = state[CLOCK] + 1

    def _formula(
        self, param: Tensor, grad: Tensor, old: Slots, h: Any, factors: Any, scale: Tensor | None
    ) -> Stepped:
        """`_step` with what all rules do to the gradient, and with the dtypes kept."""
        if scale is not None:
            grad = cast(scale * grad, grad.dtype)
        new, slots = self._step(param, -grad if h.maximize else grad, old, h, factors)
        return cast(new, param.dtype), {k: cast(v, old[k].dtype) for k, v in slots.items()}

    def _pays(self, param: Tensor, grad: Tensor) -> bool:
        """Whether `_leanly` can run and saves memory. A trace makes its own choices."""
        if self._LINEAR or not (_lean.suits(param) and _lean.suits(grad)):
            return False
        return not (scope.tracing() or functorch.forward_mode_active())

    def _leanly(self, *inputs: Any) -> Stepped:
        tensors, tree_spec = trees.split(inputs)
        # With a constant gradient, the formula's own graph holds less than its inputs.
        recorded = torch.is_grad_enabled() and any(map(functorch.needs_grad, tensors))
        if recorded and not functorch.needs_grad(inputs[1]):
            return self._formula(*inputs)
        slots = [slot for slot in inputs[2] if slot != "step"]

        def function(*flat: Tensor) -> list[Tensor]:
            new, found = self._formula(*tree_spec.fill(flat))
            return [new, *(found[slot] for slot in slots)]

        new, *values = _lean.apply(function, tensors, elementwise=self._ELEMENTWISE)
        return new, dict(zip(slots, values, strict=True))

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._OPTIONS}

    def _checked_settings(self, state: Any, params: Tensors) -> dict[str, SimpleNamespace]:
        """`_settings` for the next update, if `state` fits them."""
        options = self._options()
        scheduled = any(map(is_schedule, options.values()))
        check_state(self, state, params, (CLOCK,) if scheduled else ())
        settings = self._settings(options, params, state.get(CLOCK))
        for name, param in params.items():
            shapes = self._shapes(name, param, settings[name]) if name in settings else {}
            check_slots(self, state[name], shapes, name)
        return settings

    def _settings(
        self, options: dict[str, Any], params: Tensors, step: Tensor | None
    ) -> dict[str, SimpleNamespace]:
        """`h` for each parameter that is to be updated. Where it can, they share one."""
        if any(map(callable, options.values())):  # A kept mapping is a module, and so callable.
            moment = Moment(step)
            options = {n: moment.value(v, n, self._OPTIONS[n]) for n, v in options.items()}
            if mapped := [name for name, value in options.items() if type(value) is dict]:
                return _own_settings(options, mapped, params)
        shared = {dtype: _namespace(options, dtype) for dtype in {p.dtype for p in params.values()}}
        return {name: shared[param.dtype] for name, param in params.items()}

    def _shapes(self, name: str, param: Tensor, h: Any) -> Shapes:
        """`_slots`, for rules to override if they refuse some parameters."""
        return self._slots((*param.shape, 2) if param.is_complex() else param.shape, h)

    def _all_factors(
        self, counts: Slots, settings: dict[str, Any], params: Tensors
    ) -> dict[str, tuple[Tensor, ...]]:
        """These ops on scalars would take half of an eager step if each parameter ran its own."""
        if type(self)._factors is Rule._factors:
            return {}
        groups: dict[Any, list[str]] = {}
        for name, count in counts.items():
            groups.setdefault((id(settings[name]), count.device), []).append(name)
        found: dict[str, tuple[Tensor, ...]] = {}
        for names in groups.values():
            first, alone = names[0], len(names) == 1
            t = counts[first] if alone else torch.stack([counts[name] for name in names])
            # In float64 where the device has it, because `1 - beta**t` cancels.
            t = t.to(torch.float32 if t.is_mps else torch.float64)
            dtype = at_least_single(params[first].dtype)
            factors = tuple(cast(factor, dtype) for factor in self._factors(t, settings[first]))
            rows = [factors] if alone else zip(*(f.unbind() for f in factors), strict=True)
            found.update(zip(names, rows, strict=True))
        return found

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={'tensor' if isinstance(value, Tensor) else value}"
            for name, value in self._options().items()
            if not isinstance(value, torch.nn.Module)
        )


def _slot_dtype(slot: str, shape: tuple[int, ...], param: Tensor) -> torch.dtype:
    if slot == "step":
        return torch.int64
    return param.dtype if shape else at_least_single(param.dtype)


def _namespace(options: dict[str, Any], dtype: torch.dtype) -> SimpleNamespace:
    dtype = at_least_single(dtype)
    values = {name: cast(v, dtype) if isinstance(v, Tensor) else v for name, v in options.items()}
    return SimpleNamespace(**{"maximize": False} | values)


def _own_settings(options: dict[str, Any], mapped: list[str], params: Tensors) -> dict[str, Any]:
    idle = {name for name, lr in options["lr"].items() if lr is None} if "lr" in mapped else ()
    for option in mapped:
        check_names(dict.fromkeys(idle) | options[option], params, option)
    return {
        name: _namespace(
            options | {o: _fitted(options[o][name], o, name, param) for o in mapped}, param.dtype
        )
        for name, param in params.items()
        if name not in idle
    }


def _fitted(value: Any, option: str, name: str, param: Tensor) -> Any:
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    sizes = zip(reversed(value.shape), reversed(param.shape), strict=False)
    if value.ndim > param.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"{option}[{name!r}] has shape {tuple(value.shape)}, which does not broadcast to the "
            f"parameter's shape {tuple(param.shape)}."
        )
    return value[..., None] if param.is_complex() else value
