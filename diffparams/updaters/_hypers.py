"""The forms that a hyperparameter can take: a number, a tensor, a mapping or a schedule."""

from __future__ import annotations

import inspect
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffparams._model import binding
from diffparams.updaters import _spent

Scalar = float | Tensor
Hyper = Scalar | Mapping[str, Any] | Callable[[Tensor], Any]
"""A number or 0-d tensor; a mapping from parameter names; or a function of the step."""
Flag = bool | Mapping[str, bool]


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


RATE = Domain()
DECAY = Domain("in [0, 1)", lambda x: 0 <= x < 1)
REAL = Domain("a finite number", math.isfinite)
FLAG = Domain("True or False", lambda x: isinstance(x, int) and x in (0, 1), continuous=False)


def whole(domain: Domain = RATE) -> Domain:
    """`domain`, for an option that has one value for a whole parameter."""
    return domain._replace(elementwise=False)


def checked(value: Any, name: str, domain: Domain) -> Any:
    """`value` in the form in which an updater keeps it."""
    if type(value) in (float, int, bool) or not is_mapping(value):
        return _checked_entry(value, name, domain, shaped=False)
    entries = {}
    for key, entry in value.items():
        if not isinstance(key, str):
            raise TypeError(f"{name} must be keyed by parameter names, not {type(key).__name__}.")
        if entry is not None or name != "lr":
            entry = _checked_entry(entry, f"{name}[{key!r}]", domain, shaped=domain.elementwise)
        # As a tensor, a rate is an input of compiled code, and can change without a new trace.
        entries[key] = _tensor(entry) if name == "lr" and type(entry) is float else entry
    return value if isinstance(value, PerParameter) else PerParameter(entries)


def _checked_entry(value: Any, name: str, domain: Domain, *, shaped: bool) -> Any:
    if domain.continuous and isinstance(value, (float, int, numbers.Real)):
        value = float(value)
    elif domain.continuous:
        if isinstance(value, Tensor):
            _check_tensor(value, name, shaped)
            _spent.watch(value, name)
        elif callable(value) and not domain.schedulable:
            raise TypeError(f"{name} only sets the first state, so it cannot follow the step.")
        elif is_mapping(value) or not (callable(value) or (value is None and domain.optional)):
            hint = " An updater takes no parameters(): give the module to the verb."
            hint *= inspect.isgenerator(value) or isinstance(value, list | filter)
            raise TypeError(
                f"{name} must be a number, a tensor, a mapping from parameter names or a function "
                f"of the step, not {type(value).__name__}.{hint}"
            )
        return value
    if not domain.contains(value):
        raise ValueError(f"{name} must be {domain.wording}, not {value!r}.")
    return value


def _check_tensor(value: Tensor, name: str, shaped: bool) -> None:
    if value.ndim and not shaped:
        raise ValueError(
            f"{name} must be a 0-d tensor, but has shape {tuple(value.shape)}. "
            "For one value per run, vmap a function that builds the updater."
        )
    if value.is_complex():
        raise TypeError(f"{name} must be real, not {value.dtype}.")


def _tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64, device="cpu")


def is_mapping(value: Any) -> bool:
    return isinstance(value, (Mapping, PerParameter, nn.ParameterDict, nn.ModuleDict))


def is_schedule(value: Any) -> bool:
    """Whether a kept option depends on the step, for any parameter."""
    return value._is_schedule if isinstance(value, PerParameter) else callable(value)


def is_on(value: Any) -> bool:
    """Whether a term is there. A tensor's always is: it has a gradient even at zero."""
    return isinstance(value, Tensor) or value != 0


class PerParameter(nn.Module):
    """A read-only mapping from parameter names, dots and all, to the values of one option.

    Its Parameters and modules are registered under those names, so that an updater's `state_dict`
    has keys such as `"lr.fc.weight"`.
    """

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__()
        self._is_schedule = any(map(callable, entries.values()))
        # Tuples, which unlike dicts let a module be taken apart once and remembered.
        self._names = tuple(entries)
        self._paths = tuple(
            _path(name) if isinstance(value, (nn.Parameter, nn.Module)) else None
            for name, value in entries.items()
        )
        pairs = list(zip(self._paths, entries.values(), strict=True))
        self._constants = tuple(None if path else value for path, value in pairs)
        for path, value in pairs:
            if path:
                _register(self, path, value)

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._at(self._names.index(name))

    def _at(self, index: int) -> Any:
        path = self._paths[index]
        return operator.attrgetter(path)(self) if path else self._constants[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def keys(self) -> tuple[str, ...]:
        return self._names

    def values(self) -> list[Any]:
        return list(map(self._at, range(len(self))))

    def items(self) -> list[tuple[str, Any]]:
        return list(zip(self._names, self.values(), strict=True))

    def __repr__(self) -> str:
        return f"PerParameter({len(self)} entries)"


_TAKEN = frozenset(dir(PerParameter({})))


def _register(owner: nn.Module, path: str, value: nn.Parameter | nn.Module) -> None:
    *parents, last = path.split(".")
    for part in parents:
        if not hasattr(owner, part):
            owner.add_module(part, nn.Module())
        owner = getattr(owner, part)
    setattr(owner, last, value)


def _path(name: str) -> str:
    """A model may well have a layer called `keys` or `values`."""
    return ".".join(part + "_" * (part in _TAKEN) for part in name.split("."))


class Moment:
    """Evaluates options at one step, and each schedule only once."""

    def __init__(self, step: Tensor | None) -> None:
        self._step = step
        self._known: dict[int, Any] = {}

    def value(self, option: Any, name: str, domain: Domain) -> Any:
        """A number, a tensor, or a dict of them. A schedule gives tensors, which are always on."""
        if isinstance(option, PerParameter):
            return {
                key: self._outcome(self._call(entry), f"{name}[{key!r}]", domain.elementwise)
                if callable(entry)
                else entry
                for key, entry in option.items()
            }
        if not callable(option):
            return option
        found = self._call(option)
        if not is_mapping(found):
            return self._outcome(found, name, False)
        return {k: self._outcome(v, f"{name}[{k!r}]", domain.elementwise) for k, v in found.items()}

    def _call(self, schedule: Any) -> Any:
        if id(schedule) not in self._known:
            with binding.rewritten_under_transforms(), _Lookups():
                self._known[id(schedule)] = schedule(self._step)
        return self._known[id(schedule)]

    @staticmethod
    def _outcome(value: Any, name: str, shaped: bool) -> Tensor:
        if isinstance(value, numbers.Real):
            return _tensor(float(value))
        if not isinstance(value, Tensor):
            raise TypeError(
                f"The schedule of {name} must return a number or a tensor, "
                f"not {type(value).__name__}."
            )
        _check_tensor(value, f"What the schedule of {name} returns", shaped)
        return value


class _Lookups(TorchFunctionMode):
    """`table[step]` reads the step's value in Python, which no trace can hold: gather instead."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            basic = all(type(i) in (int, slice) or i is ... or _is_count(i) for i in index)
            if basic and (at := next((k for k, i in enumerate(index) if _is_count(i)), -1)) >= 0:
                axis = at - len(index) if any(i is ... for i in index[:at]) else at
                row = table.movedim(axis, 0)[index[at][None]][0]
                rest = index[:at] + index[at + 1 :]
                return self.__torch_function__(func, types, (row, rest))
        return func(*args, **(kwargs or {}))


def _is_count(index: Any) -> bool:
    return isinstance(index, Tensor) and index.ndim == 0 and index.dtype == torch.int64
