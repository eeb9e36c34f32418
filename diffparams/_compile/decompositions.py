"""The ops that Inductor is given in other terms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from diffparams._core import private


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return private.inductor_decompositions()
