"""Annotations by which the fields of a named tuple say what becomes of them on several ranks.

In one process they mean nothing. In a record of inputs, a field without one is the same on every
rank. In a record of results it stays where it is, and a rank without clients gets its default.
"""

from __future__ import annotations

import enum
import functools
import typing
from typing import Annotated, TypeAlias, TypeVar

T = TypeVar("T")


class Placement(enum.Enum):
    """What becomes of a field."""

    LOCAL = enum.auto()
    GATHERED = enum.auto()
    SUMMED = enum.auto()
    CHAINED = enum.auto()


Local: TypeAlias = Annotated[T, Placement.LOCAL]
"""A pytree with this rank's clients along axis 0, which has the length 0 on a rank without any."""
Gathered: TypeAlias = Annotated[T, Placement.GATHERED]
"""A pytree with the clients along axis 0. Every rank gets all rows, in the order of the ranks."""
Summed: TypeAlias = Annotated[T, Placement.SUMMED]
"""A pytree with the same shapes on all ranks. Every rank gets the sums."""
Chained: TypeAlias = Annotated[T, Placement.CHAINED]
"""A list of any pytrees. Every rank gets the items of all lists, in the order of the ranks."""


@functools.cache
def placements(record_type: type) -> dict[str, Placement]:
    """Return the placement of each field of `record_type` that is annotated with one."""
    hints = typing.get_type_hints(record_type, include_extras=True)
    by_name = {}
    for name, hint in hints.items():
        for annotation in getattr(hint, "__metadata__", ()):
            if isinstance(annotation, Placement):
                by_name[name] = annotation
    return by_name
