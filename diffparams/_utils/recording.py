"""Which Python code this thread runs, whatever profiler or debugger is watching it too."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from diffparams._utils import objects

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_IMPORTER = "<frozen importlib._bootstrap>"
_ENVIRONMENT = type(os.environ).__getitem__.__code__
_unrecorded: set[types.CodeType] = set()


def unrecorded(function: F) -> F:
    """Keep a trial run of ours out of any recording that encloses it."""
    _unrecorded.add(function.__code__)
    return function


class Recording:
    """Notes the functions that start while it is `on`.

    Attributes:
        ran: Their code, with its globals.
        variables: The names that they looked up in the environment.
    """

    def __init__(self) -> None:
        self.ran: dict[types.CodeType, dict[str, Any]] = {}
        self.variables: set[str] = set()
        self._aside: types.FrameType | None = None
        self._skipped = _unrecorded | {getattr(hook, "__code__", None) for hook in gc.callbacks}

    def _on_event(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if self._aside is not None:
            if event == "return" and frame is self._aside:
                self._aside = None
        elif event == "call":
            code = frame.f_code
            # torch imports packages on first use, and its checkpoint rewinds the generator.
            if code.co_filename == _IMPORTER or code in self._skipped or _is_replay(frame):
                self._aside = frame
            elif code is _ENVIRONMENT:
                self._note_variable(frame)
            else:
                self.ran[code] = frame.f_globals
        # A trace function hears of a return only from the frames for which it returns itself.
        return self._on_event if frame is self._aside else None

    def _note_variable(self, frame: Any) -> None:
        name = frame.f_locals["key"]
        while frame and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        if frame and isinstance(name, str) and _is_users(frame.f_globals):
            self.variables.add(name)

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        # A profiler that is written in C cannot be put back, but a debugger can.
        free = sys.getprofile() is None
        install: Any = sys.setprofile if free else sys.settrace
        outer = None if free else sys.gettrace()
        install(self._on_event)
        try:
            yield
        finally:
            install(outer)

    def users_code(self) -> list[tuple[types.CodeType, dict[str, Any]]]:
        """What ran, apart from the libraries that we know."""
        return [(code, scope) for code, scope in self.ran.items() if _is_users(scope)]

    def names(self) -> set[str]:
        """Every global and attribute that this code may name."""
        return set().union(*(objects.names_in(code) for code, _ in self.users_code()))


def _is_users(scope: dict[str, Any]) -> bool:
    return not objects.is_library(scope.get("__name__"))


def _is_replay(frame: types.FrameType) -> bool:
    name = frame.f_code.co_name
    return name == "recompute_fn" and frame.f_globals["__name__"] == "torch.utils.checkpoint"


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


def recordable(fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)`, where a recording works. At a debugger's prompt, Python reports no calls."""
    with (trial := Recording()).on():
        _is_users({})
    if trial.ran:
        return fn(*args)
    debugger = sys.gettrace()
    sys.settrace(None)
    try:
        return sys.call_tracing(fn, args)
    finally:
        sys.settrace(debugger)
