"""The Python values that a step reads, which must be the same when it is replayed.

A comparison of the results misses a change that alters only the gradient, or only small entries.
"""

from __future__ import annotations

import types
from typing import Any

from diffparams._compile.reads import Reads
from diffparams._model.trees import Constant, TreeSpec
from diffparams._torch import engine
from diffparams._utils import objects


class Surroundings:
    """Of the functions and other objects in a loop's `skeleton`, from before its first run."""

    def __init__(self, tree_spec: TreeSpec) -> None:
        values = (leaf.value for leaf in tree_spec.leaves if isinstance(leaf, Constant))
        self._roots = [value for value in values if not objects.is_atom(value)]
        self._reads = Reads()
        for value in objects.reachable(self._roots, 1000):
            if isinstance(value, types.FunctionType):
                self._note(value.__code__, value.__globals__)
        self._reads.settle(self._roots)
        self._first: list[Any] | None = self._now()

    def _note(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self._reads.recording.ran[code] = scope
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self._note(constant, scope)

    def _now(self) -> list[Any]:
        state = self._reads.fingerprint(self._roots)
        return [state.facts, [engine.version(t) for t in state.tensors if not t.is_inference()]]

    def ran(self) -> None:
        """The first run is over. A step that keeps a log or a count changes them itself."""
        if self._now() != self._first:
            self._first = None

    def have_changed(self) -> bool:
        return self._first is not None and self._now() != self._first
