"""Plain SGD with no graph, which never makes the gradients.

A linear map's weight stays one shared matrix plus the factors of its steps, for as long as those
are the smaller. To any other weight, each term is added in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._clients import terms
from diffparams._clients.factored import recorder
from diffparams._clients.factored.drift import Drift
from diffparams._clients.factored.factors import Outer
from diffparams._clients.gradients import Outputs
from diffparams._clients.terms import Terms
from diffparams._loops import inner
from diffparams._loops.inner import Carry, Learner
from diffparams._map.executor import Chunk
from diffparams._model import trees
from diffparams._model.model import parts, stacked_flags, with_tensors
from diffparams._model.vectorise import vmapped
from diffparams._torch import functorch
from diffparams._utils import scope

_WORTH_FACTORS = 2**14
"""On a weight with fewer entries, the factors' extra ops cost more than they save."""


def train(
    learner: Learner, chunk: Chunk, carry: Carry, steps: int, spends: bool
) -> tuple[Carry, Outputs]:
    """As `inner.train` for a stacked chunk, but with a `Drift` for some weights.

    If it `spends` the carry, it writes to the parameters of that.
    """
    rate: Any = learner.updater.lr
    pairs = zip(carry.params, stacked_flags(*parts(chunk.model)), strict=False)
    weights = [_Weight(param, not (stacked or spends), steps, spends) for param, stacked in pairs]
    written: set[int] = set()

    def apart(tensor: Tensor) -> Tensor:
        """One weight may be the input of another's use."""
        return tensor.clone() if functorch.storage_id(tensor) in written else tensor

    buffers, outputs = carry.buffers, []
    with scope.Scope(differentiable=True):
        for batch in inner.batches(chunk.batch, steps, axis=1):
            model = with_tensors(chunk.model, params=[w.value for w in weights], buffers=buffers)
            changes = {slot: w.change for slot, w in enumerate(weights) if w.change}
            own = Chunk(model, batch, chunk.client_args, changes)
            found = vmapped(recorder.gradient, own, learner.objective)
            written = {functorch.storage_id(w.value) for w in weights if w.is_ours}
            buffers = list(map(apart, found.buffers))
            outputs.append(trees.map_tensors(apart, found.outputs))
            addends = [[terms.apply(apart, term) for term in own] for own in found.terms]
            for weight, own_terms in zip(weights, addends, strict=True):
                weight.add(own_terms, -rate)
    params: list[Any] = [weight.result() for weight in weights]
    return Carry(params, buffers, carry.state), inner.over_time(outputs, axis=1)


class _Weight:
    """One parameter of all the clients: `value`, shared or stacked, plus `change` if any."""

    def __init__(self, stacked: Tensor, one_start: bool, steps: int, is_ours: bool) -> None:
        self._shape, self._steps = stacked.shape, steps
        self.value = stacked[0] if one_start and not stacked.stride(0) else stacked
        self.change: Outer | None = None
        self._room: Sequence[Tensor] = ()
        self.is_ours = is_ours
        """Whether `value` is a copy, which may be written."""

    def add(self, addends: Terms, factor: float) -> None:
        only = addends[0] if len(addends) == 1 else None
        if not addends or (isinstance(only, Outer) and self._append(only, factor)):
            return
        if not self.is_ours:
            new = self.result().dense() if self.change else self.result()
            self.value, self.change, self._room, self.is_ours = new, None, (), True
        for term in addends:
            term.add_to(self.value, factor)

    def _append(self, term: Outer, factor: float) -> bool:
        """Add the term to the factors, if they stay smaller than the weight."""
        value, (count, rows, _) = self.value, term.left.shape
        shared = value.ndim < len(self._shape)
        # In half precision, rounding each step's weights is part of the result.
        if not shared or value.numel() < _WORTH_FACTORS or value.itemsize < 4:
            return False
        start = self.change.left.shape[1] if self.change else 0
        if not start:
            most = min(self._steps * rows, value.numel() // sum(value.shape))
            self._room = [value.new_empty(count, most, side) for side in value.shape]
        left, right = self._room
        if (stop := start + rows) > left.shape[1]:
            return False
        torch.mul(term.left, factor, out=left[:, start:stop])
        right[:, start:stop] = term.right
        self.change = Outer(left[:, :stop], right[:, :stop])
        return True

    def result(self) -> Any:
        """A `Drift`, or a stacked tensor that shares no memory with the caller's."""
        if self.change:
            return Drift(self.value, self.change)
        if self.is_ours:
            return self.value
        return self.value.expand(self._shape).clone(memory_format=torch.contiguous_format)
