"""Which objects some code can reach, through closures, globals, containers and attributes."""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from diffparams._utils import bytecode, objects

_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_WRAPPED_CONTAINERS = (collections.UserDict, collections.UserList, collections.ChainMap)
_STRAIGHT_MODULES = ("torch", "torch.nn.functional", "math")

AttributeNames = frozenset[str] | None
"""The attributes that the code on the way to an object may use. None stands for any."""


class _References(NamedTuple):
    """The objects that one object refers to, and the attributes that code may use of those."""

    values: Iterable[object]
    names: AttributeNames


def used_globals(function: types.FunctionType) -> dict[str, object]:
    """Return the globals that a function of the user's may name."""
    namespace = function.__globals__
    if objects.is_library(namespace.get("__name__")):
        return {}
    names = bytecode.names_in(function.__code__)
    return {name: namespace[name] for name in names if name in namespace}


def _with_methods(cls: type, names: frozenset[str]) -> frozenset[str]:
    """Return `names`, and whatever the methods and properties of those names go on to name."""
    extended = names
    for name in names | {"__call__"}:
        member = getattr(cls, name, None)
        function = getattr(member, "fget", member)
        code = getattr(function, "__code__", None)
        if code is not None:
            extended |= bytecode.names_in(code)
    if extended == names:
        return names
    return _with_methods(cls, extended)


def _references(value: object, names: AttributeNames) -> _References:
    """Return what code can reach through `value` if it uses only the attributes in `names`."""
    if isinstance(value, types.MappingProxyType):
        return _References(value.values(), names)
    if isinstance(value, objects.CONTAINER_BASES):
        items = objects.items_of(value)
        if names is not None and isinstance(value, dict):
            items = value.values()
        return _References([*items, *objects.attributes_of(value).values()], names)
    if isinstance(value, weakref.ref):
        return _References([value()], names)
    if isinstance(value, functools.partial):
        return _References([value.func, value.args, value.keywords], None)
    if isinstance(value, types.FunctionType | types.MethodType | types.BuiltinMethodType):
        return _references_of_function(value, names)
    return _references_of_instance(value, names)


def _references_of_function(
    function: types.FunctionType | types.MethodType | types.BuiltinMethodType, names: AttributeNames
) -> _References:
    if isinstance(function, types.FunctionType):
        values = [objects.cell_value(cell) for cell in function.__closure__ or ()]
        values += [function.__defaults__, function.__kwdefaults__]
        values += used_globals(function).values()
        return _References(values, bytecode.names_in(function.__code__).union(names or ()))
    if isinstance(function, types.MethodType):
        code = getattr(function.__func__, "__code__", None)
        method_names = None if code is None else bytecode.names_in(code)
        return _References([function.__self__, function.__func__], method_names)
    if isinstance(function.__self__, torch.Tensor):
        return _References([function.__self__], names)
    return _References([], names)


def _references_of_instance(value: object, names: AttributeNames) -> _References:
    package = type(value).__module__.partition(".")[0]
    only_holds = isinstance(value, _NAMESPACES + _WRAPPED_CONTAINERS)
    is_machinery = package in sys.stdlib_module_names and not only_holds
    if is_machinery or not objects.is_plain_instance(value):
        return _References([], names)

    attributes = objects.attributes_of(value)
    if names is None or isinstance(value, (torch.nn.Module, *_WRAPPED_CONTAINERS)):
        return _References(attributes.values(), None)
    # A recorder whose hook never touches its `self.model` must stay the user's object.
    names = _with_methods(type(value), names)
    return _References([attributes[name] for name in attributes if name in names], names)


def reaching(roots: Iterable[object], targets: Container[int]) -> dict[int, Any]:
    """Return, by id, the objects under `roots` that lead to one whose id is in `targets`."""
    holders = _holders(roots, targets)
    leading: dict[int, object] = {}
    frontier = [key for key in holders if key in targets]
    while frontier:
        for holder in holders.get(frontier.pop(), ()):
            if id(holder) not in leading:
                leading[id(holder)] = holder
                frontier.append(id(holder))
    return leading


def _holders(roots: Iterable[object], ends: Container[int]) -> dict[int, list[object]]:
    """Map the id of each object under `roots` to those that refer to it. Stop at `ends`."""
    holders: dict[int, list[object]] = collections.defaultdict(list)
    pending: list[tuple[object, AttributeNames]] = [(root, None) for root in roots]
    seen: set[int] = set()
    while pending:
        holder, names = pending.pop()
        if id(holder) in seen or id(holder) in ends:
            continue
        seen.add(id(holder))
        references = _references(holder, names)
        for value in references.values:
            if not objects.is_atom(value):
                holders[id(value)].append(holder)
                pending.append((value, references.names))
    return holders


def reachable(roots: Iterable[object], limit: int = 100_000) -> Iterator[Any]:
    """Yield up to `limit` objects under `roots`, nearest first. Modules are not looked into."""
    pending = collections.deque(roots)
    seen: dict[int, object] = {}
    while pending and len(seen) < limit:
        value = pending.popleft()
        if value is None or id(value) in seen or objects.is_atom(value):
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, types.BuiltinMethodType):
            pending.append(value.__self__)
        elif not isinstance(value, (torch.nn.Module, types.ModuleType)):
            pending.extend(itertools.islice(_references(value, None).values, limit))


def repeats_its_ops(value: object, depth: int = 4) -> bool:
    """Return whether `value` is data, or a function that calls the same ops each time it runs.

    That holds for code without a branch that can reach only data, torch and, to the given `depth`,
    more such code.
    """
    if isinstance(value, types.ModuleType):
        return value.__name__ in _STRAIGHT_MODULES
    if not isinstance(value, types.FunctionType):
        return isinstance(value, torch.Tensor | int | float | None)
    if depth == 0 or not bytecode.is_straight(value.__code__):
        return False

    names = bytecode.loaded_globals(value.__code__)
    if not all(name in value.__globals__ for name in names):
        return False
    reached = [value.__globals__[name] for name in names]
    reached += [objects.cell_value(cell) for cell in value.__closure__ or ()]
    reached += value.__defaults__ or ()
    reached += (value.__kwdefaults__ or {}).values()
    return all(repeats_its_ops(item, depth - 1) for item in reached)
