"""Backward passes for many cotangents at once, as under `vmap` or `is_grads_batched=True`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from diffparams._model.vectorise import vmap_or_loop
from diffparams._ops.batching import Axes, Pullback, VmapInfo, leading_axes, without_legacy_vmap
from diffparams._torch import functorch
from diffparams._torch.engine import FunctionContext

Grads = Sequence[Tensor | None]


def mapped(pullback: Pullback, cotangents: Sequence[Tensor], *, unit: str = "queries") -> Grads:
    """Return `pullback` of each row of `cotangents`, stacked. It loops if `vmap` fails."""
    has_one_row = len(cotangents[0]) == 1
    return vmap_or_loop(
        pullback,
        list(cotangents),
        key=mapped,
        vmap=False if has_one_row else None,
        # What the backward pass recomputes must draw the same random numbers for every row.
        randomness="same",
        unit=unit,
    )


def one_by_one(pullback: Pullback, cotangents: Grads) -> Grads:
    """Run a `pullback` that takes only plain tensors, once for each cotangent that is mapped."""
    if not (functorch.transforms_active() or functorch.in_legacy_vmap()):
        return pullback(cotangents)
    return without_legacy_vmap(lambda seeds: _OneByOne.apply(pullback, *seeds), cotangents)


class _OneByOne(torch.autograd.Function):
    """Calls a pullback with no graph. It exists for its `vmap` rule, which is a loop."""

    @staticmethod
    def forward(pullback: Pullback, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(pullback(cotangents))

    @staticmethod
    def setup_context(ctx: FunctionContext, inputs: object, output: object) -> None:
        """Save nothing."""

    @staticmethod
    def vmap(
        info: VmapInfo, axes: Axes, pullback: Pullback, *cotangents: Tensor | None
    ) -> tuple[Grads, Axes]:
        rows = []
        for index in range(info.batch_size):
            row = []
            for cotangent, axis in zip(cotangents, axes[1:], strict=True):
                if cotangent is not None and axis is not None:
                    cotangent = cotangent.select(axis, index)
                row.append(cotangent)
            rows.append(one_by_one(pullback, row))
        columns = zip(*rows, strict=True)
        grads = tuple(None if column[0] is None else torch.stack(column) for column in columns)
        return grads, leading_axes(grads)
