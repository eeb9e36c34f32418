"""List what a value holds, field by field.

`pytrees.flatten` would register the types that it meets, fail on cycles and form low-rank weights.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

_DEEPEST = 8

Path = tuple[str, ...]
"""The parts of a name, such as `("layers", "0", "weight")` or `("fc", "[0]", "grad")`."""


class Leaf(NamedTuple):
    """A tensor or another value that is not opened. It is `stacked` if it has a client axis."""

    path: Path
    value: object
    stacked: bool


class Section(NamedTuple):
    """One field of a record. If that is a leaf itself, the leaf's path is empty."""

    name: str
    leaves: list[Leaf]


def fields(record: object) -> dict[str, object]:
    """Return the public fields of a dataclass."""
    assert dataclasses.is_dataclass(record)
    names = [field.name for field in dataclasses.fields(record) if not field.name.startswith("_")]
    return {name: getattr(record, name, None) for name in names}


@functools.singledispatch
def attributes(value: object) -> dict[str, object]:
    """Return what a value holds, by the names under which a user reads it."""
    return fields(value)


@functools.singledispatch
def sections(value: object) -> list[Section]:
    """Return the sections of a record: by default one for each field, with no client axis."""
    return [
        Section(name, list(leaves(field, stacked=False))) for name, field in fields(value).items()
    ]


@functools.singledispatch
def children(value: object) -> list[tuple[Path, object]] | None:
    """Return each child of a container after its name, or None for a leaf."""
    if isinstance(value, Mapping):
        return [(path_of(key), child) for key, child in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [((name,), child) for name, child in zip(value._fields, value, strict=True)]
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return [((f"[{index}]",), child) for index, child in enumerate(value)]
    if dataclasses.is_dataclass(type(value)):
        return [((name,), child) for name, child in fields(value).items()]
    return None


def leaves(
    value: object, *, stacked: bool, path: Path = (), ancestors: tuple[int, ...] = ()
) -> Iterator[Leaf]:
    """Yield the leaves of `value` that are not None."""
    named = children(value)
    if named is not None and len(ancestors) < _DEEPEST and id(value) not in ancestors:
        ancestors = (*ancestors, id(value))
        for name, child in named:
            yield from leaves(child, stacked=stacked, path=path + name, ancestors=ancestors)
    elif value is not None:
        yield Leaf(path, value, stacked)


def path_of(name: object) -> Path:
    """Split a dotted name. The empty one, which stands for a root, gets quotes to be seen by."""
    return tuple((str(name) or '""').split("."))


def name_of(path: Path) -> str:
    """Join the parts of a name."""
    return ".".join(path).replace(".[", "[")
