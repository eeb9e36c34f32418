"""What a workload is, and how workloads are found."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from bench import workloads

Run = Callable[[], Any]
Result = Mapping[str, Tensor]


def _same(result: Any) -> Any:
    return result


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to do a workload's job.

    Attributes:
        build: Does the set-up that a user does once, and returns the call to time. It imports its
            peer itself, so that a missing one skips this contender alone.
        read: Turns what the call returns into named tensors, outside the timing.
        expect: Turns the reference's result into this contender's, if its job is another.
        tolerance: Replaces the workload's. Give the reason in `note`.
        note: Printed beside the figures.
        warm: Whether `build` has warmed it up, so that its first call is like any other. That
            saves a slow contender the second call before the timing.
    """

    build: Callable[[], Run]
    read: Callable[[Any], Result] = _same
    expect: Callable[[Result], Result] = _same
    tolerance: float | None = None
    note: str = ""
    warm: bool = False


@dataclasses.dataclass(frozen=True)
class Workload:
    """One job, and the contenders that do it. Ours have names that start with "ours".

    Attributes:
        description: One line: the model and the sizes.
        contenders: By name, in the order of the report.
        reference: The plain contender with which every result must agree.
        baseline: The contender that speed-ups are measured over.
        tolerance: The largest relative error that a tensor of a result may have.
    """

    description: str
    contenders: Mapping[str, Contender]
    reference: str = "loop"
    baseline: str = "loop"
    tolerance: float = 1e-3


def discover() -> dict[str, Callable[[torch.device], Workload]]:
    """The `WORKLOADS` of every module in `bench/workloads/`."""
    found: dict[str, Callable[[torch.device], Workload]] = {}
    for info in pkgutil.iter_modules(workloads.__path__, f"{workloads.__name__}."):
        offered = importlib.import_module(info.name).WORKLOADS
        if taken := sorted(offered.keys() & found.keys()):
            raise ValueError(f"{info.name} defines the workload {taken[0]!r}, which exists.")
        found |= offered
    return found
