"""The one class for everything that the library remembers between calls."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """A mapping that drops its least recently used entry when it is full. Threads may share it.

    Args:
        maxsize: The most entries that it holds.
    """

    def __init__(self, maxsize: int) -> None:
        self._maxsize = maxsize
        self._entries: OrderedDict[Hashable, Value] = OrderedDict()
        # The garbage collector may call `discard` on a thread that already holds the lock.
        self._lock = threading.RLock()
        _all_caches.add(self)

    def get(self, key: Hashable) -> Value | None:
        """Return the value that is stored under `key`, or None if there is none."""
        with self._lock:
            try:
                self._entries.move_to_end(key)
                return self._entries[key]
            except KeyError:
                return None

    def __setitem__(self, key: Hashable, value: Value) -> None:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self._maxsize:
                self._entries.popitem(last=False)

    def __len__(self) -> int:
        return len(self._entries)

    def discard(self, key: Hashable) -> None:
        """Forget the entry under `key`, if there is one."""
        with self._lock:
            self._entries.pop(key, None)

    def clear(self) -> None:
        """Forget every entry."""
        with self._lock:
            self._entries.clear()


_all_caches: weakref.WeakSet[Cache[Any]] = weakref.WeakSet()


def clear_all() -> None:
    """Empty every cache, so that the next call behaves as the first one in a process does."""
    for cache in list(_all_caches):
        cache.clear()
