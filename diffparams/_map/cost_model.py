"""Estimate what `vmap` saves and what it costs on a CPU, for each client's pass.

The constants are nanoseconds, fitted on one core. Only their ratios matter, and a job near the
balance runs about as quickly either way.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch

from diffparams._map.client_job import Job
from diffparams._model.inspection import Profile

_PER_PASS = 300e3
"""Python's and autograd's fixed time for a forward and a backward pass."""
_PER_OP = 50e3
_PER_RECURRENT_STEP = 200e3
_VMAP_OVERHEAD = 0.3
"""The fraction that `vmap` adds to those three."""

_PER_SHARED_WEIGHT = 1.5
"""Saved for each weight that a chunk reads once for all its clients."""
_PER_FACTORED_WEIGHT = 1.0
"""Saved for each weight of which no client has a gradient or a copy."""
_PER_CLIENT_WEIGHT = 2.5
"""Spent for each weight that a chunk holds once for each client."""
_PER_CLIENT_WEIGHT_AND_RECURRENT_STEP = 0.5
_PER_STAGED_FACTOR_NUMBER = 10.0
"""Spent for each number of the factors, which each stage moves and each step copies."""

_PER_ACTIVATION = 1.0
_PER_ATTENTION_WEIGHT = 3.0
_PER_NORMALISED_NUMBER = 4.0
_PER_NORMALISED_NUMBER_CHANNELS_LAST = 12.0
"""A norm layer copies the output of a factored convolution, which has its channels last."""

_PER_CHANNELS_LAST_MULTIPLY = 0.02
"""Saved in a factored convolution."""
_PER_LSTM_MULTIPLY = 0.3
"""Spent outside oneDNN's fused LSTM."""


class Choice(NamedTuple):
    """Whether to use `vmap`, and a sentence that says why."""

    vectorise: bool
    reason: str


def compare_with_loop(
    job: Job,
    profile: Profile,
    *,
    together: float,
    factored: bool,
    in_stages: bool,
    spared_numbers: float = 0,
    factor_numbers: int = 0,
) -> Choice:
    """Choose between `vmap` and a loop.

    Args:
        together: How many clients would run at once, on average.
        factored: Whether the gradients would stay factored under `vmap`.
        in_stages: Whether the clients take unequal steps in stages.
        spared_numbers: How many numbers of the weights would stay factored through the steps.
        factor_numbers: How many numbers their factors would have.
    """
    separate_weights = in_stages or bool(job.model.batch_shape) or (job.trains and not factored)
    # A second derivative needs the loop of cells even without `vmap`.
    loses_fused_lstm = profile.recurrent > 0 and not torch.is_grad_enabled()
    python_time = _PER_PASS + _PER_OP * profile.calls
    if not loses_fused_lstm:
        python_time += _PER_RECURRENT_STEP * profile.cells

    saved = _savings(
        profile, python_time, together, factored=factored, separate_weights=separate_weights
    )
    spent = _costs(profile, python_time, together, factored=factored)
    if spared_numbers:
        per_weight = _PER_FACTORED_WEIGHT + _PER_SHARED_WEIGHT * (1 - 1 / together)
        saved["its clients keep their weights as factors"] = per_weight * spared_numbers
        profile = dataclasses.replace(profile, trainable=profile.trainable - int(spared_numbers))
    if in_stages:
        reason = "each step would copy factors that have room for the longest training"
        spent[reason] = _PER_STAGED_FACTOR_NUMBER * factor_numbers
    if separate_weights:
        reason = "each client has its own weights, which a chunk would copy"
        spent[reason] = _cost_of_separate_weights(profile, moves=in_stages and not factored)
    if loses_fused_lstm:
        cells = 2 * _PER_RECURRENT_STEP * profile.cells / together
        spent["vmap would lose the fused LSTM"] = _PER_LSTM_MULTIPLY * profile.recurrent + cells

    if sum(saved.values()) > sum(spent.values()):
        return Choice(vectorise=True, reason=f"On a CPU vmap should win, as {_largest(saved)}.")
    return Choice(vectorise=False, reason=f"On a CPU a loop should win, as {_largest(spent)}.")


def _savings(
    profile: Profile, python_time: float, together: float, *, factored: bool, separate_weights: bool
) -> dict[str, float]:
    # One client of a chunk pays for what they share, and the others are spared it.
    spared = 1 - 1 / together
    if torch.is_grad_enabled():
        # The graph's own backward pass repeats the cost.
        python_time *= 2
    shared = [linear for linear in profile.maps if not (separate_weights and linear.trainable)]
    shared_reads = _PER_SHARED_WEIGHT * sum(linear.size for linear in shared)
    savings = {
        "a chunk pays Python's cost per op once": python_time * spared,
        "its clients share each read of the weights": shared_reads * spared,
    }
    if factored:
        trainable = [linear for linear in profile.maps if linear.trainable]
        thin = sum(linear.size for linear in trainable if linear.rows * linear.sides < linear.size)
        savings["no client's gradient is made on its own"] = _PER_SHARED_WEIGHT * thin
    if factored and not separate_weights:
        convolutions = _PER_CHANNELS_LAST_MULTIPLY * profile.convolved
        savings["its convolutions run with their channels last"] = convolutions * spared
    return savings


def _costs(
    profile: Profile, python_time: float, together: float, *, factored: bool
) -> dict[str, float]:
    per_normalised = _PER_NORMALISED_NUMBER
    if factored:
        per_normalised = _PER_NORMALISED_NUMBER_CHANNELS_LAST
    return {
        "too few clients run together to pay for vmap": _VMAP_OVERHEAD * python_time / together,
        "a client's activations fill the cache on their own": _PER_ACTIVATION * profile.activations,
        "torch's norm layers are quicker outside vmap": per_normalised * profile.normalised,
        "vmap would lose the fused attention": _PER_ATTENTION_WEIGHT * profile.attended,
    }


def _cost_of_separate_weights(profile: Profile, *, moves: bool) -> float:
    copying = _PER_CLIENT_WEIGHT * profile.trainable
    if moves:
        # Each stage moves its clients' weights out of the stack and back. Steps on factored
        # gradients mostly write to the stack itself.
        copying *= 2
    return copying + _PER_CLIENT_WEIGHT_AND_RECURRENT_STEP * profile.cells * profile.dense


def _largest(times: dict[str, float]) -> str:
    return max(times, key=times.__getitem__)
