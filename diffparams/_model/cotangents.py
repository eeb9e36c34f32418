"""Backward passes for many cotangents at once, as under `vmap` or `is_grads_batched=True`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._model.vectorise import Attempt
from diffparams._torch import functorch, legacy_vmap
from diffparams._utils import scope

Grads = Sequence[Tensor | None]
Pullback = Callable[[Grads], Grads]


def _vmapped(pullback: Pullback, seeds: Grads, axes: Sequence[int | None]) -> Grads:
    """What it recomputes must draw the same random numbers for all."""
    present: list[bool] = []

    def one(*own: Tensor | None) -> list[Tensor]:
        found = pullback(own)
        present[:] = [grad is not None for grad in found]
        return [grad for grad in found if grad is not None]

    grads = iter(torch.func.vmap(one, tuple(axes), randomness="same")(*seeds))
    return [next(grads) if flag else None for flag in present]


def _looped(pullback: Pullback, seeds: Grads, axes: Sequence[int | None], count: int) -> Grads:
    pairs: Any = list(zip(seeds, axes, strict=True))
    rows = [pullback([t if a is None else t.select(a, i) for t, a in pairs]) for i in range(count)]
    columns: Any = zip(*rows, strict=True)
    return [None if column[0] is None else torch.stack(column) for column in columns]


def mapped(pullback: Pullback, seeds: Sequence[Tensor]) -> Grads:
    """Over axis 0 of the seeds; in a loop, with a warning, if `vmap` fails. It may run twice."""
    axes, count = [0] * len(seeds), len(seeds[0])
    with scope.Scope() as call:
        if count > 1 and not (attempt := Attempt(call, mapped)).has_failed:
            with attempt, _failing_as_vmap():
                return _vmapped(pullback, seeds, axes)
            assert attempt.fallback_reason
            call.note(attempt.fallback_reason, "in a loop over the queries")
        return _looped(pullback, seeds, axes, count)


@contextlib.contextmanager
def _failing_as_vmap() -> Any:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise scope.Unvectorisable(str(error)) from error


def under_new_vmap(pullback: Pullback, seeds: Grads) -> Grads:
    """`pullback(seeds)`, with `torch.func.vmap` in place of the one of `is_grads_batched`.

    That older one refuses random ops and detaching, and cannot be left for a while.
    """
    if (level := legacy_vmap.level_of(seeds)) is None:
        return pullback(seeds)
    plain, axes = legacy_vmap.unwrapped(seeds, level)
    with legacy_vmap.suspended():
        found = _vmapped(pullback, plain, axes)
    return [grad if grad is None else legacy_vmap.wrapped(grad, level) for grad in found]


def one_by_one(pullback: Pullback, seeds: Grads) -> Grads:
    """For a `pullback` that takes plain tensors alone: it runs once for each mapped cotangent."""
    if not (functorch.transforms_active() or functorch.in_legacy_vmap()):
        return pullback(seeds)
    return under_new_vmap(lambda own: _OneByOne.apply(pullback, *own), seeds)


class _OneByOne(torch.autograd.Function):
    @staticmethod
    def forward(pullback: Pullback, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(pullback(seeds))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """It runs without a graph."""

    @staticmethod
    def vmap(info: Any, axes: Any, pullback: Pullback, *seeds: Tensor | None) -> Any:
        found = _looped(lambda own: one_by_one(pullback, own), seeds, axes[1:], info.batch_size)
        return tuple(found), tuple(None if grad is None else 0 for grad in found)
