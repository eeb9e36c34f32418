"""The forms that a hyperparameter can take: a number, a tensor, a mapping or a schedule."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffparams._model import binding, patterns
from diffparams._model.model import Model, functional, spec_and_tensors
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams.updaters import _spent

Module = TypeVar("Module", bound=nn.Module | Model)
Scalar = float | Tensor
Hyper = Scalar | Mapping[str, Any] | Callable[[Tensor], Any]
"""A number or 0-d tensor; a mapping from parameter names or patterns; or a function of the step."""
Flag = bool | Mapping[str, bool]
Options = SimpleNamespace
"""The value of each option of a rule, as an attribute, for one parameter at one step."""

OptionValue: TypeAlias = Any
"""An option in any form. That is a `Hyper`, a `Flag`, a count, a string or None."""


class Domain(NamedTuple):
    """The values that an option may have. Tensors' values are never read."""

    wording: str = "at least 0"
    contains: Callable[[Any], bool] = lambda x: x >= 0
    continuous: bool = True
    """If not, it is a flag or a count, and neither a tensor nor a schedule."""
    optional: bool = False
    elementwise: bool = True
    """Whether a mapping may give it a value for each element of a parameter."""
    schedulable: bool = True


NON_NEGATIVE = Domain()
DECAY = Domain("in [0, 1)", lambda x: 0 <= x < 1)
REAL = Domain("a finite number", math.isfinite)
FLAG = Domain("True or False", lambda x: isinstance(x, int) and x in (0, 1), continuous=False)


def per_tensor(domain: Domain = NON_NEGATIVE) -> Domain:
    """Return `domain` for an option that cannot differ between the entries of a parameter."""
    return domain._replace(elementwise=False)


def checked(value: OptionValue, name: str, domain: Domain) -> OptionValue:
    """Check the option `name`, and return it in the form in which an updater keeps it."""
    if type(value) in (float, int, bool) or not is_mapping(value):
        return _checked_entry(value, name, domain, allow_axes=False)

    entries = {}
    for key, entry in value.items():
        if not isinstance(key, str):
            raise TypeError(f"{name} must be keyed by parameter names, not {type(key).__name__}.")
        # A rate of None leaves a parameter out.
        if entry is not None or name != "lr":
            entry = _checked_entry(entry, f"{name}[{key!r}]", domain, allow_axes=domain.elementwise)
        # As a tensor, a rate is an input of compiled code, and can change without a new trace.
        if name == "lr" and type(entry) is float:
            entry = _scalar_tensor(entry)
        entries[key] = entry
    if isinstance(value, PerParameter):
        return value
    return PerParameter(entries)


def _checked_entry(value: object, name: str, domain: Domain, *, allow_axes: bool) -> OptionValue:
    """Check one value. With `allow_axes`, a tensor may have an entry for each weight."""
    if domain.continuous:
        if not isinstance(value, (float, int, numbers.Real)):
            _check_non_number(value, name, domain, allow_axes=allow_axes)
            return value
        value = float(value)
    if not domain.contains(value):
        raise ValueError(f"{name} must be {domain.wording}, not {value!r}.")
    return value


def _check_non_number(value: object, name: str, domain: Domain, *, allow_axes: bool) -> None:
    if isinstance(value, Tensor):
        _check_tensor(value, name, allow_axes=allow_axes)
        _spent.watch(value, name)
        return
    if callable(value) and not domain.schedulable:
        raise TypeError(f"{name} only sets the first state, so it cannot follow the step.")
    if (callable(value) and not is_mapping(value)) or (value is None and domain.optional):
        return

    message = (
        f"{name} must be a number, a tensor, a mapping from parameter names or a function "
        f"of the step, not {type(value).__name__}."
    )
    if inspect.isgenerator(value) or isinstance(value, list | filter):
        message += " An updater takes no parameters(): give the module to the verb."
    raise TypeError(message)


def _check_tensor(value: Tensor, name: str, *, allow_axes: bool) -> None:
    if value.ndim and not allow_axes:
        raise ValueError(
            f"{name} must be a 0-d tensor, but has shape {tuple(value.shape)}. "
            "For one value per run, pass a stack() of updaters, with one for each value."
        )
    if value.is_complex():
        raise TypeError(f"{name} must be real, not {value.dtype}.")


def _scalar_tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64, device="cpu")


def is_mapping(value: object) -> bool:
    return isinstance(value, (Mapping, PerParameter, nn.ParameterDict, nn.ModuleDict))


def is_schedule(value: object) -> bool:
    """Return whether a checked option depends on the step, for any parameter."""
    if isinstance(value, PerParameter):
        return value._is_schedule
    return callable(value)


def is_on(value: object) -> bool:
    """Return whether an option's term is there. A tensor's is, since it has a gradient at zero."""
    return isinstance(value, Tensor) or value != 0


class PerParameter(nn.Module):
    """A read-only mapping from parameter names or patterns to the values of one option.

    Its Parameters and modules are registered under those names, so that an updater's `state_dict`
    has keys such as `"lr.fc.weight"`.
    """

    def __init__(self, entries: Mapping[str, OptionValue]) -> None:
        super().__init__()
        self._is_schedule = any(map(callable, entries.values()))
        paths = []
        for name, value in entries.items():
            if isinstance(value, (nn.Parameter, nn.Module)):
                path = _path(name)
                _register(self, path, value)
            else:
                # As an attribute, a number can differ between the members of a stack.
                path = _path(name).replace(".", "/")
                vars(self)[path] = value
            paths.append(path)
        # Tuples, unlike lists and dicts, let a module be taken apart once and remembered.
        self._names = tuple(entries)
        self._paths = tuple(paths)

    def __getitem__(self, name: str) -> OptionValue:
        if name not in self._names:
            raise KeyError(name)
        return self._at(self._names.index(name))

    def _at(self, index: int) -> OptionValue:
        return operator.attrgetter(self._paths[index])(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def keys(self) -> tuple[str, ...]:
        return self._names

    def values(self) -> list[OptionValue]:
        return list(map(self._at, range(len(self))))

    def items(self) -> list[tuple[str, OptionValue]]:
        return list(zip(self._names, self.values(), strict=True))

    def __repr__(self) -> str:
        return f"PerParameter({len(self)} entries)"


_TAKEN = frozenset(dir(PerParameter({})))
"""The attributes of a `PerParameter`. A model may well have a layer called `keys` or `values`."""


def without_entries(
    updater: Module, left_out: Sequence[str], kept: Sequence[str]
) -> Module | Model:
    """Return an updater whose mappings lack the keys that match `left_out` parameters alone."""
    spec, tensors = spec_and_tensors(functional(updater))
    if PerParameter not in spec.classes:
        return updater

    def is_needed(key: str) -> bool:
        return bool(patterns.matching(key, kept)) or not patterns.matching(key, left_out)

    parts = []
    for part in spec.parts:
        if part.cls is PerParameter:
            needed = list(map(is_needed, part.atoms["_names"]))
            lists = {
                name: tuple(itertools.compress(part.atoms[name], needed))
                for name in ("_names", "_paths")
            }
            part = part._replace(atoms=part.atoms | lists)
        parts.append(part)
    return Model(dataclasses.replace(spec, parts=parts), tensors)


def _register(owner: nn.Module, path: str, value: nn.Parameter | nn.Module) -> None:
    *parents, last = path.split(".")
    for part in parents:
        if not hasattr(owner, part):
            owner.add_module(part, nn.Module())
        owner = getattr(owner, part)
    setattr(owner, last, value)


def _path(name: str) -> str:
    """Return where a `PerParameter` registers the value for the parameter `name`."""
    if patterns.is_pattern(name):
        # "*" and "*.bias" may both be keys, and a Parameter can have no children.
        return name.replace(".", "/")
    parts = []
    for part in name.split("."):
        if part in _TAKEN:
            part += "_"
        parts.append(part)
    return ".".join(parts)


class OptionsAtStep:
    """Evaluates options at one step, and calls each schedule only once."""

    def __init__(self, step: Tensor | None) -> None:
        self._step = step
        self._results: dict[int, OptionValue] = {}

    def value(self, option: OptionValue, name: str, domain: Domain) -> OptionValue:
        """Return a number, a tensor, or a dict of them. A schedule always gives tensors."""
        if isinstance(option, PerParameter):
            values = dict(option.items())
            for key, entry in values.items():
                if callable(entry):
                    result = self._call(entry)
                    values[key] = _schedule_result(
                        result, f"{name}[{key!r}]", allow_axes=domain.elementwise
                    )
            return values
        if not callable(option):
            return option

        result = self._call(option)
        if not is_mapping(result):
            return _schedule_result(result, name, allow_axes=False)
        return {
            key: _schedule_result(entry, f"{name}[{key!r}]", allow_axes=domain.elementwise)
            for key, entry in result.items()
        }

    def _call(self, schedule: Callable[[Tensor | None], OptionValue]) -> OptionValue:
        if id(schedule) not in self._results:
            with binding.rewritten_under_transforms(), _GatherByStep():
                self._results[id(schedule)] = schedule(self._step)
        return self._results[id(schedule)]


def _schedule_result(value: object, name: str, *, allow_axes: bool) -> Tensor:
    """Check what the schedule of the option `name` has returned, and make a tensor of it."""
    if isinstance(value, numbers.Real):
        return _scalar_tensor(float(value))
    if not isinstance(value, Tensor):
        raise TypeError(
            f"The schedule of {name} must return a number or a tensor, not {type(value).__name__}."
        )
    _check_tensor(value, f"What the schedule of {name} returns", allow_axes=allow_axes)
    return value


class _GatherByStep(TorchFunctionMode):
    """Turns a schedule's `table[step]` into a gather, since no trace can read a value in Python."""

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        if func is Tensor.__getitem__:
            return _index(*args)
        return func(*args, **(kwargs or {}))


def _index(table: Tensor, index: Any) -> Tensor:
    """Return `table[index]`, with a gather for each 0-d tensor among otherwise basic indices."""
    parts = index if isinstance(index, tuple) else (index,)
    positions = [position for position, part in enumerate(parts) if _is_scalar_index(part)]
    is_basic = all(
        type(part) in (int, slice) or part is ... or _is_scalar_index(part) for part in parts
    )
    if not positions or not is_basic:
        return table[index]

    position = positions[0]
    axis = position
    if any(part is ... for part in parts[:position]):
        axis = position - len(parts)
    row = table.movedim(axis, 0)[parts[position][None]][0]
    return _index(row, parts[:position] + parts[position + 1 :])


def _is_scalar_index(index: object) -> bool:
    return isinstance(index, Tensor) and index.ndim == 0 and index.dtype == torch.int64
