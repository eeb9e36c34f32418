"""Name parameters by glob patterns, as in `only="head.*"` and `lr={"*.bias": 0.1, "*": 0.01}`."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from diffparams._model.model import did_you_mean

Value = TypeVar("Value")


def is_pattern(key: str) -> bool:
    """Return whether `key` has one of the wildcards of `fnmatch`."""
    return any(wildcard in key for wildcard in "*?[")


def matches(key: str, name: str) -> bool:
    """Return whether a name or a pattern stands for the parameter `name`."""
    return key == name or fnmatch.fnmatchcase(name, key)


def matching(key: str, names: Collection[str]) -> list[str]:
    """Return the `names` that a name or a pattern stands for."""
    if key in names:
        return [key]
    return [name for name in names if matches(key, name)]


def by_name(
    mapping: Mapping[str, Value], names: Iterable[str], what: str, *, optional: Collection[str] = ()
) -> dict[str, Value]:
    """Return for each of the parameters' `names` the value of the first key that matches it.

    Args:
        what: What errors call the mapping.
        optional: The names that need no entry.

    Raises:
        ValueError: A key matches no parameter, or a parameter has no entry.
    """
    names = tuple(names)
    keys = _first_matches(tuple(mapping), names, what)
    for name in names:
        if name not in keys and name not in optional:
            raise ValueError(
                f"{what} has no entry for the parameter {name!r}. A last entry for '*' covers all "
                "the others."
            )
    return {name: mapping[keys[name]] for name in names if name in keys}


@functools.lru_cache(maxsize=256)
def _first_matches(keys: tuple[str, ...], names: tuple[str, ...], what: str) -> dict[str, str]:
    """Return the first key that matches each name. An updater asks for this at every step."""
    known = dict.fromkeys(names)
    first_keys: dict[str, str] = {}
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(f"{what} must be keyed by parameter names, not {type(key).__name__}.")
        matched = matching(key, known)
        if not matched:
            fault = "matches no" if is_pattern(key) else "is not a"
            raise ValueError(
                f"{what} has {key!r}, which {fault} parameter. {did_you_mean(key, names)}"
            )
        for name in matched:
            first_keys.setdefault(name, key)
    return first_keys
