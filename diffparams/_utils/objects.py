"""What ordinary Python objects are made of: items, attributes and closure cells."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import operator
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch

CONTAINERS = (list, tuple, set, collections.deque, dict)
CONTAINER_BASES = (collections.OrderedDict, collections.defaultdict, frozenset, *CONTAINERS)
"""The built-in classes that keep items, each before the classes that it derives from."""
EMPTY_CELL = object()

_PYTHON_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum)
_ATOMS = (*_PYTHON_ATOMS, torch.dtype, torch.device, torch.layout, torch.memory_format)
_IMMUTABLE_TYPE = 1 << 8
"""The bit of `__flags__` that marks a class written in C."""
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "optree", "sympy", "tqdm", "diffparams"}


@functools.lru_cache(maxsize=4096)
def is_library(module_name: object) -> bool:
    """Return whether a Python module is one whose globals and classes users do not change."""
    if not isinstance(module_name, str):
        # The class of a Cython function has a descriptor as its `__module__`.
        return False
    package = module_name.partition(".")[0]
    return package in _LIBRARIES or package.startswith("namedtuple_")


def is_installed(filename: str) -> bool:
    """Return whether a source file belongs to an installed package, and not to the user."""
    return "-packages" in filename


def is_atom(value: object) -> bool:
    """Return whether `value` is immutable, hashable and reaches nothing of the user's."""
    if isinstance(value, _ATOMS):
        return True
    if isinstance(value, (tuple, frozenset)):
        return type(value) in (tuple, torch.Size, frozenset) and all(map(is_atom, value))
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | type | None)
    if isinstance(value, types.FunctionType):
        return value.__closure__ is None and is_library(value.__globals__.get("__name__"))
    return False


def is_plain_instance(value: object) -> bool:
    """Return whether an object's attributes are all there is to it."""
    if isinstance(value, types.SimpleNamespace):
        return True
    cls = type(value)
    # Built-in types that cannot be instantiated also show `object.__new__`.
    return cls.__new__ is object.__new__ and not cls.__flags__ & _IMMUTABLE_TYPE


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    slots = {}
    for base in cls.__mro__:
        if "__slots__" not in vars(base):
            continue
        for member in vars(base).values():
            if isinstance(member, types.MemberDescriptorType):
                slots[member.__name__] = member
    return slots


def _slots_of(value: object) -> dict[str, types.MemberDescriptorType]:
    cls: type = type(value)
    # Asking first keeps most classes out of the cache, which would keep them alive.
    return _slots(cls) if hasattr(cls, "__slots__") else {}


def attributes_of(value: object) -> dict[str, Any]:
    """Return what an object keeps in its `__dict__` and its slots, past its `__getattr__`."""
    attributes = {}
    if type(value).__dictoffset__ and vars(value) is not value:
        attributes.update(vars(value))
    for name, slot in _slots_of(value).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


def set_attributes(value: object, attributes: dict[str, Any]) -> None:
    """Put `attributes` where `attributes_of` reads them, past any `__setattr__`."""
    slots = _slots_of(value)
    for name, attribute in attributes.items():
        if name in slots:
            slots[name].__set__(value, attribute)
        else:
            vars(value)[name] = attribute


def container_base(container: object) -> Any:
    """Return the built-in class that keeps the items of `container`."""
    return next(base for base in CONTAINER_BASES if isinstance(container, base))


def made_of(cls: type, items: Iterable[object]) -> Any:
    """Make a tuple or a frozenset of the class `cls`, without a subclass's constructor."""
    if cls.__flags__ & _IMMUTABLE_TYPE or hasattr(cls, "n_sequence_fields"):
        return cls(items)
    if issubclass(cls, tuple):
        return tuple.__new__(cls, items)
    assert issubclass(cls, frozenset)
    return frozenset.__new__(cls, items)


def emptied(container: object) -> Any:
    """Make a mutable container of the same class, with no items and no attributes.

    Neither this nor `fill` runs a method of a subclass, which may forbid or alter a change.
    """
    base = container_base(container)
    empty = base.__new__(type(container))
    if isinstance(container, collections.deque):
        base.__init__(empty, (), container.maxlen)
    elif isinstance(container, collections.defaultdict):
        base.__init__(empty, container.default_factory)
    if type(container).__dictoffset__ and vars(container) is container:
        object.__setattr__(empty, "__dict__", empty)
    return empty


def contents(container: object) -> list[Any]:
    """Return the items of a container as `fill` takes them: a dict's are pairs."""
    base = container_base(container)
    if issubclass(base, dict):
        return list(base.items(container))
    return list(base.__iter__(container))


def fill(container: object, items: Iterable[Any]) -> None:
    """Add `items` to a mutable container. For a dict they are pairs."""
    base = container_base(container)
    if issubclass(base, dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    elif isinstance(container, set):
        set.update(container, items)
    else:
        base.extend(container, items)


def items_of(container: Iterable[Any]) -> Iterable[Any]:
    """Return all that a built-in container holds, with a dict's keys."""
    if isinstance(container, dict):
        return [*container, *container.values()]
    return container


def nested(value: object, seen: set[int]) -> Iterator[Any]:
    """Yield `value` and all that its built-in containers hold, but no atoms or ids in `seen`."""
    if is_atom(value) or id(value) in seen:
        return
    seen.add(id(value))
    yield value
    if isinstance(value, CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from nested(item, seen)


def cell_value(cell: types.CellType) -> object:
    """Return the content of a closure cell, or `EMPTY_CELL` before its variable is assigned."""
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY_CELL


class Snapshot:
    """What some dicts, lists and sets hold now, for a check that takes microseconds."""

    def __init__(self, containers: Sequence[Collection[object]]) -> None:
        self._empty = [container for container in containers if not container]
        filled = [container for container in containers if container]
        values = [table.values() for table in filled if isinstance(table, dict)]
        self._views = [*filled, *values]
        self._items = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        """Return whether the containers hold the very same objects as they did."""
        items = list(chain.from_iterable(self._views))
        if len(items) != len(self._items) or any(self._empty):
            return False
        return all(map(operator.is_, items, self._items))
