"""The weighted mean of the clients' models, taken a chunk at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from diffparams._clients import transforms, weighting
from diffparams._clients.transforms import Transform
from diffparams._map.job import Job
from diffparams._model.batches.rows import Positions, select
from diffparams._model.model import Model, parts, stacked_flags
from diffparams._ops import terms
from diffparams._ops.terms import Dense, Term
from diffparams._torch import engine
from diffparams._utils.numerics import as_real, is_differentiable, safe_sqrt


class Unformed(Protocol):
    """Some clients' values of one parameter, as the starting value plus a `change`."""

    @property
    def change(self) -> Term: ...

    def dense(self) -> Tensor:
        """The values, stacked."""


class Server(NamedTuple):
    """What is done with the clients' results. `local` names the tensors that stay with them."""

    local: tuple[str, ...]
    transform: Transform | None
    clip: Tensor | None
    drops: bool


class Received(NamedTuple):
    """Of each client: its update's norm, whether all that it made is finite, and what it keeps."""

    norms: Tensor
    finite: Tensor
    kept: Any
    local: dict[str, Tensor]


class _Change(NamedTuple):
    slot: int
    term: Term
    is_update: bool


class Average:
    """Adds up the changes from one starting model, so that what no client changed stays exact.

    Args:
        shares: The clients' weights; None for ones.
        origin: The one model that changes are counted from.

    Attributes:
        leaves_out: Whether a client that is not finite may be left out, and not be an error.
    """

    def __init__(self, job: Job, shares: Tensor | None, origin: Model, server: Server) -> None:
        self._job, self.shares, self.server = job, shares, server
        self._module_spec, self._initial = parts(job.model)
        self._stacked = stacked_flags(self._module_spec, self._initial)
        rows = zip(self._initial, parts(origin)[1], self._stacked, strict=True)
        self._origins = [common if stacked else own for own, common, stacked in rows]
        slots = range(len(self._initial))
        self._trained = [*slots[self._module_spec.params], *slots[self._module_spec.buffers]]
        self._local = [self._module_spec.slots[name] for name in server.local]
        self.leaves_out = server.drops or weighting.has_zeros(shares)
        self._totals: dict[int, Tensor] = {}

    def add(
        self, positions: Positions, params: Sequence[Tensor | Unformed], buffers: Sequence[Tensor]
    ) -> Received:
        """Count these clients in, given their stacked parameters and buffers."""
        stacked = itertools.compress(itertools.count(), self._stacked)
        firsts = {slot: select(self._initial[slot], positions) for slot in stacked}
        own: dict[int, Any] = dict(zip(self._trained, [*params, *buffers], strict=True))
        own |= {i: t for i, t in firsts.items() if i not in own}
        for slot in [slot for slot in own if self._origins[slot].is_sparse]:
            self._check_constant(slot, own.pop(slot))
        shares = select(self.shares, positions)
        if shares is None:
            shares = self._origins[0].new_ones(len(positions), dtype=torch.float32)
        squares, witnesses = [torch.zeros_like(shares)], list[Tensor]()
        local = {self._module_spec.names[slot]: own[slot] for slot in self._local}
        witnesses += [_witness(self._change(i, own.pop(i), firsts[i])) for i in self._local]

        def measured(change: _Change) -> _Change:
            if change.is_update:
                squares.append(terms.squared_norms(change.term))
            else:
                witnesses.append(_witness(change.term))
            return change

        def verdict() -> tuple[Tensor, Tensor]:
            total = sum(squares[1:], squares[0])
            return safe_sqrt(total), torch.stack([total, *witnesses]).isfinite().all(0)

        # Unless they must all be seen first, only one change exists at a time.
        changes, kept = self._changes(own, firsts), None
        if self.server.transform:
            changes, kept = self._transformed(positions, list(changes), witnesses)
        changes, factors, ignored = map(measured, changes), shares, None
        with engine.without_autocast():
            if self.leaves_out or self.server.clip is not None:
                changes, (norms, finite) = iter(list(changes)), verdict()
                if self.leaves_out:
                    ignored = ~finite if self.server.drops else weighting.ignored(shares, finite)
                    factors = shares = shares.masked_fill(ignored, 0)
                if self.server.clip is not None:
                    factors = shares * weighting.clip_factors(norms, self.server.clip)
            for slot, term, is_update in changes:
                if ignored is not None:
                    term = terms.map_tensors(partial(weighting.zeroed, chosen=ignored), term)
                weights = factors if is_update else shares
                # BatchNorm's statistics are constants, and its kernel refuses ones with a graph.
                if slot >= self._module_spec.buffers.start and not own[slot].requires_grad:
                    weights = weights.detach()
                self._totals[slot] = terms.accumulate(self._totals.get(slot), term, weights)
        return Received(*verdict(), kept, local)

    def _changes(self, own: dict[int, Any], firsts: dict[int, Tensor]) -> Iterator[_Change]:
        """Of a stack, each client's update counts from its own start, and that from the origin."""
        for slot, tensor in own.items():
            is_update = slot < self._module_spec.params.stop
            first = firsts.get(slot) if is_update else None
            yield _Change(slot, self._change(slot, tensor, first), is_update)
            if first is not None:
                yield _Change(slot, self._change(slot, first), False)

    def _transformed(
        self, positions: Positions, changes: list[_Change], witnesses: list[Tensor]
    ) -> tuple[Iterator[_Change], Any]:
        assert self.server.transform
        names, rest = self._module_spec.names, [c for c in changes if not c.is_update]
        slots = {names[change.slot]: change.slot for change in changes if change.is_update}
        with engine.without_autocast():
            raw = {names[c.slot]: c.term.dense() for c in changes if c.is_update}
        witnesses += [_witness(Dense(update)) for update in raw.values()]
        new, kept = transforms.applied(self.server.transform, self._job, positions, raw)
        sent = [_Change(slots[n], Dense(new[n].to(old.dtype)), True) for n, old in raw.items()]
        return iter(sent + rest), kept

    def _check_constant(self, slot: int, stacked: Tensor) -> None:
        new, old = stacked.coalesce(), torch.stack([self._origins[slot]] * len(stacked)).coalesce()
        if not (new.indices().equal(old.indices()) and new.values().equal(old.values())):
            raise ValueError(
                f"The clients change the sparse buffer {self._module_spec.names[slot]!r}, of which "
                "a round takes no mean. Make it dense."
            )

    def _change(self, slot: int, stacked: Tensor | Unformed, first: Tensor | None = None) -> Term:
        if not isinstance(stacked, Tensor):
            return stacked.change
        if stacked.shape[1:] != self._origins[slot].shape:
            # A buffer that got its shape in the first forward pass is counted from zero.
            if slot in self._totals:
                raise ValueError(
                    f"The clients leave the buffer {self._module_spec.names[slot]!r} with "
                    "different shapes, so it has no mean. Run the module on one batch first."
                )
            self._origins[slot] = stacked.new_zeros(stacked.shape[1:])
        first = self._origins[slot] if first is None else first
        new, old = map(weighting.at_least_single, (stacked, first))
        if slot < self._module_spec.params.stop or not stacked.is_floating_point():
            return Dense(new - old)
        # A mask may hold infinities.
        return Dense((new - old).masked_fill((new == old) & old.isinf(), 0))

    def totals(self) -> dict[int, Tensor]:
        """The weighted sum of the changes, by the index of each tensor that can have any."""
        found = {}
        for slot in sorted({*self._trained, *(i for i, own in enumerate(self._stacked) if own)}):
            if (origin := self._origins[slot]).is_sparse or slot in self._local:
                continue
            zeros = weighting.at_least_single(origin.new_zeros(())).expand(origin.shape)
            found[slot] = self._totals.get(slot, zeros).to(zeros.dtype)
        return found


def changed(
    origin: Model, totals: dict[int, Tensor], weight: Tensor, local: Sequence[str]
) -> Model:
    """`origin`, plus `total / weight` in its tensors of these indices. Counters are rounded."""
    module_spec, tensors = parts(origin)
    tensors = [
        t.clone() if n in local else t for n, t in zip(module_spec.names, tensors, strict=False)
    ]
    for slot, total in totals.items():
        # BatchNorm's kernel refuses statistics with a graph.
        old, divisor = tensors[slot], weight if total.requires_grad else weight.detach()
        old = old if old.shape == total.shape else old.new_zeros(total.shape)
        if is_differentiable(old):
            tensors[slot] = torch.addcdiv(old, total, divisor).to(old.dtype)
        else:
            tensors[slot] = (old + (total / divisor).round().long()).to(old.dtype)
    return Model(module_spec, tensors)


def _witness(change: Term) -> Tensor:
    """For each client, a real number that is finite if its change is."""
    own = as_real(change.dense().detach())
    return own.sum(tuple(range(1, own.ndim))) if own.ndim > 1 else own
