"""Pieces of `vmap` for the rules of Functions, and for backward passes with many cotangents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from diffparams._ops.derivatives import FlatFunction
from diffparams._torch import legacy_vmap

Axes = Sequence[int | None]
"""For each argument, the axis that `vmap` maps, or None if it is shared."""
Pullback = Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]
"""From the cotangents of some outputs to the gradients of their inputs."""


class VmapInfo(Protocol):
    """The first argument of a Function's `vmap` rule."""

    batch_size: int
    randomness: str


def batch_first(tensor: Tensor, axis: int | None, batch_size: int) -> Tensor:
    """Return an argument of a `vmap` rule with a batch axis at 0, whether or not it had one."""
    if axis is None:
        return tensor.expand(batch_size, *tensor.shape)
    return tensor.movedim(axis, 0)


def leading_axes(tensors: Sequence[Tensor | None]) -> tuple[int | None, ...]:
    """Return the `Axes` of tensors that all have a batch axis at 0, and of which some are None."""
    return tuple(None if tensor is None else 0 for tensor in tensors)


def vmap_flat(function: FlatFunction, axes: Axes, *, randomness: str) -> FlatFunction:
    """Return `torch.func.vmap` of a function whose results may be None."""

    def mapped(*tensors: Tensor | None) -> list[Tensor | None]:
        is_present: list[bool] = []

        def without_nones(*member: Tensor | None) -> list[Tensor]:
            results = function(*member)
            is_present.extend(result is not None for result in results)
            return [result for result in results if result is not None]

        stacked = iter(torch.func.vmap(without_nones, tuple(axes), randomness=randomness)(*tensors))
        return [next(stacked) if present else None for present in is_present]

    return mapped


def without_legacy_vmap(
    pullback: Pullback, cotangents: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """Return `pullback(cotangents)`, with `torch.func.vmap` in place of `is_grads_batched`'s.

    That older `vmap` refuses random ops and detaching, and cannot be left for a while.
    """
    level = legacy_vmap.level_of(cotangents)
    if level is None:
        return pullback(cotangents)
    stacked, axes = legacy_vmap.unwrapped(cotangents, level)
    # What the pullback recomputes must draw the same random numbers for every cotangent.
    mapped = vmap_flat(lambda *member: pullback(member), axes, randomness="same")
    with legacy_vmap.suspended():
        grads = mapped(*stacked)
    return [None if grad is None else legacy_vmap.wrapped(grad, level) for grad in grads]
