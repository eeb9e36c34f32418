"""The records in which the planner says how a job runs."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from diffparams._map.factor_plan import FactorPlan
from diffparams._map.grouping import ClientGroup


class Execution(enum.Enum):
    """The way in which a group's clients run."""

    LOOP = enum.auto()
    """One after another, in plain PyTorch."""
    VMAP = enum.auto()
    """A chunk at a time, under `vmap`."""
    PACKED = enum.auto()
    """Under `vmap` over all the examples of separable clients, whatever the clients' sizes."""
    NATIVE = enum.auto()
    """One after another, in a native loop around a program that is compiled for one client."""


class GroupPlan(NamedTuple):
    """How one group of clients runs.

    Attributes:
        chunk_size: How many clients are handed on together, with any copies that fill a compiled
            chunk. For `NATIVE`, it is the size under `vmap`, should the native loop not serve.
        factored: Whether the gradients of weights stay products of thin factors where they can.
        factors: Which weights themselves stay factored through the steps, if any do.
        reasons: Sentences that say why, and which of the user's options have no effect.
    """

    group: ClientGroup
    execution: Execution
    chunk_size: int
    factored: bool = False
    compiled: bool = False
    reasons: tuple[str, ...] = ()
    factors: FactorPlan | None = None

    @property
    def is_written_out(self) -> bool:
        """Whether all steps are one program, as compiled steps are whose factors grow."""
        return self.compiled and self.factors is not None and not self.factors.is_fixed


@dataclasses.dataclass(frozen=True)
class JobPlan:
    """The plans of all of a job's groups. Iterate over it once.

    Attributes:
        groups: The clients of a generator are read and planned as this is iterated.
        is_native: Whether there is one group, whose execution is `NATIVE`.
    """

    groups: Iterable[GroupPlan]
    is_native: bool = False

    def __iter__(self) -> Iterator[GroupPlan]:
        return iter(self.groups)
