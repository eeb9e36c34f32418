"""Reduce Python values to a list of facts that is equal whenever code would act alike on them."""

from __future__ import annotations

import argparse
import array
import collections
import contextvars
import ctypes
import functools
import gc
import hashlib
import io
import logging
import mmap
import threading
import types
import weakref
from collections.abc import Collection, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diffparams._model.model import Model, spec_of, unformed
from diffparams._model.module_spec import ModuleSpec
from diffparams._model.take_apart import take_apart
from diffparams._torch import internals
from diffparams._utils import objects, random_state

_SCALARS = frozenset({type(None), bool, int, str, torch.dtype})
_C_ARRAY = ctypes.Array.__mro__[1]
_BUFFERS = (np.ndarray, bytearray, memoryview, array.array, mmap.mmap, _C_ARRAY)
_CACHED_FUNCTION = type(functools.lru_cache(len))
_DICT_VIEWS = (type(globals().keys()), type(globals().values()), type(globals().items()))
_MAPPINGS = (dict, types.MappingProxyType, collections.UserDict)
_CONTAINERS = (*objects.CONTAINERS, *_MAPPINGS)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_REMOTE = ("multiprocessing.managers", "multiprocessing.shared_memory", "sqlite3", "shelve")
_INCURIOUS_BASES = {"builtins", "abc", "typing", "tqdm.std", "torch.nn.modules.module"}
"""The Python modules whose classes read no attribute that a subclass adds."""
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_DEEPEST_COLLECTED = 12
_MOST_COLLECTED = 20_000
"""A trainer may hold a way to half of the process, little of which its loss will touch."""
_MOST_COLLECTED_ITEMS = 10_000
"""A longer container is taken for a data set, and is not entered just to collect objects."""


class Fingerprint:
    """Follows closures, containers and attributes. A function counts by its code, not identity.

    Classes and Python modules count by identity. Functions' globals are not followed.

    Args:
        names: The attributes of users' objects that matter, or None for all.
        only_collects: The facts will not be compared. Whatever is costly to read is then left out,
            and so are the insides of libraries' objects, such as queues and locks.

    Attributes:
        facts: What to compare with another fingerprint's.
        visited: Every object that was met, but for numbers, strings, tuples and `namespaces`.
        tensors: The tensors that were met. Their shapes are facts, and their values are not.
        namespaces: The classes and Python modules that were met.
        opaque: The objects that were met whose state lies where Python cannot look.
    """

    def __init__(self, names: Container[str] | None = None, *, only_collects: bool = False) -> None:
        self.facts: list[object] = []
        self.visited: list[object] = []
        self.tensors: list[Tensor] = []
        self.namespaces: list[type | types.ModuleType] = []
        self.opaque: list[object] = []
        self._names = names
        self._only_collects = only_collects
        self._depth = 0
        self._is_in_module = False
        self._labels: dict[int, int | str] = {}

    def add(self, value: Any) -> None:
        """Add the facts of `value` and of all that it holds."""
        cls = type(value)
        if cls in _SCALARS:
            self.facts += (cls, value)
        elif cls is float:
            self.facts.append(value.hex())
        elif issubclass(cls, (type, types.ModuleType)):
            self.facts.append(weakref.ref(value))
            self.namespaces.append(value)
        elif cls is tuple:
            self._add_items(value)
        elif id(value) in self._labels:
            self.facts += ("again", self._labels[id(value)])
        else:
            self._labels[id(value)] = len(self._labels)
            self.visited.append(value)
            if cls is types.FunctionType:
                self._add_function(value)
            elif isinstance(value, Tensor):
                self._add_tensor(value)
            elif not self._only_collects:
                self.add(cls)
                self._add_object(value)
            elif self._depth < _DEEPEST_COLLECTED and len(self.visited) < _MOST_COLLECTED:
                self._depth += 1
                self.add(cls)
                self._add_object(value)
                self._depth -= 1

    def add_module_spec(self, spec: ModuleSpec) -> None:
        """Add all of a module but its tensors."""
        self.facts.append(spec.layout)
        self.namespaces += spec.classes
        if spec.has_special_kinds:
            self.add_attributes(spec, {"kinds": tuple(spec.kinds)})
        if not spec.is_plain:
            self.add_attributes(spec, *(part.others for part in spec.parts))

    def add_attributes(self, spec: ModuleSpec, *tables: dict[str, object]) -> None:
        """Add attributes of a module, in which its tensors and submodules count by their place."""
        if self._is_in_module:
            # An inner module may lead back to the outer one, as a metric does through its trainer.
            self._add_tables(tables)
            return
        outer_labels = self._labels
        self._labels = {key: f"place {place}" for key, (place, _) in spec.originals.items()}
        self._is_in_module = True
        self._add_tables(tables)
        self._is_in_module = False
        self._labels = outer_labels

    def _add_tables(self, tables: Sequence[dict[str, object]]) -> None:
        for table in tables:
            for name, value in table.items():
                if name in ModuleSpec.HOOKS:
                    self._add_hooks(name, value)
                else:
                    self.add(value)

    def _add_hooks(self, name: str, hooks: Any) -> None:
        if "state_dict" not in name:
            # The keys come from a global counter.
            self._add_items(tuple(hooks.values()))

    def _add_items(self, items: Collection[object]) -> None:
        self.facts.append(len(items))
        for item in items:
            self.add(item)

    def _add_function(self, function: types.FunctionType) -> None:
        self.facts += (function.__code__, id(function.__globals__))
        cells = function.__closure__
        if cells is None and objects.is_library(function.__globals__.get("__name__")):
            return
        for cell in cells or ():
            self.add(objects.cell_value(cell))
        if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            self._add_items((function.__defaults__, function.__kwdefaults__, function.__dict__))

    def _add_tensor(self, tensor: Tensor) -> None:
        self.facts += (tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad)
        self.tensors.append(tensor)
        if tensor.__dict__:
            self._add_named(internals.users_attributes(tensor), self._names)

    def _add_object(self, value: object) -> None:
        cls: type = type(value)
        if isinstance(value, Model):
            bases, changes = unformed(value)
            self.add_module_spec(spec_of(value))
            self._add_items(bases)
            if changes:
                self.add(changes)
        elif isinstance(value, nn.Module):
            self._add_module(value)
        elif cls in objects.CONTAINERS:
            self._add_container(value)
        elif _has_only_attributes(cls):
            # The commonest objects skip the slow tests below, on every compiled call.
            self._add_instance_attributes(value)
        elif isinstance(value, _CONTAINERS):
            self._add_container(value)
        elif isinstance(value, _BUFFERS):
            self._add_buffer(value)
        elif isinstance(value, io.IOBase | logging.Logger):
            self.facts.append(value)
        else:
            held = _held_by_builtin(value)
            if held is not None:
                self._add_items(held)
            elif not isinstance(value, random_state.Generator | Iterator):
                # Where a generator or an iterator stands is no fact: code that moves it is refused.
                self._add_instance(value)

    def _add_module(self, module: nn.Module) -> None:
        """Add a module that is no argument, and so is read as any other object is."""
        is_users = not objects.is_library(type(module).__module__)
        if self._only_collects or (is_users and self._names is not None):
            self._add_module_attributes(module)
            return
        # This is the quicker way, where every attribute counts.
        spec, tensors = take_apart(module)
        self.add_module_spec(spec)
        self._add_items(tensors)
        # A trace makes constants of such a module's numbers.
        for index in spec.numbers:
            self.add(tensors[index].item())

    def _add_module_attributes(self, module: nn.Module) -> None:
        added = {}
        for name, value in vars(module).items():
            if name not in _MODULE_ATTRIBUTES:
                added[name] = value
            elif name not in ModuleSpec.HOOKS:
                self.add(value)
            elif value:
                self.facts.append(name)
                self._add_hooks(name, value)
        self._add_named(added, self._names_for(module))

    def _add_container(self, container: Any) -> None:
        if self._only_collects:
            self._collect_items(container)
        elif isinstance(container, _MAPPINGS):
            self._add_items(tuple(container.items()))
        elif isinstance(container, set) and all(type(item) is str for item in container):
            # A copy of a set may have another order, which for strings differs from run to run.
            self._add_items(sorted(container))
        else:
            self._add_items(tuple(container))
        if type(container) not in objects.CONTAINERS:
            self._add_instance_attributes(container)

    def _collect_items(self, container: object) -> None:
        """Visit the items past the methods of a subclass, which may load them lazily."""
        if not isinstance(container, objects.CONTAINERS):
            return
        if objects.container_base(container).__len__(container) > _MOST_COLLECTED_ITEMS:
            self.visited.pop()
        else:
            self._add_items(objects.contents(container))

    def _add_buffer(self, buffer: Any) -> None:
        if self._only_collects:
            return
        if isinstance(buffer, np.ndarray):
            self.facts += (buffer.shape, buffer.dtype)
            memory = buffer.tobytes()
        else:
            memory = bytes(memoryview(buffer))
        self.facts.append(hashlib.blake2b(memory).digest())

    def _add_instance(self, value: object) -> None:
        cls: type = type(value)
        is_library = objects.is_library(cls.__module__)
        if self._only_collects and is_library:
            return
        if _is_opaque(cls):
            self.opaque.append(value)
        if not objects.is_plain_instance(value):
            self.facts.append(value if isinstance(value, Hashable) else _Identity(value))
        if is_library and isinstance(value, Mapping):
            self._add_items(tuple(value.items()))
        else:
            self._add_instance_attributes(value)

    def _add_instance_attributes(self, value: object) -> None:
        self._add_named(objects.attributes_of(value), self._names_for(value))

    def _names_for(self, value: object) -> Container[str] | None:
        """Return the attributes of `value` that matter, or None if a library may read any."""
        if isinstance(value, _NAMESPACES):
            return self._names
        for base in type(value).__mro__:
            if base.__module__ not in _INCURIOUS_BASES and objects.is_library(base.__module__):
                return None
        return self._names

    def _add_named(self, attributes: dict[str, object], names: Container[str] | None) -> None:
        for name, attribute in attributes.items():
            if names is None or name in names or isinstance(attribute, Tensor):
                self.facts.append(name)
                self.add(attribute)


def _held_by_builtin(value: object) -> tuple[object, ...] | None:
    """Return the contents of a built-in object that holds others without attributes, or None."""
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinMethodType) and not objects.is_atom(value):
        return value.__name__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, _CACHED_FUNCTION):
        return _cached_results(value)
    if isinstance(value, _DICT_VIEWS):
        return tuple(value)
    if isinstance(value, weakref.ref):
        return (value(),)
    if isinstance(value, contextvars.ContextVar):
        return (value.get(None),)
    if isinstance(value, threading.local):
        return (vars(value),)
    return None


def _cached_results(function: object) -> tuple[object, ...]:
    """Return what an `lru_cache` holds, which only the garbage collector is shown."""
    entries: list[object] = []
    linked = []
    for referent in gc.get_referents(function):
        if type(referent) is dict and referent is not vars(function):
            entries += referent.items()
        elif not isinstance(referent, dict | type) and type(referent) is not object:
            linked.append(referent)
    # A cache with a limit keeps its results in a list whose order changes with every hit.
    return (*entries, *sorted(linked, key=id))


@functools.lru_cache(maxsize=1024)
def _has_only_attributes(cls: type) -> bool:
    """Return whether a class is a namespace, or an ordinary one that only the user has written."""
    if cls in _NAMESPACES:
        return True
    is_users = not any(objects.is_library(base.__module__) for base in cls.__mro__[:-1])
    is_in_python = cls.__dictoffset__ != 0 and cls.__new__ is object.__new__
    return is_users and is_in_python and not issubclass(cls, Iterator)


@functools.lru_cache(maxsize=1024)
def _is_opaque(cls: type) -> bool:
    """Return whether its objects live in another process, or in an unknown extension."""
    if any(base.__module__ in _REMOTE for base in cls.__mro__):
        return True
    if cls.__dictoffset__ or hasattr(cls, "__slots__") or "__call__" in vars(cls):
        return False
    return not (objects.is_library(cls.__module__) or cls.__module__.startswith("pybind"))


class _Identity:
    """Compares an unhashable object by identity, since its `==` may not return a bool."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
