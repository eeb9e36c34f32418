"""The only way into `native/`, whose packages exist for speed alone, and may be off or deleted.

Such a package is called an *accelerator*, as in `DIFFPARAMS_ACCELERATORS`; no GPU is meant. Each is
compared with the plain path on its first use: by its `agrees()` if it has one, and on the first
graphs that it gets. One that raises or disagrees stays off for the rest of the process.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import TypeVar

from diffparams._utils import accelerators

T = TypeVar("T")

_NATIVE = "diffparams._compile.native"


class Accelerator:
    """The package of `native/` with this name.

    Attributes:
        failure: What went wrong with it, if anything has.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.failure: str | None = None

    def get(self) -> ModuleType | None:
        """Return the package, or None if the plain path must run."""
        if self.failure is not None or not accelerators.enabled():
            return None
        return self._package

    def attempt(self, fast: Callable[[], T], plain: Callable[[], T]) -> T:
        """Return `fast()`, or `plain()` if that raises or the accelerator has failed before.

        An error that `plain` meets too is the user's, and leaves the accelerator on.
        """
        if self.failure is not None:
            return plain()
        try:
            return fast()
        except Exception as error:
            cause = first_line(error)
        # Outside the handler, so that the user's error does not arrive chained to ours.
        result = plain()
        self.fail(cause)
        return result

    def fail(self, cause: str) -> None:
        """Turn the accelerator off for good, and say so."""
        if self.failure is not None:
            return
        self.failure = cause
        warnings.warn(
            f"diffparams: the accelerator {self.name} failed, and is now off: {cause}. The fault "
            "is ours, not yours. The plain path runs instead.",
            stacklevel=1,
        )

    @functools.cached_property
    def _package(self) -> ModuleType | None:
        path = f"{_NATIVE}.{self.name}"
        is_installed = importlib.util.find_spec(_NATIVE) and importlib.util.find_spec(path)
        if not is_installed or sys.platform == "win32":
            return None
        try:
            package = importlib.import_module(path)
            if _agrees_with_plain_path(package):
                return package
            cause = "its result is not that of the plain path"
        except Exception as error:
            cause = first_line(error)
        self.fail(cause)
        return None


CPU_LOOP = Accelerator("cpu_loop")
CPU_MATMUL = Accelerator("cpu_matmul")


def state() -> Hashable:
    """Return which accelerators may run, for the key of whatever may have been made with one."""
    return accelerators.enabled(), CPU_LOOP.failure, CPU_MATMUL.failure


def first_line(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}"


def _agrees_with_plain_path(package: ModuleType) -> bool:
    if not hasattr(package, "agrees"):
        return True
    # A new thread has none of the caller's transforms, traces, modes or autocast.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(package.agrees).result()
