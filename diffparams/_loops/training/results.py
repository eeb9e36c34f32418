"""Make the result of a verb from trained states, some of whose weights may be factored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._loops.training.factored import MOMENTUM
from diffparams._loops.training.records import Deferred, TrainState
from diffparams._model import trees
from diffparams._model.batches import rows
from diffparams._model.batches.rows import Part, Positions
from diffparams._model.model import Model, bases_of, spec_of, with_tensors
from diffparams._ops.factored import Change
from diffparams._ops.terms import LowRank, Rows
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree


class _FactoredMomentum(NamedTuple):
    """Some clients' momenta for one weight, with all that it takes to form them."""

    change: Change
    base: Tensor
    shape: tuple[int, ...]
    client_count: int

    def dense(self) -> Tensor:
        with torch.enable_grad():
            momentum = self.change.dense(self.base, self.shape)
            return momentum.expand(self.client_count, *self.shape).contiguous()


def model_and_state(state: TrainState, initial: Model, count: int) -> tuple[Model, PyTree]:
    """Return the trained models of `count` clients, and their updater's state for `when_read`.

    The base of each factored weight is copied, since an optimiser may step the module.
    """
    if not state.changes:
        return state.to_model(initial), state.updater_state
    spec = spec_of(initial)
    bases = list(bases_of(initial)[spec.params])
    updater_state = dict(state.updater_state)
    for slot in state.changes:
        bases[slot] = bases[slot].clone()
        slots = updater_state[spec.names[slot]]
        if MOMENTUM in slots:
            shape = tuple(spec.shapes[slot])
            momentum = _FactoredMomentum(slots[MOMENTUM], bases[slot], shape, count)
            updater_state[spec.names[slot]] = slots | {MOMENTUM: momentum}
    return state.to_model(with_tensors(initial, params=bases)), updater_state


def formed_state(updater_state: PyTree) -> PyTree:
    """Return an updater's state from `model_and_state`, as the user gets it."""
    return pytrees.map_nodes(_FactoredMomentum.dense, updater_state, _FactoredMomentum)


def when_read(updater_state: PyTree) -> PyTree:
    """Return `formed_state` for a field of `Adapted`, which forms a momentum only if it is read."""
    if not pytrees.nodes_of_type(updater_state, _FactoredMomentum):
        return updater_state
    return Deferred(formed_state, updater_state)


def alike(parts: Sequence[Part], initial: Model) -> list[Part]:
    """Give the `state` in each of the parts one form, so that they can be joined.

    Clients of other shapes have other plans. A weight that some have formed is formed for all, and
    otherwise the smaller factors are filled up with zeros.
    """
    states = [tree.state for _, tree in parts]
    if len(parts) == 1 or not any(state is not None and state.changes for state in states):
        return list(parts)

    spec = spec_of(initial)
    states = [trees.map_tensors(lambda tensor: tensor, state) for state in states]
    places = [positions for positions, _ in parts]
    for slot in {slot for state in states for slot in state.changes}:
        weight = _Weight(bases_of(initial)[slot], spec.shapes[slot], places)
        params = weight.alike([state.params[slot] for state in states])
        for state, param in zip(states, params, strict=True):
            state.params[slot] = param
        slots = [state.updater_state[spec.names[slot]] for state in states]
        if MOMENTUM in slots[0]:
            momenta = weight.alike([own[MOMENTUM] for own in slots])
            for own, momentum in zip(slots, momenta, strict=True):
                own[MOMENTUM] = momentum
    return [
        (positions, tree._replace(state=state))
        for (positions, tree), state in zip(parts, states, strict=True)
    ]


def formed_for(change: Change, base: Tensor, shape: torch.Size, positions: Positions) -> Tensor:
    """Return the stacked weights of the clients at `positions`, from the `base` of all clients."""
    if base.ndim > len(shape):
        base = rows.select(base, positions)
    return change.dense(base, shape).expand(len(positions), *shape)


class _Weight(NamedTuple):
    """One parameter's base and shape, and the positions of the clients in each part."""

    base: Tensor
    shape: torch.Size
    places: Sequence[Positions]

    def alike(self, values: Sequence[Tensor | Change]) -> Sequence[Tensor | Change]:
        """Return each part's value in the form that all of them can take."""
        changes = [value for value in values if isinstance(value, Change)]
        if len(changes) < len(values):
            return [
                formed_for(value, self.base, self.shape, positions)
                if isinstance(value, Change)
                else value
                for value, positions in zip(values, self.places, strict=True)
            ]

        products = [change.low_rank for change in changes if change.low_rank is not None]
        lookups = [change.rows for change in changes if change.rows is not None]
        rank = max((product.right.shape[1] for product in products), default=0)
        lookup_count = max((lookup.ids.shape[1] for lookup in lookups), default=0)
        scales = [change.scale for change in changes]
        has_one_scale = not trees.tensors_in(scales) and len(set(scales)) == 1
        padded = []
        for change, positions in zip(changes, self.places, strict=True):
            count = len(positions)
            scale = change.scale
            if not has_one_scale:
                scale = self.base.new_ones(count) * scale
            low_rank = self._padded_product(change.low_rank, count, rank) if products else None
            looked_up = self._padded_rows(change.rows, count, lookup_count) if lookups else None
            padded.append(Change(scale=scale, low_rank=low_rank, rows=looked_up))
        return padded

    def _padded_product(self, product: LowRank | None, count: int, rank: int) -> LowRank:
        if product is None:
            left = self.base.new_zeros(count, self.shape[0], 0)
            product = LowRank(left, self.base.new_zeros(count, 0, self.shape[1:].numel()))
        missing = rank - product.right.shape[1]
        return LowRank(F.pad(product.left, (0, missing)), F.pad(product.right, (0, 0, 0, missing)))

    def _padded_rows(self, lookup: Rows | None, count: int, length: int) -> Rows:
        if lookup is None:
            ids = self.base.new_zeros(count, 0, dtype=torch.int64)
            lookup = Rows(ids, self.base.new_zeros(count, 0, self.shape[1]), self.shape[0])
        missing = length - lookup.ids.shape[1]
        ids = F.pad(lookup.ids, (0, missing))
        return lookup._replace(ids=ids, rows=F.pad(lookup.rows, (0, 0, 0, missing)))
