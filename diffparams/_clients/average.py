"""The weighted mean of the clients' models, taken a chunk at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from diffparams._clients import weighting
from diffparams._clients.batches import in_order, select
from diffparams._core import private
from diffparams._core.model import Model, parts, stacked_flags


class Average:
    """Adds up the changes from one starting model, so that what no client changed stays exact.

    Args:
        initial: One model, or one per client.
        shares: Weights that add up to one; None for equal ones.
    """

    def __init__(self, initial: Model, shares: Tensor | None) -> None:
        self._blueprint, self._initial = parts(initial)
        self._stacked = stacked_flags(self._blueprint, self._initial)
        pairs = zip(self._initial, self._stacked, strict=True)
        self._origins = [tensor[0] if stacked else tensor for tensor, stacked in pairs]
        self._shares, self._has_zeros = shares, weighting.has_zeros(shares)
        self._totals: dict[int, Tensor] = {}
        self._finite: list[tuple[Sequence[int], Tensor]] = []

    def add(
        self, positions: Sequence[int], params: Sequence[Tensor], buffers: Sequence[Tensor]
    ) -> None:
        """Count these clients in, given their stacked parameters and buffers."""
        slots = range(len(self._initial))
        own = dict(zip(slots[self._blueprint.params], params, strict=True))
        own.update(zip(slots[self._blueprint.buffers], buffers, strict=True))
        for slot in slots:
            if self._stacked[slot] and slot not in own:
                own[slot] = select(self._initial[slot], positions)
        changes = {slot: self._change(slot, tensor) for slot, tensor in own.items()}
        finite = weighting.finite_rows(changes.values())
        self._finite.append((positions, finite))
        shares = (
            torch.ones_like(finite) if self._shares is None else select(self._shares, positions)
        )
        for slot, change in changes.items():
            if self._has_zeros:
                change = weighting.zeroed(change, weighting.ignored(shares, finite))
            # BatchNorm's statistics are constants, and its kernel refuses ones with a graph.
            constant = slot >= self._blueprint.buffers.start and not change.requires_grad
            with private.without_autocast():
                factors = (shares.detach() if constant else shares).to(change)
                part = torch.tensordot(factors, change, dims=1)
            self._totals[slot] = self._totals[slot] + part if slot in self._totals else part

    def _change(self, slot: int, stacked: Tensor) -> Tensor:
        dtype = torch.promote_types(stacked.dtype, torch.float32)
        new, old = stacked.to(dtype), self._origins[slot].to(dtype)
        if slot < self._blueprint.params.stop:
            return new - old
        # A mask may hold infinities.
        return (new - old).masked_fill((new == old) & old.isinf(), 0)

    def model(self) -> Model:
        """The mean. Counters and other whole numbers are rounded."""
        finite = in_order(self._finite, "result")
        weighting.check_finite(finite, self._shares, "trained model")
        tensors = list(self._origins)
        for slot, total in self._totals.items():
            origin, change = tensors[slot], total / len(finite) if self._shares is None else total
            if not (origin.is_floating_point() or origin.is_complex()):
                change = change.round().long()
            tensors[slot] = (origin + change).to(origin.dtype)
        return Model(self._blueprint, tensors)
