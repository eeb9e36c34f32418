"""Tell the changes that recorded code may have made from those of another thread."""

from __future__ import annotations

import collections
import threading

from diffparams._utils import bytecode
from diffparams._utils.recording import Recording

_READING_METHODS = frozenset({"copy", "count", "get", "index", "items", "keys", "values"})
_PLAIN_CONTAINERS = (list, dict, set, collections.deque)
_WRITING_FUNCTIONS = frozenset(
    {"shuffle", "setitem", "delitem", "iadd", "ior", "__setitem__", "__delitem__", "__iadd__"}
    | {"heapify", "heappop", "heappush", "heappushpop", "heapreplace"}
    | {"insort", "insort_left", "insort_right"}
    | {"add_module", "register_buffer", "register_parameter"}
)
"""These write to a container without a call of its methods that a recording would see."""


class PossibleWrites:
    """What the code in a recording may have written to.

    Attributes:
        names: The attributes and variables that it may have assigned.
    """

    def __init__(self, recording: Recording) -> None:
        self.names: set[str] = set()
        self._may_write_any = threading.active_count() == 1 or recording.method_calls is None
        for code, _ in recording.users_code():
            self.names.update(bytecode.assigned_attributes(code), bytecode.assigned_variables(code))
            named = bytecode.names_in(code)
            if "setattr" in named:
                self.names |= bytecode.strings_in(code)
            if bytecode.assigns_items(code) or named & _WRITING_FUNCTIONS:
                self._may_write_any = True

        self._written_ids: set[int] = set()
        for container_id, method in recording.method_calls or ():
            if method not in _READING_METHODS:
                self._written_ids.add(container_id)

    def include(self, container: object) -> bool:
        """Return whether the code may have changed `container`."""
        if self._may_write_any or id(container) in self._written_ids:
            return True
        # A subclass can change on a read, as `defaultdict` does.
        if type(container) not in _PLAIN_CONTAINERS:
            return True
        # A module keeps some of its attributes in dicts.
        return isinstance(container, dict) and not self.names.isdisjoint(container)
