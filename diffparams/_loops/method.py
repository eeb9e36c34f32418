"""What a way to differentiate a loop is, and the ordinary one. `methods/` has the others."""

from __future__ import annotations

import abc
import dataclasses

from diffparams._loops.scan import Loop, scan
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree

_LONGEST_INLINED = 64


class Method(abc.ABC):
    """How a loop is differentiated."""

    def _cuts_start(self, length: int) -> bool:
        """Return whether the last carry of `length` steps gives the first carry no gradient."""
        return False

    @abc.abstractmethod
    def _run(self, loop: Loop) -> tuple[PyTree, PyTree]:
        """Return the last carry, and the outputs stacked along axis 0."""


@dataclasses.dataclass(frozen=True)
class Reverse(Method):
    """Backpropagate through every step: exact, with memory that grows with the length.

    Without `compile` it is an ordinary Python loop, whose step may close over any tensor.
    """

    def _run(self, loop: Loop) -> tuple[PyTree, PyTree]:
        if loop.length > _LONGEST_INLINED and call_context.is_tracing():
            raise RuntimeError(
                f"a loop of {loop.length} steps would be written out in one graph. "
                "Pass compile=True to the loop, which compiles its step once."
            )
        return scan(loop)


DEFAULT_METHOD = Reverse()


def check_method(method: object) -> None:
    """Raise unless the user's `method` is one."""
    if not isinstance(method, Method):
        raise TypeError(f"method must be an object such as methods.Reverse(), not {method!r}.")
