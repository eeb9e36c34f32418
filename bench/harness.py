"""Check every contender of a workload, then time them in turns."""

from __future__ import annotations

import dataclasses
import gc
import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from bench import machine
from bench.workload import Contender, Result, Run, Workload

_SAMPLE_SECONDS = 0.03
_MAX_ROUNDS = 50


@dataclasses.dataclass
class Row:
    """One contender's figures. Only one whose `status` is "ok" is timed."""

    name: str
    status: str = "ok"
    note: str = ""
    error: float | None = None
    first_call_seconds: float | None = None
    peak_bytes: int | None = None
    samples: list[float] = dataclasses.field(default_factory=list)

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    def speedup(self, other: Row | None) -> float | None:
        """The median of the ratios within each round, in which the machine's drift cancels."""
        if other is None or not (self.samples and other.samples):
            return None
        return statistics.median(b / a for a, b in zip(self.samples, other.samples, strict=True))


def relative_error(result: Result, expected: Result) -> float:
    """The error of the worst tensor; infinite for a wrong name, a wrong shape or a NaN."""
    if {k: v.shape for k, v in result.items()} != {k: v.shape for k, v in expected.items()}:
        return math.inf
    norms = {name: tensor.norm().item() for name, tensor in expected.items()}
    # A gradient that is zero in theory, as of a bias before BatchNorm, is only rounding noise.
    floor = 1e-3 * max(norms.values()) or 1.0
    errors = [
        (result[name].to(tensor.device) - tensor).norm().item() / max(norms[name], floor)
        for name, tensor in expected.items()
    ]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def measure(
    workload: Workload, names: Sequence[str], device: torch.device, seconds: float
) -> list[Row]:
    """The figures of the named contenders, from about `seconds` of timing."""
    reference = workload.contenders[workload.reference]
    rows = {name: Row(name, note=workload.contenders[name].note) for name in names}
    # A reference may take many seconds, so the call that gives its result is also its first call.
    runs = {workload.reference: reference.build()}
    result = _first_call(rows.get(workload.reference, Row("")), runs[workload.reference], device)
    expected = {name: tensor.detach().clone() for name, tensor in reference.read(result).items()}
    del result
    for name, row in tqdm(rows.items(), "checking", leave=False, disable=None):
        contender = workload.contenders[name]
        try:
            runs[name] = runs.get(name) or contender.build()
            _check(row, contender, runs[name], contender.expect(expected), device)
        except ModuleNotFoundError as error:
            row.status, row.note = "skipped", f"{error.name} is not installed"
        except Exception as error:
            row.status, row.note = "failed", f"{type(error).__name__}: {error}"
        else:
            limit = workload.tolerance if contender.tolerance is None else contender.tolerance
            if row.error > limit:
                row.status, row.note = "wrong", f"off by {row.error:.2g}; the limit is {limit:g}"
    right = [(row, runs[name]) for name, row in rows.items() if row.status == "ok"]
    time_in_turns(right, device, seconds)
    return list(rows.values())


def _first_call(row: Row, run: Run, device: torch.device) -> Any:
    def timed() -> Any:
        start = machine.wall_clock(device)
        result = run()
        row.first_call_seconds = machine.wall_clock(device) - start
        return result

    return _weighed(row, timed, device)


def _weighed(row: Row, run: Run, device: torch.device) -> Any:
    result, peak = machine.with_peak_bytes(run, device)
    if device.type == "cpu" or not row.name.startswith("jax"):
        row.peak_bytes = peak
    return result


def _check(
    row: Row, contender: Contender, run: Run, expected: Result, device: torch.device
) -> None:
    """Check two calls: the later ones take another path than the first, and see what it left."""
    row.error = 0.0
    if row.first_call_seconds is None:
        # Held through the second call, which could otherwise reuse its memory without it counting.
        first = _first_call(row, run, device)
        row.error = relative_error(contender.read(first), expected)
    if not contender.warm:
        second = relative_error(contender.read(_weighed(row, run, device)), expected)
        row.error = max(row.error, second)


def time_in_turns(
    runs: list[tuple[Row, Run]],
    device: torch.device,
    seconds: float,
    sample_seconds: float = _SAMPLE_SECONDS,
) -> None:
    """Add a sample to each row in each round, for about `seconds`."""
    # The collector stays on, as for a user, but need not walk what the other peers imported.
    gc.collect()
    gc.freeze()
    deadline = time.perf_counter() + seconds
    for turn in tqdm(range(_MAX_ROUNDS), "timing", leave=False, disable=None):
        if turn and time.perf_counter() > deadline:
            break
        for row, run in runs if turn % 2 else reversed(runs):
            row.samples.append(_sample(run, device, sample_seconds))
    gc.unfreeze()


def _sample(run: Run, device: torch.device, least_seconds: float) -> float:
    """Seconds per call. A short call is repeated, and the first, with cold caches, left out."""
    once = _mean_seconds(run, 1, device)
    if once >= least_seconds:
        return once
    return _mean_seconds(run, math.ceil(least_seconds / max(once, 1e-5)), device)


def _mean_seconds(run: Run, calls: int, device: torch.device) -> float:
    start, queues = machine.clock(device), device.type != "cpu"
    for _ in range(calls):
        run()
        if queues:
            # JAX's contenders wait for each result, so all do.
            torch.accelerator.synchronize(device)
    return (machine.clock(device) - start) / calls
