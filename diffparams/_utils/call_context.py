"""What holds for the running call of a verb, in this thread alone."""

from __future__ import annotations

import contextlib
import contextvars
import re
import traceback
import warnings
from collections.abc import Hashable
from types import TracebackType
from typing import Any

from diffparams._torch import functorch
from diffparams._torch.overrides import overriding
from diffparams._utils.fallbacks import FallbackReason
from diffparams._utils.tracebacks import hide_our_frames

_current: contextvars.ContextVar[CallContext | None] = contextvars.ContextVar(
    "diffparams.call", default=None
)
probes: contextvars.ContextVar[Any] = contextvars.ContextVar("diffparams.probes", default=None)
"""The probes of the innermost gradient that is being taken."""

TRYING = "trying"
"""The key that a context's `memo` has while a function is tried before its trace."""


class CallContext:
    """Encloses a verb's work. The outermost one warns of all fallbacks, once, when it ends.

    It also takes our frames out of the traceback of an error that leaves it.

    A nested context keeps the flags of the one around it, and shares its attributes.

    Args:
        differentiable: The client verbs that are called inside keep their graph unasked.
        tracing: The code inside runs on a trace's fake tensors.
        trains: The buffers that a loss leaves behind are passed on to its next step.
        background: Compiled code does not wait for its native program.

    Attributes:
        looping: A key for each function that `vmap` has failed on during this call.
        notes: For each reason to fall back, how the code ran instead.
        remarks: Warnings about the call as a whole.
        slow_ops: The ops without a batching rule, which `vmap` has run once per client.
        memo: What is worked out once for this call, and must not outlast it.
    """

    looping: set[Hashable]
    notes: dict[FallbackReason, list[str]]
    remarks: set[str]
    slow_ops: set[str]
    memo: dict[Hashable, Any]

    def __init__(
        self,
        *,
        differentiable: bool = False,
        tracing: bool = False,
        trains: bool = False,
        background: bool = False,
    ) -> None:
        self.differentiable = differentiable
        self.tracing = tracing
        self.trains = trains
        self.background = background

    def __enter__(self) -> CallContext:
        outer = _current.get()
        self._is_outermost = outer is None
        if outer is None:
            self._start_call()
        else:
            self.differentiable |= outer.differentiable
            self.tracing |= outer.tracing
            self.trains |= outer.trains
            self.background |= outer.background
            self.looping = outer.looping
            self.notes = outer.notes
            self.remarks = outer.remarks
            self.slow_ops = outer.slow_ops
            self.memo = outer.memo
        self._token = _current.set(self)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error_type is KeyboardInterrupt:
            _end_interrupted_contexts(trace)
        _current.reset(self._token)
        if not self._is_outermost:
            return
        overriding.release()
        with contextlib.suppress(ValueError):
            self._filters.remove(_SLOW_OP_FILTER)
        # After an exception the slower path failed too, so the fault was a bug that shows itself.
        if error is None:
            self._warn()
        else:
            hide_our_frames(error)

    def _start_call(self) -> None:
        self.looping = set()
        self.notes = {}
        self.remarks = set()
        self.slow_ops = set()
        self.memo = {}
        # The code inside may replace `warnings.filters`, so remember which list has the entry.
        self._filters: list[object] = vars(warnings)["filters"]
        self._filters.insert(0, _SLOW_OP_FILTER)
        overriding.lingers = True

    def _warn(self) -> None:
        for reason, outcomes in self.notes.items():
            reason.warn(reason.describe(" and ".join(outcomes)))
        for remark in self.remarks:
            FallbackReason(remark).warn(remark)

    def note(self, reason: FallbackReason, outcome: str) -> None:
        """Have the call warn that, because of `reason`, the code runs as `outcome` says."""
        outcomes = self.notes.setdefault(reason, [])
        if outcome not in outcomes:
            outcomes.append(outcome)

    def take_notes(self, only: str = "") -> list[str]:
        """Return the warnings so far whose outcome contains `only`, and forget all of them."""
        descriptions = []
        for reason, outcomes in self.notes.items():
            descriptions += [reason.describe(outcome) for outcome in outcomes if only in outcome]
        self.notes.clear()
        return descriptions


def _end_interrupted_contexts(trace: TracebackType | None) -> None:
    """End the contexts that Ctrl-C caught on the way in or out, which the error keeps alive."""
    for frame, _ in reversed(list(traceback.walk_tb(trace))):
        if frame.f_globals is vars(contextlib):
            frame.clear()


class _SlowOpPattern:
    """The pattern of a warnings filter that notes `vmap`'s "performance drop" in `slow_ops`.

    torch's switch for that warning and `warnings.catch_warnings` would affect every thread.
    """

    pattern = r"There is a performance drop .* batching rule for (?:aten::)?(\S+?)\.?(?:\s|$)"

    def match(self, text: str) -> bool:
        context = _current.get()
        matched = re.match(self.pattern, text)
        if context is None or matched is None:
            return False
        context.slow_ops.add(matched[1])
        return True


_SLOW_OP_FILTER = ("ignore", _SlowOpPattern(), UserWarning, None, 0)


def current() -> CallContext:
    """Return the innermost context, which the caller must have entered."""
    context = _current.get()
    assert context is not None
    return context


def running() -> CallContext | None:
    """Return the innermost context, or None outside all verbs."""
    return _current.get()


def report(reason: FallbackReason, outcome: str) -> None:
    """Warn of a fallback when the running call ends, or at once if none is running."""
    with CallContext() as context:
        context.note(reason, outcome)


def keeps_graphs() -> bool:
    """Return whether an enclosing verb may differentiate what is computed here."""
    context = _current.get()
    return context is not None and context.differentiable


def compiles_in_background() -> bool:
    """Return whether the running call was given `compile="background"`."""
    context = _current.get()
    return context is not None and context.background


def is_tracing() -> bool:
    """Return whether the code runs on a trace's fake tensors."""
    context = _current.get()
    return context is not None and context.tracing


def is_trying() -> bool:
    """Return whether the code runs on real tensors, to be compared with its trace afterwards."""
    context = _current.get()
    return context is not None and TRYING in context.memo


def is_eager() -> bool:
    """Return whether tensors are just memory, which no transform or trace follows."""
    return not (functorch.transforms_active() or functorch.forward_mode_active() or is_tracing())
