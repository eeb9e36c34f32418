"""Which Python state a trace depended on, beyond the function's arguments."""

from __future__ import annotations

import dis
import os
import pickle
import random
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from diffparams._model.fingerprint import Fingerprint
from diffparams._model.module_spec import ModuleSpec
from diffparams._utils import objects
from diffparams._utils.recording import Recording

_REFLECTION = {"vars", "__dict__", "getattr", "asdict", "astuple", "attrgetter", "copy", "deepcopy"}
_UNWATCHABLE = {"eval", "exec", "globals", "input"}
"""The built-ins through which code reads what it does not name."""
_MISSING = object()


class Reads:
    """The globals and attributes named by the user's code that ran during a trace.

    Looking only at those keeps the check short, and keeps a step counter or a log that sits beside
    them from forcing a new trace.

    Attributes:
        blind: Why a change could go unseen, if one could.
    """

    def __init__(self) -> None:
        self.recording = Recording()
        self.blind: RuntimeError | None = None
        self._names: set[str] = {"__call__"}
        self._watched: dict[tuple[int, str], Mapping[str, Any]] = {}
        self._classes: dict[int, Mapping[str, Any]] = {}
        self._filter: set[str] | None = self._names

    def settle(self, roots: Sequence[Any]) -> None:
        """After recording, work out what to watch for a function that can reach `roots`."""
        self._names |= self.recording.names()
        for code, scope in self.recording.users_code():
            self._watch_globals(code, scope)
        self._watched |= {(id(os.environ), name): os.environ for name in self.recording.variables}
        self.recording.ran.clear()
        if self._names & _REFLECTION:
            self._filter = None
        before = -1
        while len(self._watched) > before:
            before, state = len(self._watched), self.fingerprint(roots)
            for owner in state.scopes:
                self._watch_members(owner)
        for value in state.opaque:
            self.blind = RuntimeError(f"it reads a {type(value).__name__}, whose state is hidden.")

    def _watch_globals(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        for op in dis.get_instructions(code):
            if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._watched[id(scope), op.argval] = scope
                written = "-packages" not in code.co_filename
                if written and op.argval in _UNWATCHABLE and op.argval not in scope:
                    self.blind = RuntimeError(f"it calls {op.argval}(), which may read anything.")
            elif op.opname == "IMPORT_NAME" and not objects.is_library(op.argval):
                self._watched[id(sys.modules), op.argval] = sys.modules

    def _watch_members(self, owner: Any) -> None:
        is_class = isinstance(owner, type)
        for base in (*owner.__mro__, *type(owner).__mro__) if is_class else (owner,):
            if objects.is_library(base.__module__ if is_class else base.__name__):
                continue
            # A new member may hide an inherited one, or replace the default of a `getattr`.
            self._classes[id(base)] = members = vars(base)
            written = "-packages" not in str(_home(base))
            for name, member in members.items():
                is_data = not (callable(member) or hasattr(type(member), "__get__"))
                computed = self._filter is None and written and is_data
                named = name in self._names or name == "forward" or computed
                if named and (name == "__call__" or not name.startswith(("__", "_abc_"))):
                    self._watched[id(base), name] = members

    def positions(self, streams: Sequence[Any]) -> list[Any]:
        """Values that stay equal only while the code that ran cannot have advanced `streams`."""

        def position(stream: Any) -> Any:
            if isinstance(stream, Iterator):
                return object() if self._names & {"next", "__next__", "send"} else None
            if isinstance(stream, torch.Generator):
                return stream.get_state().tolist()
            return object() if isinstance(stream, random.SystemRandom) else pickle.dumps(stream)

        return [position(stream) for stream in streams]

    def fingerprint(self, roots: Sequence[Any]) -> Fingerprint:
        """The present state of `roots` and of all that is watched."""
        state = Fingerprint(self._filter)
        for root in roots:
            if type(root) is ModuleSpec:
                state.add_module_spec(root)
            else:
                state.add(root)
        for (_, name), scope in self._watched.items():
            state.add(scope.get(name, _MISSING))
        state.facts += map(len, self._classes.values())
        return state


def _home(owner: Any) -> Any:
    """The file of a class or a Python module."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    return vars(module).get("__file__") if module else None
