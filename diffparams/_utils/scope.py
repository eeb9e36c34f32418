"""What the outermost running diffparams call has learnt, in this thread alone."""

from __future__ import annotations

import contextlib
import contextvars
import re
import sys
import traceback
import warnings
from types import FrameType
from typing import Any

from diffparams._torch import functorch
from diffparams._torch.overrides import overriding
from diffparams._utils import objects
from diffparams._utils.accelerators import FACTORED, Accelerator

_current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar(
    "diffparams.scope", default=None
)
probes: contextvars.ContextVar[Any] = contextvars.ContextVar("diffparams.probes", default=None)
"""Those of the innermost gradient that is being taken."""
_registry: dict[Any, Any] = {}


class Scope:
    """Entered by every verb. Fallbacks are remembered for the call, and reported once at its end.

    Args:
        differentiable: The client verbs called inside keep their graph without being asked to.
        tracing: The code inside runs on a trace's stand-ins.
        trains: The buffers that a loss leaves behind are passed on to its next step.
        background: Compiled code does not wait for its native program.
    """

    def __init__(
        self,
        *,
        differentiable: bool = False,
        tracing: bool = False,
        trains: bool = False,
        background: bool = False,
    ) -> None:
        self.background = background
        self.trains = trains
        self.differentiable = differentiable
        self.tracing = tracing

    def __enter__(self) -> Scope:
        outer = _current.get()
        self.looping: set[Any] = set() if outer is None else outer.looping
        self.notes: dict[FallbackReason, list[str]] = {} if outer is None else outer.notes
        self.remarks: set[str] = set() if outer is None else outer.remarks
        """Warnings about the call as a whole."""
        self.slow_ops: set[str] = set() if outer is None else outer.slow_ops
        """The ops without a batching rule, which `vmap` has run once per client."""
        self.unchecked: set[Any] = set() if outer is None else outer.unchecked
        """The losses that a trace has met, and whose check on first use needs values."""
        self._filters: Any = None
        if outer is None:
            self._filters = warnings.filters
            self._filters.insert(0, _SLOW_OP_FILTER)
            overriding.lingers = True
        else:
            self.differentiable |= outer.differentiable
            self.tracing |= outer.tracing
            self.trains |= outer.trains
            self.background |= outer.background
        self._token = _current.set(self)
        return self

    def __exit__(self, failure: type[BaseException] | None, _: object, trace: Any) -> None:
        if failure is KeyboardInterrupt:
            # A context that it caught on the way in or out ends now, not when the error is freed.
            for frame, _line in reversed([*traceback.walk_tb(trace)]):
                if frame.f_globals is vars(contextlib):
                    frame.clear()
        _current.reset(self._token)
        if self._filters is not None:
            overriding.release()
            with contextlib.suppress(ValueError):
                self._filters.remove(_SLOW_OP_FILTER)
        # After an exception the fallback failed too: the fault was a real bug, which speaks itself.
        if self.notes and failure is None and _current.get() is None:
            for fallback_reason, outcomes in self.notes.items():
                fallback_reason.warn(" and ".join(outcomes))
        if self.remarks and failure is None and _current.get() is None:
            for remark in self.remarks:
                FallbackReason(RuntimeError(remark)).warn()

    def note(self, fallback_reason: FallbackReason, outcome: str) -> None:
        """Have the call warn that, because of `setback`, the code runs as `outcome` says."""
        outcomes = self.notes.setdefault(fallback_reason, [])
        if outcome not in outcomes:
            outcomes.append(outcome)

    def take_notes(self, only: str = "") -> list[str]:
        """The warnings so far, or those with one outcome; the call will then not give any."""
        notes = [s.describe(o) for s, noted in self.notes.items() for o in noted if only in o]
        self.notes.clear()
        return notes


class _SlowOp:
    """The pattern of a warnings filter that takes `vmap`'s "performance drop" into the Scope.

    torch's switch for that warning and `warnings.catch_warnings` would affect every thread.
    """

    pattern = r"There is a performance drop .* batching rule for (?:aten::)?(\S+?)\.?(?:\s|$)"

    def match(self, text: str) -> bool:
        scope = _current.get()
        if scope is None or not (found := re.match(self.pattern, text)):
            return False
        scope.slow_ops.add(found[1])
        return True


_SLOW_OP_FILTER = ("ignore", _SlowOp(), UserWarning, None, 0)


def current() -> Scope:
    """The innermost one, which the caller must have entered."""
    scope = _current.get()
    assert scope is not None
    return scope


def running() -> Scope | None:
    return _current.get()


def in_differentiable_scope() -> bool:
    scope = _current.get()
    return scope is not None and scope.differentiable


def compiles_in_background() -> bool:
    """Return whether the running call was given `compile="background"`."""
    scope = _current.get()
    return scope is not None and scope.background


def is_eager() -> bool:
    """Whether tensors are just memory, which no transform or trace follows."""
    return not (functorch.transforms_active() or functorch.forward_mode_active() or tracing())


def tracing() -> bool:
    scope = _current.get()
    return scope is not None and scope.tracing


class Unvectorisable(RuntimeError):
    """Its cause was raised under `vmap`, and may not be in a loop."""


def raise_interruption(error: BaseException | None) -> None:
    """If `error` came from cleaning up after Ctrl-C, raise that: it is no reason to fall back."""
    while error := error and error.__context__:
        if isinstance(error, KeyboardInterrupt) and _is_within_a_call(error):
            raise error from None


def _is_within_a_call(error: BaseException) -> bool:
    """Not so if the user has caught it earlier, and calls us from the `except` block."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(2).f_back))
    return error.__traceback__ is None or error.__traceback__.tb_frame not in callers


class Unsafe(RuntimeError):
    """The check on first use has found that this way of running the loss changes its meaning."""

    def __init__(self, fallback_reason: FallbackReason) -> None:
        super().__init__(
            f"{fallback_reason.file}:{fallback_reason.line} cannot run under a transform or a "
            f"second derivative: {fallback_reason.reason}"
        )
        self.fallback_reason = fallback_reason


class FallbackReason:
    """Why a fast path failed, and at which line of the user's. Equal if the line is the same.

    Attributes:
        accelerator: The one whose own code raised, if any.
    """

    file: str
    line: int
    reason: str

    def __init__(self, error: BaseException, function: Any = None) -> None:
        """If no line is to blame, the `function` is."""
        while isinstance(error, Unvectorisable) and error.__cause__:
            error = error.__cause__
        if isinstance(error, Unsafe):
            vars(self).update(vars(error.fallback_reason))
            return
        frames = [*reversed(list(traceback.walk_tb(error.__traceback__)))]
        self.accelerator = _accelerator_in([frame for frame, _ in frames])
        frames += traceback.walk_stack(sys._getframe(1))
        foreign = [(f, n) for f, n in frames if not objects.is_library(f.f_globals.get("__name__"))]
        written = [(f, n) for f, n in foreign if "-packages" not in f.f_code.co_filename]
        frame, self.line = (written or foreign or frames)[0]
        self.file = frame.f_code.co_filename
        if code := getattr(function, "__code__", None):
            self.file, self.line = code.co_filename, code.co_firstlineno
        self.reason = _reason(error)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FallbackReason) and (self.file, self.line) == (
            other.file,
            other.line,
        )

    def __hash__(self) -> int:
        return hash((self.file, self.line))

    def describe(self, outcome: str) -> str:
        return f"{self.file}:{self.line} runs {outcome}, with the same results: {self.reason}"

    def warn(self, outcome: str = "") -> None:
        message = f"diffparams: {self.describe(outcome) if outcome else self.reason}"
        warnings.warn_explicit(message, UserWarning, self.file, self.line, "diffparams", _registry)


def _accelerator_in(frames: list[FrameType]) -> Accelerator | None:
    """Looks outwards from the innermost frame, as far as an op or the code of the user's."""
    for frame in frames:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "__torch_function__":
            break
        if module.startswith(f"diffparams._clients.{FACTORED.name}"):
            return FACTORED
        if not objects.is_library(module) or module.startswith("diffparams._model.gradient"):
            break
    return None


_PLAIN_WORDS = {
    "data-dependent control flow": "Python branches on a tensor's value.",
    "calling .item()": "Python reads a tensor's value.",
    "Cannot access data pointer": "Python reads a tensor's memory.",
    "dynamic shape": "a tensor's shape depends on values.",
    "must override the setup_context": (
        "a backward hook, or an autograd.Function without setup_context, needs plain autograd."
    ),
    "does not have vmap support": "an autograd.Function has no vmap rule.",
}


def _reason(error: BaseException) -> str:
    text = str(error).strip()
    known = (words for phrase, words in _PLAIN_WORDS.items() if phrase in text)
    return next(known, text.partition("\n")[0] or type(error).__name__)
