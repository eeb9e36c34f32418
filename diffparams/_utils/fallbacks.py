"""The signal that a fast path cannot run some code, and the reason that the user is then given."""

from __future__ import annotations

import sys
import traceback
import warnings
from types import FrameType
from typing import Any

from diffparams._utils import objects, tracebacks

_PLAIN_WORDS = {
    "data-dependent control flow": "Python branches on a tensor's value.",
    "calling .item()": "Python reads a tensor's value.",
    "Cannot access data pointer": "Python reads a tensor's memory.",
    "dynamic shape": "a tensor's shape depends on values.",
    "must override the setup_context": (
        "a backward hook, or an autograd.Function without setup_context, needs plain autograd."
    ),
    "does not have vmap support": "an autograd.Function has no vmap rule.",
    "<TransformType.": (
        "an op that takes a function, such as torch.while_loop or flex_attention, has no rule "
        "for torch.func's transforms."
    ),
}
"""What to tell the user in place of an error of torch's that contains the key."""

_shown_warnings: dict[Any, Any] = {}
"""The registry in which `warnings` notes what it has shown once."""


class Unsupported(RuntimeError):
    """A fast path cannot run this code, though a plain loop of plain torch may.

    The map over clients catches it and loops. A compiled call catches it and runs uncompiled. It
    reaches the user only where there is no slower path, as under the user's own `vmap`.

    Args:
        reason: A sentence, the exception that the fast path met, or a reason that exists already.
    """

    def __init__(self, reason: FallbackReason | BaseException | str) -> None:
        if not isinstance(reason, FallbackReason):
            reason = FallbackReason(reason)
        super().__init__(
            f"{reason.place} cannot run under a transform or a second derivative: {reason.text}"
        )
        self.reason = reason


class FallbackReason:
    """Why a fast path failed, and at which line of the user's. Two are equal if that line is.

    Args:
        cause: A sentence, or the exception that the fast path met.
        function: The function to blame if no single line is at fault.

    Attributes:
        text: The cause, as the end of a sentence.
    """

    file: str
    line: int
    text: str

    def __init__(self, cause: BaseException | str, function: object = None) -> None:
        if isinstance(cause, Unsupported):
            vars(self).update(vars(cause.reason))
            return

        raised_in = []
        if isinstance(cause, str):
            self.text = cause
        else:
            self.text = _in_plain_words(cause)
            raised_in = list(traceback.walk_tb(cause.__traceback__))
            raised_in.reverse()

        code = getattr(function, "__code__", None)
        if code is None:
            callers = traceback.walk_stack(sys._getframe(1))
            frame, self.line = _innermost_of_the_user([*raised_in, *callers])
            self.file = frame.f_code.co_filename
        else:
            self.file = code.co_filename
            self.line = code.co_firstlineno

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FallbackReason):
            return False
        return self.file == other.file and self.line == other.line

    def __hash__(self) -> int:
        return hash((self.file, self.line))

    @property
    def place(self) -> str:
        """The file or the notebook's cell, and the line."""
        return tracebacks.place(self.file, self.line)

    def describe(self, outcome: str) -> str:
        """Say that the line runs as `outcome` has it, such as "uncompiled", and why."""
        return f"{self.place} runs {outcome}: {self.text}"

    def warn(self, message: str) -> None:
        """Give a warning that points at the user's line."""
        warnings.warn_explicit(
            f"diffparams: {message}",
            UserWarning,
            filename=self.file,
            lineno=self.line,
            module="diffparams",
            registry=_shown_warnings,
        )


def warn_at_users_line(message: str) -> None:
    """Give a warning that names the user's line from which the running code was called."""
    reason = FallbackReason(message)
    reason.warn(f"{message} ({reason.place})")


def _in_plain_words(error: BaseException) -> str:
    message = str(error).strip()
    for phrase, plain_words in _PLAIN_WORDS.items():
        if phrase in message:
            return plain_words
    first_line = message.partition("\n")[0]
    return first_line or type(error).__name__


def _innermost_of_the_user(lines: list[tuple[FrameType, int]]) -> tuple[FrameType, int]:
    """Prefer a line that the user wrote, and then one in an installed package such as a model's."""
    installed = []
    for frame, line in lines:
        if objects.is_library(frame.f_globals.get("__name__")):
            continue
        if not objects.is_installed(frame.f_code.co_filename):
            return frame, line
        installed.append((frame, line))
    return (installed or lines)[0]


def raise_interruption(error: BaseException) -> None:
    """If `error` came from cleaning up after Ctrl-C, raise that: it is no reason to fall back."""
    callers = [frame for frame, _ in traceback.walk_stack(sys._getframe(1).f_back)]
    earlier = error.__context__
    while earlier is not None:
        if isinstance(earlier, KeyboardInterrupt):
            # The user may have caught it before, and be calling us from the `except` block.
            caught_in = earlier.__traceback__
            if caught_in is None or caught_in.tb_frame not in callers:
                raise earlier from None
        earlier = earlier.__context__
