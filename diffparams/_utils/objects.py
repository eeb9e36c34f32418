"""What ordinary Python objects are made of, and copies of them that point elsewhere.

A module's hooks, lambdas and lists may reach its own parameters. A private copy of the module needs
versions of them that reach the copy's tensors instead.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import enum
import functools
import operator
import sys
import types
import weakref
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch

CONTAINERS = (list, tuple, set, collections.deque, dict)
EMPTY_CELL = object()
_BASES = (collections.OrderedDict, collections.defaultdict, frozenset, *CONTAINERS)

_ATOMS = (
    *(type(None), bool, int, float, complex, str, bytes, range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_IMMUTABLE_TYPE = 1 << 8
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "optree", "sympy", "tqdm", "diffparams"}


@functools.lru_cache(maxsize=4096)
def is_library(module_name: str | None) -> bool:
    """Whether a Python module is one whose globals and classes users do not change."""
    package = (module_name or "").partition(".")[0]
    return package in _LIBRARIES or package.startswith("namedtuple_")


def is_atom(value: Any) -> bool:
    """Whether `value` is immutable, hashable and reaches nothing of the user's."""
    if isinstance(value, _ATOMS):
        return True
    if type(value) in (tuple, torch.Size, frozenset):
        return all(map(is_atom, value))
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | type | None)
    return (
        isinstance(value, types.FunctionType)
        and value.__closure__ is None
        and is_library(value.__globals__.get("__name__"))
    )


def is_plain_instance(value: Any) -> bool:
    """Whether an object's attributes are all there is to it."""
    cls = type(value)
    # Built-in types that cannot be instantiated also show `object.__new__`.
    written_in_python = cls.__new__ is object.__new__ and not cls.__flags__ & _IMMUTABLE_TYPE
    return written_in_python or isinstance(value, types.SimpleNamespace)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Every global and attribute that `code` may name, directly or in a string."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_in(constant)
        elif isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, tuple | frozenset):
            names.update(item for item in constant if isinstance(item, str))
    return frozenset(names)


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[Any]:
    written = (base for base in cls.__mro__ if "__slots__" in vars(base))
    members = (member for base in written for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object keeps in its `__dict__` and its slots, read past its `__getattr__`."""
    found: dict[str, Any] = {}
    if type(value).__dictoffset__ and vars(value) is not value:
        found.update(vars(value))
    cls: Any = type(value)
    for slot in _slots(cls) if hasattr(cls, "__slots__") else ():
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    return found


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    """The inverse of `attributes_of`, past any `__setattr__`."""
    cls: Any = type(value)
    slots = {slot.__name__: slot for slot in _slots(cls)}
    for name, part in attributes.items():
        if name in slots:
            slots[name].__set__(value, part)
        else:
            vars(value)[name] = part


def _base(container: Any) -> Any:
    return next(base for base in _BASES if isinstance(container, base))


def made_of(cls: Any, items: Iterable[Any]) -> Any:
    """A tuple or a frozenset of any class, made without that class's own constructor."""
    if cls.__flags__ & _IMMUTABLE_TYPE or hasattr(cls, "n_sequence_fields"):
        return cls(items)
    return (tuple if issubclass(cls, tuple) else frozenset).__new__(cls, items)


def emptied(container: Any) -> Any:
    """A mutable container of the same class, with no items and no attributes.

    Neither this nor `fill` runs a method of a subclass, which may forbid or alter a change.
    """
    base = _base(container)
    new = base.__new__(type(container))
    if base is collections.deque:
        base.__init__(new, (), container.maxlen)
    elif base is collections.defaultdict:
        base.__init__(new, container.default_factory)
    if type(container).__dictoffset__ and vars(container) is container:
        object.__setattr__(new, "__dict__", new)
    return new


def fill(container: Any, items: Iterable[Any]) -> None:
    """Add `items`, which for a dict are pairs."""
    base = _base(container)
    if issubclass(base, dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


def cell_value(cell: types.CellType) -> Any:
    """The content of a closure cell, or `EMPTY_CELL` before its variable is assigned."""
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY_CELL


def used_globals(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function of the user's may name."""
    scope = function.__globals__
    if is_library(scope.get("__name__")):
        return {}
    return {name: scope[name] for name in names_in(function.__code__) if name in scope}


def _with_methods(cls: type, names: frozenset[str]) -> frozenset[str]:
    """`names`, plus whatever the methods and properties of those names go on to name."""
    members = (getattr(cls, name, None) for name in names | {"__call__"})
    functions: Iterator[Any] = (getattr(member, "fget", member) for member in members)
    more = names.union(*(names_in(f.__code__) for f in functions if hasattr(f, "__code__")))
    return names if more == names else _with_methods(cls, more)


_Names = frozenset[str] | None
_HOLDERS = (
    *(types.SimpleNamespace, argparse.Namespace),
    *(collections.UserDict, collections.UserList, collections.ChainMap),
)


def _references(value: Any, names: _Names) -> tuple[Iterable[Any], _Names]:
    """What code can reach through `value`, if it uses only attributes in `names` (None: any)."""
    if isinstance(value, types.MappingProxyType):
        return value.values(), names
    if isinstance(value, _BASES):
        items = value.values() if names is not None and isinstance(value, dict) else items_of(value)
        return [*items, *attributes_of(value).values()], names
    if isinstance(value, types.FunctionType):
        cells = map(cell_value, value.__closure__ or ())
        parts = [*cells, value.__defaults__, value.__kwdefaults__, *used_globals(value).values()]
        return parts, names_in(value.__code__) | (names or frozenset())
    if isinstance(value, types.MethodType):
        code = getattr(value.__func__, "__code__", None)
        return (value.__self__, value.__func__), code and names_in(code)
    if isinstance(value, types.BuiltinMethodType):
        return (value.__self__,) * isinstance(value.__self__, torch.Tensor), names
    if isinstance(value, functools.partial):
        return (value.func, value.args, value.keywords), None
    if isinstance(value, weakref.ref):
        return (value(),), names
    from_stdlib = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if is_plain_instance(value) and (not from_stdlib or isinstance(value, _HOLDERS)):
        attributes = attributes_of(value)
        if names is None or isinstance(value, (torch.nn.Module, *_HOLDERS[2:])):
            return attributes.values(), None
        # A recorder whose hook never touches its `self.model` must stay the user's own object.
        names = _with_methods(type(value), names)
        return [part for name, part in attributes.items() if name in names], names
    return (), names


def reaching(roots: Iterable[Any], targets: Container[int]) -> dict[int, Any]:
    """By id, the objects under `roots` from which an object with an id in `targets` is reached."""
    holders: dict[int, list[Any]] = collections.defaultdict(list)
    pending: list[tuple[Any, _Names]] = [(root, None) for root in roots]
    seen: set[int] = set()
    while pending:
        value, names = pending.pop()
        if id(value) in seen or id(value) in targets:
            continue
        seen.add(id(value))
        parts, names = _references(value, names)
        for part in parts:
            if not is_atom(part):
                holders[id(part)].append(value)
                pending.append((part, names))

    found: dict[int, Any] = {}
    frontier = [key for key in holders if key in targets]
    while frontier:
        for holder in holders.get(frontier.pop(), ()):
            if id(holder) not in found:
                found[id(holder)] = holder
                frontier.append(id(holder))
    return found


def reachable(roots: Iterable[Any], limit: int = 100_000) -> Iterator[Any]:
    """Up to `limit` objects under `roots`, nearest first. Modules are not looked into."""
    pending, seen = collections.deque(roots), dict[int, Any]()
    while pending and len(seen) < limit:
        value = pending.popleft()
        if id(value) not in seen and not is_atom(value):
            seen[id(value)] = value
            yield value
            if isinstance(value, types.BuiltinMethodType):
                pending.append(value.__self__)
            elif not isinstance(value, torch.nn.Module):
                pending.extend(islice(_references(value, None)[0], limit))


def items_of(container: Any) -> Iterable[Any]:
    """What a built-in container holds, with a dict's keys."""
    return [*container, *container.values()] if isinstance(container, dict) else container


def nested(value: Any, seen: set[int]) -> Iterator[Any]:
    """`value` and all that its built-in containers hold, but for atoms and the ids in `seen`."""
    if is_atom(value) or id(value) in seen:
        return
    seen.add(id(value))
    yield value
    if isinstance(value, CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nested(item, seen)


class Relinker:
    """Copies the objects whose ids are in `affected`, with `replaced` (by id) swapped in."""

    def __init__(self, replaced: dict[int, Any], affected: Container[int]) -> None:
        self._copies = replaced
        self._affected = affected

    def __call__(self, value: Any) -> Any:
        key = id(value)
        if key not in self._copies:
            if key not in self._affected:
                return value
            self._copies[key] = self._copy(value)
        return self._copies[key]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, types.MappingProxyType):
            return types.MappingProxyType({self(key): self(item) for key, item in value.items()})
        if isinstance(value, types.BuiltinMethodType):
            return getattr(self(value.__self__), value.__name__)
        if isinstance(value, types.MethodType):
            return types.MethodType(self(value.__func__), self(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(self(value.func), *self(value.args), **self(value.keywords))
        if isinstance(value, weakref.ref):
            return weakref.ref(self(value()))
        if isinstance(value, types.FunctionType):
            return self._copy_function(value)
        # A mutable object is noted before it is filled, as it may contain itself.
        if isinstance(value, tuple | frozenset):
            new = made_of(type(value), [*map(self, _base(value).__iter__(value))])
        elif isinstance(value, dict):
            new, base = emptied(value), _base(value)
            self._copies[id(value)] = new
            fill(new, [(self(key), self(item)) for key, item in base.items(value)])
        elif isinstance(value, CONTAINERS):
            new = self._copies[id(value)] = emptied(value)
            fill(new, map(self, _base(value).__iter__(value)))
        else:
            cls: Any = type(value)
            new = cls.__new__(cls)
        self._copies[id(value)] = new
        if type(value) not in _BASES:
            set_attributes(new, {name: self(part) for name, part in attributes_of(value).items()})
        return new

    def _moves(self, value: Any) -> bool:
        return id(value) in self._copies or id(value) in self._affected

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        # Other cells stay shared, so that a `nonlocal` counter still counts.
        old_cells = function.__closure__ or ()
        cells = tuple(types.CellType() if self._moves(cell_value(c)) else c for c in old_cells)
        moved = {name: v for name, v in used_globals(function).items() if self._moves(v)}
        scope = dict(function.__globals__) if moved else function.__globals__
        new = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
        self._copies[id(function)] = new
        for cell, old in zip(cells, old_cells, strict=True):
            if cell is not old:
                cell.cell_contents = self(old.cell_contents)
        scope.update({name: self(value) for name, value in moved.items()})
        new.__defaults__ = self(function.__defaults__)
        new.__kwdefaults__ = self(function.__kwdefaults__)
        vars(new).update(vars(function))
        return new


class Snapshot:
    """What some dicts, lists and sets hold now, for a check that takes microseconds."""

    def __init__(self, containers: Sequence[Any]) -> None:
        self._empty = [container for container in containers if not container]
        self._views = [container for container in containers if container]
        self._views += [table.values() for table in self._views if isinstance(table, dict)]
        self._items = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        items = list(chain.from_iterable(self._views))
        alike = len(items) == len(self._items) and all(map(operator.is_, items, self._items))
        return alike and not any(self._empty)
