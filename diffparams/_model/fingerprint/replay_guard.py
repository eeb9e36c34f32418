"""Check that the Python values which a step reads are the same when it is replayed.

A comparison of the results misses a change that alters only the gradient, or only small entries.
"""

from __future__ import annotations

from collections.abc import Iterable

from diffparams._model.fingerprint.reader import StateReader
from diffparams._torch import engine
from diffparams._utils import objects


class ReplayGuard:
    """Remembers the state that a loop's step can read, from before its first run.

    Args:
        values: The step, and the other inputs of the loop that are no tensors.
    """

    def __init__(self, values: Iterable[object]) -> None:
        self._roots = [value for value in values if not objects.is_atom(value)]
        self._reader = StateReader()
        self._reader.predict(self._roots)
        self._facts: list[object] | None = self._present_facts()

    def first_run_ended(self) -> None:
        """Give up on a step that changes its state itself, as one with a log or a count does."""
        if self.has_changed():
            self._facts = None

    def has_changed(self) -> bool:
        """Return whether a replay would read other values than the first run did."""
        return self._facts is not None and self._present_facts() != self._facts

    def _present_facts(self) -> list[object]:
        state = self._reader.fingerprint(self._roots)
        versions = [engine.version(tensor) for tensor in state.tensors if not tensor.is_inference()]
        return [state.facts, versions]
