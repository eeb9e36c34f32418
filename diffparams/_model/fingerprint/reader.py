"""Work out which Python state a function can read beyond its arguments, and fingerprint that."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType, ModuleType

from torch import nn

from diffparams._model.fingerprint.facts import Fingerprint
from diffparams._model.module_spec import ModuleSpec
from diffparams._utils import bytecode, objects, reachability
from diffparams._utils.recording import Globals, Recording

MISSING = object()
"""Stands for the value of a variable that does not exist."""

_REFLECTION = {"vars", "__dict__", "getattr", "asdict", "astuple", "attrgetter", "copy", "deepcopy"}
"""Code that has one of these names may read attributes that it does not name."""
_UNWATCHABLE = {"eval", "exec", "globals", "input"}
"""The built-ins through which code may read anything."""
_CALLED_UNNAMED = {"__call__", "forward"}
_MOST_SEARCHED = 1000
"""How many objects `predict` looks through for functions of installed packages."""


class StateReader:
    """Watches the globals and attributes that the user's code names.

    Looking only at those keeps a fingerprint short, and keeps a step counter or a log that sits
    beside them from forcing a new trace. The reader learns of the code in one of two ways: from a
    `recording` of a run, after which `settle` is called, or with no run from `predict`.

    Every method takes the same `roots`: the functions, objects and ModuleSpecs that the code gets.

    Attributes:
        variables: The namespace of each watched variable, by the id of its owner and its name.
        owners: The watched classes and Python modules, by id.
        blind_spot: Why a change could go unseen, if one could.
        ignores_values: Have fingerprints tell only which code would run. It is set for a function
            that changes its state in every call, whose verdict would otherwise never be reused.
    """

    def __init__(self) -> None:
        self.recording = Recording()
        self.variables: dict[tuple[int, str], Mapping[str, object]] = {}
        self.owners: dict[int, type | ModuleType] = {}
        self.blind_spot: str | None = None
        self.ignores_values = False
        self._names = set(_CALLED_UNNAMED)
        self._reflects = False
        self._matches_classes = False

    def settle(self, roots: Sequence[object]) -> None:
        """Watch what the recorded code names."""
        for code, namespace in self.recording.users_code():
            self._watch_names(code)
            self._watch_globals(code, namespace)
        for name in self.recording.variables:
            self.variables[id(os.environ), name] = os.environ
        self.recording.ran.clear()

        size = None
        while size != self._size():
            size = self._size()
            state = self._read(roots)
            for owner in _distinct(state.namespaces):
                self._watch_namespace(owner)
        if state.opaque:
            self.blind_spot = f"it reads a {type(state.opaque[0]).__name__}, whose state is hidden."

    def predict(self, roots: Sequence[object]) -> Fingerprint:
        """Watch what any function under `roots` names, and return the objects that this reaches.

        The facts of the result are not for comparing.
        """
        for value in reachability.reachable(roots, _MOST_SEARCHED):
            if isinstance(value, FunctionType):
                self._watch_function(value, with_globals=True)

        size = None
        while size != self._size():
            size = self._size()
            state = self._read(roots, only_collects=True)
            for namespace in _distinct(state.namespaces):
                # With no run to go by, an installed package would lead on through all of its code.
                if not _is_installed(namespace) or _is_module_class(namespace):
                    self._watch_namespace(namespace)
            for value in state.visited:
                if isinstance(value, FunctionType):
                    is_installed = objects.is_installed(value.__code__.co_filename)
                    self._watch_function(value, with_globals=not is_installed)
        return state

    def fingerprint(self, roots: Sequence[object]) -> Fingerprint:
        """Read the present state of `roots` and of all that is watched."""
        state = self._read(roots)
        if self.ignores_values:
            functions = [value for value in state.visited if isinstance(value, FunctionType)]
            state.facts = [function.__code__ for function in functions]
        return state

    def _read(self, roots: Sequence[object], *, only_collects: bool = False) -> Fingerprint:
        names = None if self._reflects else self._names
        state = Fingerprint(names, only_collects=only_collects)
        for root in roots:
            if type(root) is ModuleSpec:
                state.add_module_spec(root)
            else:
                state.add(root)
        for (_, name), namespace in self.variables.items():
            state.add(namespace.get(name, MISSING))
        # A new member may hide an inherited one, or replace the default of a `getattr`.
        for owner in self.owners.values():
            state.facts.append(len(vars(owner)))
        return state

    def _size(self) -> int:
        return len(self.variables) + len(self._names)

    def _watch_function(self, function: FunctionType, *, with_globals: bool) -> None:
        if objects.is_library(function.__globals__.get("__name__")):
            return
        self._watch_names(function.__code__)
        if with_globals:
            for code in bytecode.with_nested(function.__code__):
                self._watch_globals(code, function.__globals__)

    def _watch_names(self, code: CodeType) -> None:
        names = bytecode.names_in(code)
        self._names |= names
        if not names.isdisjoint(_REFLECTION):
            self._reflects = True
        if bytecode.matches_classes(code):
            self._matches_classes = True

    def _watch_globals(self, code: CodeType, namespace: Globals) -> None:
        is_installed = objects.is_installed(code.co_filename)
        for name in bytecode.loaded_globals(code):
            self.variables[id(namespace), name] = namespace
            if name in _UNWATCHABLE and name not in namespace and not is_installed:
                self.blind_spot = f"it calls {name}(), which may read anything."
        for written in bytecode.imported_modules(code):
            # An import that cannot be resolved fails when it is reached, if it ever is.
            with contextlib.suppress(ImportError):
                self._watch_import(
                    importlib.util.resolve_name(written, namespace.get("__package__"))
                )

    def _watch_import(self, module_name: str) -> None:
        if objects.is_library(module_name):
            return
        package = module_name.partition(".")[0]
        for name in (package, module_name):
            self.variables[id(sys.modules), name] = sys.modules

    def _watch_namespace(self, namespace: type | ModuleType) -> None:
        if isinstance(namespace, ModuleType):
            if not objects.is_library(namespace.__name__):
                self._watch_members(namespace)
            return
        for base in (*namespace.__mro__, *type(namespace).__mro__):
            if not objects.is_library(base.__module__):
                self._watch_members(base)

    def _watch_members(self, owner: type | ModuleType) -> None:
        self.owners[id(owner)] = owner
        members = vars(owner)
        if self._matches_classes:
            # A `case` with positional patterns reads these attributes without naming them.
            self._names.update(members.get("__match_args__", ()))

        watches_all_data = self._reflects and not _is_installed(owner)
        for name, member in members.items():
            if name.startswith(("__", "_abc_")) and name != "__call__":
                continue
            is_data = not (callable(member) or hasattr(type(member), "__get__"))
            if name in self._names or (watches_all_data and is_data):
                self.variables[id(owner), name] = members


def _distinct(namespaces: list[type | ModuleType]) -> list[type | ModuleType]:
    return list({id(namespace): namespace for namespace in namespaces}.values())


def _is_installed(namespace: type | ModuleType) -> bool:
    if isinstance(namespace, type):
        home = sys.modules.get(namespace.__module__)
    else:
        home = namespace
    return home is not None and objects.is_installed(str(vars(home).get("__file__")))


def _is_module_class(namespace: type | ModuleType) -> bool:
    return isinstance(namespace, type) and issubclass(namespace, nn.Module)
