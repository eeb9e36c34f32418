"""An argument that the callee takes over, so that the caller does not keep its memory alive."""

from __future__ import annotations

from typing import Generic, TypeVar

Value = TypeVar("Value")


class Owned(Generic[Value]):
    """Holds the only reference to a value, until someone takes it."""

    def __init__(self, value: Value) -> None:
        self._box = [value]

    def peek(self) -> Value:
        """Return the value, and go on holding it."""
        return self._box[0]

    def take(self) -> Value:
        """Return the value, and let go of it."""
        return self._box.pop()
