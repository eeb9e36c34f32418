"""The only way into `_accel/`, whose code is there for speed alone, and may be off or missing.

Each package there has `available()`, and is compared with the plain path on its first use: by its
`agrees()` on a problem of its own if it has one, and otherwise on the first work that it gets.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, TypeVar

from diffparams._torch import versions

T = TypeVar("T")


def enabled() -> bool:
    """Return whether the code that exists only for speed may run."""
    return obstacle() is None


def obstacle() -> str | None:
    """Return why the code that exists only for speed may not run, or None if it may."""
    switch = os.environ.get("DIFFPARAMS_ACCELERATORS", "1")
    if switch == "0":
        return "DIFFPARAMS_ACCELERATORS is 0"
    if switch != "1":
        raise ValueError(f"DIFFPARAMS_ACCELERATORS must be '0' or '1', not {switch!r}.")
    if versions.RUNNING not in versions.TESTED:
        return f"it has not been tested on torch {versions.RUNNING}"
    return None


class Accelerator:
    """One package of `_accel/`."""

    def __init__(self, name: str, parent: str = "diffparams._compile.native") -> None:
        self.name = name
        self._parent = parent
        self.failure: str | None = None

    def get(self) -> ModuleType | None:
        """The package, or None if the plain path must run."""
        return None if self.obstacle() else self._package

    def obstacle(self) -> str | None:
        """Why it is off, if it is."""
        if reason := obstacle():
            return reason
        package = self._package
        return self.failure or (None if package else "it is not available here")

    def fail(self, cause: BaseException | str) -> None:
        """Turn it off for good, and say so. The caller goes on with the plain path."""
        if self.failure:
            return
        cause = first_line(cause) if isinstance(cause, BaseException) else cause
        self.failure = f"it failed ({cause})"
        warnings.warn(
            f"diffparams: the accelerator {self.name} failed, and is now off: {cause}. The fault "
            "is ours, not yours. The plain path runs instead, with the same results.",
            stacklevel=1,
        )

    def attempt(self, fast: Callable[[], T], plain: Callable[[], T]) -> T:
        """`fast()`, or `plain()` if that raises or has failed before. An error that `plain` meets
        too is the caller's, and leaves the accelerator on."""
        cause = self.failure
        if cause is None:
            try:
                return fast()
            except Exception as error:
                cause = first_line(error)
        result = plain()
        self.fail(cause)
        return result

    @functools.cached_property
    def _package(self) -> ModuleType | None:
        path = f"{self._parent}.{self.name}"
        if not all(map(importlib.util.find_spec, (self._parent, path))):
            return None
        try:
            package = importlib.import_module(path)
            if hasattr(package, "available") and not package.available():
                return None
            # A new thread has none of the caller's transforms, traces, modes or autocast.
            with ThreadPoolExecutor(1) as thread:
                if not hasattr(package, "agrees") or thread.submit(package.agrees).result():
                    return package
            cause: Exception | str = "its result is not that of the plain path"
        except Exception as error:
            cause = error
        self.fail(cause)
        return None


FACTORED = Accelerator("factored", "diffparams._clients")
CPU_LOOP = Accelerator("cpu_loop")
FOLDED = Accelerator("folded", "diffparams._curvature")
ALL = (FACTORED, CPU_LOOP, FOLDED)


def state() -> tuple[Any, ...]:
    """Belongs in the key of whatever is cached and may have been made with an accelerator."""
    return os.environ.get("DIFFPARAMS_ACCELERATORS", "1"), *[one.failure for one in ALL]


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
