"""Copies of Python objects that point elsewhere.

A module's hooks, lambdas and lists may reach its parameters. A private copy of the module needs
versions of them that reach the copy's tensors instead.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Container
from typing import Any

from diffparams._utils import objects, reachability


class Relinker:
    """Called with an object, returns a copy of it that reaches the replacements, if it needs one.

    Args:
        replaced: By the id of an object, what takes its place. The copies are added to it.
        affected: The ids of the objects that reach one of those. All others stay shared.
    """

    def __init__(self, replaced: dict[int, Any], affected: Container[int]) -> None:
        self._copies = replaced
        self._affected = affected

    def __call__(self, value: object) -> Any:
        key = id(value)
        if key not in self._copies:
            if key not in self._affected:
                return value
            self._copies[key] = self._copy(value)
        return self._copies[key]

    def _is_replaced(self, value: object) -> bool:
        return id(value) in self._copies or id(value) in self._affected

    def _copy(self, value: object) -> object:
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

        copy = self._copy_items(value)
        self._copies[id(value)] = copy
        if type(value) not in objects.CONTAINER_BASES:
            attributes = objects.attributes_of(value)
            objects.set_attributes(copy, {name: self(attributes[name]) for name in attributes})
        return copy

    def _copy_items(self, value: object) -> object:
        """Make an object of the same class, with its items if it has any, and no attributes."""
        cls = type(value)
        if isinstance(value, tuple | frozenset):
            return objects.made_of(cls, [self(item) for item in objects.contents(value)])
        if not isinstance(value, objects.CONTAINERS):
            return cls.__new__(cls)

        # A mutable container is noted before it is filled, as it may contain itself.
        copy = objects.emptied(value)
        self._copies[id(value)] = copy
        items = objects.contents(value)
        if isinstance(value, dict):
            objects.fill(copy, [(self(key), self(item)) for key, item in items])
        else:
            objects.fill(copy, [self(item) for item in items])
        return copy

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        old_cells = function.__closure__ or ()
        cells = []
        for cell in old_cells:
            if self._is_replaced(objects.cell_value(cell)):
                cells.append(types.CellType())
            else:
                # It stays shared, so that a `nonlocal` counter still counts.
                cells.append(cell)

        named = reachability.used_globals(function)
        replaced_names = [name for name in named if self._is_replaced(named[name])]
        namespace = function.__globals__
        if replaced_names:
            namespace = dict(namespace)

        # The function may reach itself, so it is noted before its cells and globals are filled.
        copy = types.FunctionType(
            function.__code__, namespace, function.__name__, closure=tuple(cells)
        )
        self._copies[id(function)] = copy
        for cell, old_cell in zip(cells, old_cells, strict=True):
            if cell is not old_cell:
                cell.cell_contents = self(old_cell.cell_contents)
        for name in replaced_names:
            namespace[name] = self(named[name])
        copy.__defaults__ = self(function.__defaults__)
        copy.__kwdefaults__ = self(function.__kwdefaults__)
        vars(copy).update(vars(function))
        return copy
