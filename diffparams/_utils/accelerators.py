"""The switch for the code that exists only for speed, beside which there is always a plain path."""

from __future__ import annotations

import os

from diffparams._torch import versions


def enabled() -> bool:
    """Return whether the accelerators may run."""
    return obstacle() is None


def obstacle() -> str | None:
    """Return why the accelerators may not run, or None if they may."""
    switch = os.environ.get("DIFFPARAMS_ACCELERATORS", "1")
    if switch == "0":
        return "DIFFPARAMS_ACCELERATORS is 0"
    if switch != "1":
        raise ValueError(f"DIFFPARAMS_ACCELERATORS must be '0' or '1', not {switch!r}.")
    if versions.RUNNING not in versions.TESTED:
        return f"it has not been tested on torch {versions.RUNNING}"
    return None
