"""Record which Python code this thread runs, whatever profiler or debugger is watching it too."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

from diffparams._utils import bytecode, objects

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., object])
Globals = dict[str, Any]

_IMPORTER = "<frozen importlib._bootstrap>"
_ENVIRONMENT_LOOKUP = type(os.environ).__getitem__.__code__
_unrecorded: set[CodeType] = set()


def unrecorded(function: Function) -> Function:
    """Keep a function of ours, and all that it calls, out of any recording that encloses it."""
    _unrecorded.add(function.__code__)
    return function


class Recording:
    """Notes the functions that start while it is `on`.

    Attributes:
        ran: The code of each, with its globals.
        variables: The names that the user's code looked up in the environment.
        method_calls: The id of the object and the name of the method, for each call of a built-in
            container's method. It is None under another profiler, which hides these calls.
    """

    def __init__(self) -> None:
        self.ran: dict[CodeType, Globals] = {}
        self.variables: set[str] = set()
        self.method_calls: set[tuple[int, str]] | None = set()
        self._skipped_frame: FrameType | None = None
        collector_hooks = {getattr(hook, "__code__", None) for hook in gc.callbacks}
        self._skipped_code = _unrecorded | collector_hooks

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        """Record the code in the block."""
        if sys.getprofile() is None:
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(None)
            return

        # A profiler that is written in C cannot be put back, but a debugger can.
        self.method_calls = None
        debugger = sys.gettrace()
        sys.settrace(self._on_event)
        try:
            yield
        finally:
            sys.settrace(debugger)

    def users_code(self) -> list[tuple[CodeType, Globals]]:
        """Return the code that ran, with its globals, apart from the libraries that we know."""
        return [(code, namespace) for code, namespace in self.ran.items() if _is_users(namespace)]

    def names(self) -> set[str]:
        """Return every global and attribute that the user's code that ran may name."""
        names: set[str] = set()
        for code, _ in self.users_code():
            names |= bytecode.names_in(code)
        return names

    def _on_event(self, frame: FrameType, event: str, callee: Any) -> Callable[..., Any] | None:
        if self._skipped_frame is not None:
            if event == "return" and frame is self._skipped_frame:
                self._skipped_frame = None
        elif event == "call":
            code = frame.f_code
            # torch imports packages on first use, and its checkpoint rewinds the generator.
            if code.co_filename == _IMPORTER or code in self._skipped_code or _is_replay(frame):
                self._skipped_frame = frame
            elif code is _ENVIRONMENT_LOOKUP:
                self._note_variable(frame)
            else:
                self.ran[code] = frame.f_globals
        elif event == "c_call" and self.method_calls is not None:
            owner = callee.__self__
            if isinstance(owner, objects.CONTAINERS):
                self.method_calls.add((id(owner), callee.__name__))

        # A trace function hears of a return only from the frames for which it returns itself.
        if frame is self._skipped_frame:
            return self._on_event
        return None

    def _note_variable(self, lookup: FrameType) -> None:
        name = lookup.f_locals["key"]
        caller = lookup.f_back
        while caller and caller.f_globals.get("__name__") in ("os", "collections.abc"):
            caller = caller.f_back
        if caller and isinstance(name, str) and _is_users(caller.f_globals):
            self.variables.add(name)


def _is_users(namespace: Globals) -> bool:
    return not objects.is_library(namespace.get("__name__"))


def _is_replay(frame: FrameType) -> bool:
    if frame.f_code.co_name not in ("recompute_fn", "backward"):
        return False
    return frame.f_globals["__name__"] == "torch.utils.checkpoint"


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Stop recording inside torch's dispatcher, whose many calls it would slow down."""
    hook = sys.getprofile()
    if not isinstance(getattr(hook, "__self__", None), Recording):
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(hook)


def recordable(fn: Callable[..., Result], *args: object) -> Result:
    """Call `fn(*args)` where a recording works. At a debugger's prompt, Python reports no calls."""
    probe = Recording()
    with probe.on():
        _is_users({})
    if probe.ran:
        return fn(*args)

    debugger = sys.gettrace()
    sys.settrace(None)
    try:
        return sys.call_tracing(fn, args)
    finally:
        sys.settrace(debugger)
