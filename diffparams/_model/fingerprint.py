"""Reduce Python values to a list that is equal whenever code would behave alike on them."""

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
import types
import weakref
from collections.abc import Container, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffparams._model.model import Model, parts
from diffparams._model.module_spec import ModuleSpec
from diffparams._model.take_apart import take_apart
from diffparams._utils import generators, objects

_SCALARS = frozenset({type(None), bool, int, str, torch.dtype})
_BUFFERS: Any = (bytearray, memoryview, array.array, mmap.mmap, ctypes.Array.__base__)
_CACHED = type(functools.lru_cache(len))
_VIEWS: Any = tuple(map(type, ({}.keys(), {}.values(), {}.items())))
_REMOTE = ("multiprocessing.managers", "multiprocessing.shared_memory", "sqlite3", "shelve")
_BAGS = (types.SimpleNamespace, argparse.Namespace)


class Fingerprint:
    """Follows closures, containers and attributes; a function counts by its code, not identity.

    Classes and Python modules count by identity, and functions' globals are not followed.

    Args:
        names: The attributes of users' objects that matter, or None for all.

    Attributes:
        facts: What was found, to compare with another fingerprint's.
        tensors: The tensors that were met. Their shapes are facts; their values are not.
        scopes: The classes and Python modules that were met.
        streams: The iterators and random generators that were met, whose state is no fact.
        opaque: The objects that were met whose state lies where Python cannot look.
    """

    __slots__ = ("_names", "_seen", "facts", "opaque", "scopes", "streams", "tensors")

    def __init__(self, names: Container[str] | None = None) -> None:
        self.facts: list[Any] = []
        self.tensors: list[Tensor] = []
        self.scopes: list[Any] = []
        self.streams: list[Any] = []
        self.opaque: list[Any] = []
        self._names = names
        self._seen: dict[int, tuple[Any, Any]] = {}

    def add(self, value: Any) -> None:
        cls = type(value)
        if cls in _SCALARS:
            self.facts += (cls, value)
        elif cls is float:
            self.facts.append(value.hex())
        elif cls is types.ModuleType or isinstance(value, type):
            self.facts.append(weakref.ref(value))
            self.scopes.append(value)
        elif cls is tuple:
            self._add_items(value)
        elif id(value) in self._seen:
            self.facts += ("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = (len(self._seen), value)
            if cls is types.FunctionType:
                self._add_function(value)
            else:
                self._add_object(value)

    def add_module_spec(self, module_spec: ModuleSpec) -> None:
        self.facts.append(module_spec.layout)
        self.scopes += module_spec.classes
        if module_spec.has_marks:
            self.add_attributes(module_spec, {"marks": tuple(module_spec.marks)})
        if not module_spec.is_plain:
            self.add_attributes(module_spec, *(part.others for part in module_spec.parts))

    def add_attributes(self, module_spec: ModuleSpec, *tables: dict[str, Any]) -> None:
        """Attributes of a module, in which its own tensors and modules count by their place."""
        outer = self._seen
        self._seen = {key: (f"own {at}", v) for key, (at, v) in module_spec.originals.items()}
        for table in tables:
            for name, value in table.items():
                if name not in module_spec.HOOKS:
                    self.add(value)
                elif "state_dict" not in name:
                    # Hooks are keyed by a global counter.
                    self.add(tuple(value.values()))
        self._seen = outer

    def _add_items(self, items: Any) -> None:
        self.facts.append(len(items))
        for item in items:
            self.add(item)

    def _add_function(self, function: types.FunctionType) -> None:
        self.facts += (function.__code__, id(function.__globals__))
        if function.__closure__ is None and objects.is_library(
            function.__globals__.get("__name__")
        ):
            return
        for cell in function.__closure__ or ():
            self.add(objects.cell_value(cell))
        if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            self._add_items((function.__defaults__, function.__kwdefaults__, function.__dict__))

    def _add_object(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.facts += (value.shape, value.dtype, value.device, value.requires_grad)
            self.tensors.append(value)
            return
        self.add(type(value))
        if isinstance(value, Model | torch.nn.Module):
            module_spec, tensors = parts(value) if isinstance(value, Model) else take_apart(value)
            self.add_module_spec(module_spec)
            self._add_items(tensors)
            if module_spec.numbers and not isinstance(value, Model):
                # A trace makes constants of the numbers in a module that is not an argument.
                self._add_items([tensors[index].item() for index in module_spec.numbers])
        elif isinstance(value, dict | types.MappingProxyType | collections.UserDict):
            self._add_items(tuple(value.items()))
            self._add_attributes(value)
        elif isinstance(value, objects.CONTAINERS):
            # A copy of a set may have another order, which for strings differs from run to run.
            is_names = isinstance(value, set | frozenset) and all(type(x) is str for x in value)
            self._add_items(sorted(value) if is_names else value)
            self._add_attributes(value)
        elif isinstance(value, np.ndarray):
            self.facts += (value.shape, value.dtype, hashlib.blake2b(value.tobytes()).digest())
        elif isinstance(value, _BUFFERS):
            self.facts.append(hashlib.blake2b(bytes(memoryview(value))).digest())
        elif (inner := _wrapped(value)) is not None:
            self._add_items(inner)
        elif isinstance(value, io.IOBase | logging.Logger):
            self.facts.append(value)
        elif isinstance(value, (*generators.KINDS, Iterator)):
            self.streams.append(value)
        else:
            if _is_opaque(type(value)):  # type: ignore[arg-type]
                self.opaque.append(value)
            if not objects.is_plain_instance(value):
                self.facts.append(value if isinstance(value, Hashable) else _Identity(value))
            if isinstance(value, Mapping) and objects.is_library(type(value).__module__):
                self._add_items(tuple(value.items()))
            else:
                self._add_attributes(value)

    def _add_attributes(self, value: Any) -> None:
        names = self._names if _is_read_by_name(type(value)) else None  # type: ignore[arg-type]
        for name, part in objects.attributes_of(value).items():
            if names is None or name in names or isinstance(part, Tensor):
                self.facts.append(name)
                self.add(part)


def _wrapped(value: Any) -> tuple[Any, ...] | None:
    """The contents of the built-in objects that hold others without attributes."""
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
    if isinstance(value, _CACHED):
        # Only the garbage collector is shown the cached results, whose attributes may change.
        tables = (x for x in gc.get_referents(value) if type(x) is dict and x is not vars(value))
        linked = (x for x in gc.get_referents(value) if not isinstance(x, dict | type))
        held = [*(item for table in tables for item in table.values()), *linked]
        return tuple(x for x in held if type(x) is not object and not objects.is_atom(x))
    if isinstance(value, _VIEWS):
        return tuple(value)
    if isinstance(value, weakref.ref):
        return (value(),)
    if isinstance(value, contextvars.ContextVar):
        return (value.get(None),)
    return None


@functools.lru_cache(maxsize=1024)
def _is_read_by_name(cls: type) -> bool:
    """Whether only users' code reads the attributes of a class's objects."""
    inherited = {base.__module__ for base in cls.__mro__} - {
        "builtins",
        "abc",
        "typing",
        "tqdm.std",
    }
    return cls in _BAGS or not any(map(objects.is_library, inherited))


@functools.lru_cache(maxsize=1024)
def _is_opaque(cls: type) -> bool:
    """Whether its objects live in another process, or in an extension that we do not know."""
    if any(base.__module__ in _REMOTE for base in cls.__mro__):
        return True
    native = not (cls.__dictoffset__ or hasattr(cls, "__slots__") or "__call__" in vars(cls))
    return native and not (
        objects.is_library(cls.__module__) or cls.__module__.startswith("pybind")
    )


class _Identity:
    """Compares an unhashable object by identity: its `==` may not return a bool."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
