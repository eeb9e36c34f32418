"""What the hand-written optimisers share, so that each can read like its formula.

`update` copies its dicts and calls `_advance`, which the training loops call directly. That reads
each parameter's options at this step (`_hypers`), computes the `_coefficients`, and then runs the
subclass's `_step` on each parameter: through `_lean`, if the parameter is large.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from diffparams._model import compare, patterns, trees
from diffparams._model.model import named_tensors
from diffparams._torch import functorch
from diffparams._utils import call_context
from diffparams._utils.numerics import as_real
from diffparams._utils.pytrees import PyTree
from diffparams.updaters import _flat, _lean
from diffparams.updaters._base import (
    Tensors,
    Updater,
    check_like_params,
    check_slots,
    check_state,
    remark_if_coarse,
)
from diffparams.updaters._formulas import scalar_dtype, to_dtype
from diffparams.updaters._hypers import (
    FLAG,
    NON_NEGATIVE,
    Domain,
    Options,
    OptionsAtStep,
    OptionValue,
    Scalar,
    checked,
    is_schedule,
)
from diffparams.updaters._members import init_by_member, update_by_member

Slots = dict[str, Tensor]
"""The state of one parameter, such as its `"exp_avg"` and its `"step"`."""
Shapes = dict[str, tuple[int, ...]]
"""The shape of each slot."""
Coefficients = tuple[Tensor, ...]
"""What depends only on the options and the count of steps, such as a bias correction."""
Stepped = tuple[Tensor, Slots]
"""A parameter and its slots after a step."""

STEP_KEY = ".step"
"""The state's key for the step that schedules get. No parameter's name starts with a dot."""
SWITCHES = frozenset({"foreach", "fused", "capturable", "differentiable"})
"""The arguments of `torch.optim` that choose an implementation, and do not change the maths."""


class Rule(Updater):
    """An updater that treats each parameter apart.

    Its state maps each parameter's name to a dict with the keys of `torch.optim`'s state. A
    subclass defines `_slots` and `_step`, and if it needs them `_initial` and `_coefficients`.
    """

    # A training loop changes `lr` at every step, which must not cost a new trace.
    _numbers_as_tensors = ("lr",)

    _OPTIONS: ClassVar[dict[str, Domain]] = {
        "lr": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "maximize": FLAG,
    }
    _TUPLES: ClassVar[dict[str, tuple[str, ...]]] = {}
    """The arguments whose entries are attributes of their own, so that each can be a Parameter."""
    _ELEMENTWISE: ClassVar[bool] = True
    """Whether `_step` gives each entry from that entry of its inputs alone."""
    _LINEAR: ClassVar[bool] = False
    """Whether `_step` is linear, so that its graph holds less than its inputs."""
    lr: OptionValue

    def __init__(self, switches: Mapping[str, object], /, **options: OptionValue) -> None:
        super().__init__()
        for name in switches:
            if name not in SWITCHES:
                raise TypeError(f"{type(self).__name__}() has no argument {name!r}.")
        for name, value in options.items():
            setattr(self, name, value)
        # From here on, `__setattr__` has an old value of each option to remove.
        vars(self)["_complete"] = True

    def __setattr__(self, name: str, value: OptionValue) -> None:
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

    def __getattr__(self, name: str) -> OptionValue:
        if name in self._TUPLES:
            return tuple(getattr(self, part) for part in self._TUPLES[name])
        return super().__getattr__(name)

    def _slots(self, shape: tuple[int, ...], options: Options) -> Shapes:
        """Return the keys and shapes of a parameter's state. `"step"` counts up by itself."""
        raise NotImplementedError

    def _initial(self, options: Options) -> dict[str, Scalar]:
        """Return the first values of the slots that do not start at zero."""
        return {}

    def _coefficients(self, t: Tensor, options: Options) -> Coefficients:
        """Return what `_step` needs at the count `t`, which starts at 1."""
        return ()

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        """Apply the rule's formula to one real parameter. `maximize` has flipped `grad` already."""
        raise NotImplementedError

    @property
    def _mixes_entries(self) -> bool:
        return not self._ELEMENTWISE

    @init_by_member
    def init(self, params: Tensors) -> dict[str, PyTree]:
        return self._init(params, writable=True)

    def _init(self, params: Tensors, *, writable: bool) -> dict[str, PyTree]:
        """Return the first state. Unless it must be `writable`, large zeros take no memory."""
        params = named_tensors(params, "params")
        state: dict[str, PyTree] = {name: {} for name in params}
        if self._has_schedule():
            device = next((param.device for param in params.values()), None)
            state[STEP_KEY] = torch.zeros((), dtype=torch.int64, device=device)

        for name, options in self._options_by_parameter(params, state.get(STEP_KEY)).items():
            param = as_real(params[name])
            initial = self._initial(options)
            for slot, shape in self._shapes(name, params[name], options).items():
                dtype = _slot_dtype(slot, shape, param)
                if writable or not _lean.is_worth_recomputing(param):
                    value = torch.zeros(shape, dtype=dtype, device=param.device)
                else:
                    value = torch.zeros((), dtype=dtype, device=param.device).expand(shape)
                if slot in initial:
                    value = to_dtype(value + initial[slot], dtype)
                state[name][slot] = value
        return state

    @update_by_member
    def update(
        self, grads: Tensors, state: PyTree, params: Tensors, **extra: PyTree
    ) -> tuple[dict[str, Tensor], dict[str, PyTree]]:
        return self._update_copies(grads, state, params)

    def _update_copies(
        self, grads: Tensors, state: PyTree, params: Tensors, scale: Tensor | None = None
    ) -> tuple[dict[str, Tensor], dict[str, PyTree]]:
        """Run `_advance` on copies of the caller's dicts."""
        check_like_params(grads, named_tensors(params, "params"), "grads")
        params = dict(params)
        if isinstance(state, Mapping):
            state = dict(state)
        self._advance(dict(grads), state, params, scale=scale)
        return params, state

    def _advance(
        self,
        grads: dict[str, Tensor],
        state: dict[str, PyTree],
        params: dict[str, Tensor],
        *,
        scale: Tensor | None = None,
        release: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Take one step by replacing the entries of these dicts, so that old tensors can be freed.

        Args:
            grads: The gradients. Each is removed when it has been used.
            scale: A factor on all gradients.
            release: Gets each new tensor, and returns what to keep in its place.
        """
        by_parameter = self._checked_options(state, params)
        remark_if_coarse(grads)
        for names in self._groups_to_join(by_parameter, state, params):
            options = by_parameter[names[0]]
            stepped = self._joined_formula(names, grads, state, params, options, scale)
            for name, (param, slots) in zip(names, stepped, strict=True):
                params[name], state[name] = param, slots
                del by_parameter[name]
        counts = {name: state[name]["step"] + 1 for name in by_parameter if "step" in state[name]}
        all_coefs = self._all_coefficients(counts, by_parameter, params)

        for name, options in by_parameter.items():
            param = as_real(params[name])
            grad = as_real(grads.pop(name))
            coefs = all_coefs.get(name, ())
            formula = self._formula
            if self._should_recompute(param, grad):
                formula = self._recomputed_formula
            param, slots = formula(param, grad, state[name], options, coefs, scale)

            if params[name].is_complex():
                param = torch.view_as_complex(param.contiguous())
            if release is not None:
                param = release(param)
                slots = {slot: release(value) for slot, value in slots.items()}
            if name in counts:
                slots["step"] = counts[name]
            params[name] = param
            state[name] = {slot: slots[slot] for slot in state[name]}
        if STEP_KEY in state:
            state[STEP_KEY] = state[STEP_KEY] + 1

    def _groups_to_join(
        self, by_parameter: dict[str, Options], state: dict[str, Slots], params: Tensors
    ) -> list[list[str]]:
        """Return the groups of parameters that take their step as one vector each."""
        # A linear rule has too few kernels to pay for the joining.
        if self._LINEAR or not self._ELEMENTWISE:
            return []
        alike: dict[Hashable, list[str]] = {}
        for name, options in by_parameter.items():
            param = params[name]
            if not _flat.is_worth_joining(param):
                continue
            slots = [value for slot, value in state[name].items() if slot != "step"]
            forms = compare.forms([param, *slots])
            if len(set(forms)) == 1 and state[name]["step"].device == param.device:
                alike.setdefault((id(options), param.dtype, param.device), []).append(name)
        return [
            group
            for names in alike.values()
            for group in _flat.in_groups(names, [params[name].numel() for name in names])
        ]

    def _joined_formula(
        self,
        names: list[str],
        grads: dict[str, Tensor],
        state: dict[str, Slots],
        params: Tensors,
        options: Options,
        scale: Tensor | None,
    ) -> list[Stepped]:
        """Run `_formula` once for a group of `_groups_to_join`, and remove their gradients."""
        layout = _flat.Layout([params[name].shape for name in names])
        param = layout.join(params[name] for name in names)
        grad = layout.join(grads.pop(name) for name in names)
        slots = {
            slot: layout.join(state[name][slot] for name in names)
            for slot in state[names[0]]
            if slot != "step"
        }
        counts = torch.stack([state[name]["step"] for name in names]) + 1
        coefs = tuple(map(layout.spread, self._coefficients_in(param.dtype, counts, options)))
        param, slots = self._formula(param, grad, slots, options, coefs, scale)

        columns = {slot: layout.split(vector) for slot, vector in slots.items()}
        columns["step"] = list(counts.unbind())
        return [
            (new_param, {slot: columns[slot][index] for slot in state[name]})
            for index, (name, new_param) in enumerate(zip(names, layout.split(param), strict=True))
        ]

    def _formula(
        self,
        param: Tensor,
        grad: Tensor,
        state: Slots,
        options: Options,
        coefs: Coefficients,
        scale: Tensor | None,
    ) -> Stepped:
        """Run `_step`, with what all rules do to the gradient, and keep the dtypes."""
        if scale is not None:
            grad = to_dtype(scale * grad, grad.dtype)
        if options.maximize:
            grad = -grad
        new_param, slots = self._step(param, grad, state, options, coefs)
        slots = {slot: to_dtype(value, state[slot].dtype) for slot, value in slots.items()}
        return to_dtype(new_param, param.dtype), slots

    def _should_recompute(self, param: Tensor, grad: Tensor) -> bool:
        """Return whether `_recomputed_formula` can run and saves memory."""
        if self._LINEAR or not (
            _lean.is_worth_recomputing(param) and _lean.is_worth_recomputing(grad)
        ):
            return False
        # A trace makes its own choice of what to recompute.
        return not (call_context.is_tracing() or functorch.forward_mode_active())

    def _recomputed_formula(
        self,
        param: Tensor,
        grad: Tensor,
        state: Slots,
        options: Options,
        coefs: Coefficients,
        scale: Tensor | None,
    ) -> Stepped:
        """Run `_formula` with a graph that holds only its inputs."""
        tensors, tree_spec = trees.split((param, grad, state, options, coefs, scale))
        # With a constant gradient, the formula's own graph holds less than its inputs.
        if _lean.records_graph(tensors) and not functorch.needs_grad(grad):
            return self._formula(param, grad, state, options, coefs, scale)
        slot_names = [slot for slot in state if slot != "step"]

        def flat_formula(*flat: Tensor) -> list[Tensor]:
            new_param, slots = self._formula(*tree_spec.fill(flat))
            return [new_param, *(slots[slot] for slot in slot_names)]

        new_param, *values = _lean.apply(flat_formula, tensors, elementwise=self._ELEMENTWISE)
        return new_param, dict(zip(slot_names, values, strict=True))

    def _options(self) -> dict[str, OptionValue]:
        return {name: getattr(self, name) for name in self._OPTIONS}

    def _has_schedule(self) -> bool:
        return any(map(is_schedule, self._options().values()))

    def _checked_options(self, state: PyTree, params: Tensors) -> dict[str, Options]:
        """Return `_options_by_parameter` for the next update, or raise if `state` does not fit."""
        shared_keys = (STEP_KEY,) if self._has_schedule() else ()
        check_state(self, state, params, shared_keys)
        by_parameter = self._options_by_parameter(params, state.get(STEP_KEY))
        for name, param in params.items():
            shapes: Shapes = {}
            if name in by_parameter:
                shapes = self._shapes(name, param, by_parameter[name])
            check_slots(self, state[name], shapes, name)
        return by_parameter

    def _options_by_parameter(self, params: Tensors, step: Tensor | None) -> dict[str, Options]:
        """Return the options of each parameter that is updated. Where they can, they share them."""
        values = self._options()
        # A checked mapping is a module, and so is callable as a schedule is.
        if any(map(callable, values.values())):
            at_step = OptionsAtStep(step)
            for option, value in values.items():
                values[option] = at_step.value(value, option, self._OPTIONS[option])
            if any(type(value) is dict for value in values.values()):
                return _options_from_mappings(values, params)
        dtypes = {param.dtype for param in params.values()}
        shared = {dtype: _as_options(values, dtype) for dtype in dtypes}
        return {name: shared[param.dtype] for name, param in params.items()}

    def _shapes(self, name: str, param: Tensor, options: Options) -> Shapes:
        """Return the `_slots` of a parameter. A rule that refuses some overrides this."""
        if param.is_complex():
            return self._slots((*param.shape, 2), options)
        return self._slots(param.shape, options)

    def _all_coefficients(
        self, counts: dict[str, Tensor], by_parameter: dict[str, Options], params: Tensors
    ) -> dict[str, Coefficients]:
        """Return each parameter's `_coefficients`, computed at once for all with equal options.

        These ops on scalars would take half of an eager step if each parameter ran its own.
        """
        if type(self)._coefficients is Rule._coefficients:
            return {}
        # Parameters with the same options have the very same `Options` object.
        groups: dict[tuple[int, torch.device], list[str]] = {}
        for name, count in counts.items():
            groups.setdefault((id(by_parameter[name]), count.device), []).append(name)

        all_coefs: dict[str, Coefficients] = {}
        for names in groups.values():
            first = names[0]
            dtype = scalar_dtype(params[first].dtype)
            if len(names) == 1:
                all_coefs[first] = self._coefficients_in(dtype, counts[first], by_parameter[first])
            else:
                stacked_counts = torch.stack([counts[name] for name in names])
                stacked = self._coefficients_in(dtype, stacked_counts, by_parameter[first])
                rows = zip(*(coef.unbind() for coef in stacked), strict=True)
                all_coefs.update(zip(names, rows, strict=True))
        return all_coefs

    def _coefficients_in(self, dtype: torch.dtype, count: Tensor, options: Options) -> Coefficients:
        # They are computed in float64 where the device has it, because `1 - beta**t` cancels.
        t = count.to(torch.float32 if count.is_mps else torch.float64)
        return tuple(to_dtype(coef, dtype) for coef in self._coefficients(t, options))

    def extra_repr(self) -> str:
        shown = []
        for name, value in self._options().items():
            if isinstance(value, Tensor):
                shown.append(f"{name}=tensor")
            elif not isinstance(value, torch.nn.Module):
                shown.append(f"{name}={value}")
        return ", ".join(shown)


def _slot_dtype(slot: str, shape: tuple[int, ...], param: Tensor) -> torch.dtype:
    if slot == "step":
        return torch.int64
    if len(shape) == 0:
        return scalar_dtype(param.dtype)
    return param.dtype


def _as_options(values: dict[str, OptionValue], param_dtype: torch.dtype) -> Options:
    options = Options(maximize=False)
    for option, value in values.items():
        if isinstance(value, Tensor):
            value = to_dtype(value, scalar_dtype(param_dtype))
        setattr(options, option, value)
    return options


def _options_from_mappings(values: dict[str, OptionValue], params: Tensors) -> dict[str, Options]:
    """Give each parameter its entry of the options that are dicts. A rate of None leaves it out."""
    mappings = {option: value for option, value in values.items() if type(value) is dict}
    left_out = set()
    if "lr" in mappings:
        rates = patterns.by_name(mappings["lr"], params, "lr")
        left_out = {name for name, lr in rates.items() if lr is None}
    for option, mapping in mappings.items():
        mappings[option] = patterns.by_name(mapping, params, option, optional=left_out)

    by_parameter = {}
    for name, param in params.items():
        if name not in left_out:
            entries = {
                option: _broadcastable(mapping[name], option, name, param)
                for option, mapping in mappings.items()
            }
            by_parameter[name] = _as_options(values | entries, param.dtype)
    return by_parameter


def _broadcastable(value: OptionValue, option: str, name: str, param: Tensor) -> OptionValue:
    """Return an option's value in a shape that broadcasts to the real view of `param`."""
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    sizes = zip(reversed(value.shape), reversed(param.shape), strict=False)
    if value.ndim > param.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"{option}[{name!r}] has shape {tuple(value.shape)}, which does not broadcast to the "
            f"parameter's shape {tuple(param.shape)}."
        )
    if param.is_complex():
        return value[..., None]
    return value
