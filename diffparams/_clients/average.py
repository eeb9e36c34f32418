"""The weighted mean of the clients' models, taken a chunk at a time.

The server adds up the changes from one model, the origin, so that what no client has changed keeps
its exact value. A tensor is named by its slot, which is its index among the tensors of the Model.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._clients import finiteness, transforms, weighting
from diffparams._clients.transforms import Transform
from diffparams._clients.weighted_sum import Addend, WeightedSum, as_column
from diffparams._loops.training.results import formed_for
from diffparams._map import Job
from diffparams._model import trees
from diffparams._model.batches.rows import Positions, select
from diffparams._model.model import Model, spec_and_tensors, stacked_flags
from diffparams._ops.factored.change import Change, is_one
from diffparams._ops.terms import Dense, LowRank
from diffparams._torch import engine, functorch
from diffparams._utils.numerics import is_differentiable, is_readable, wide_dtype, widen
from diffparams._utils.pytrees import PyTree


class Quantity(enum.Enum):
    """What is added up of a tensor."""

    CHANGE = enum.auto()
    VALUE = enum.auto()
    """A buffer may move so far that its change rounds the new value away, as from infinity."""


TotalKey = tuple[Quantity, int]


class Server(NamedTuple):
    """What is done with the clients' models.

    Attributes:
        weights: The clients' shares, or None for equal ones.
        local: The names of the tensors that stay with the clients.
        origins: The origin's tensor for each slot in which the clients start differently.
    """

    weights: Tensor | None
    local: Collection[str]
    origins: Mapping[int, Tensor]
    transform: Transform | None
    clip: Tensor | None
    has_zero_weights: bool
    drop_nonfinite: bool


class Received(NamedTuple):
    """What the server keeps of each client.

    Attributes:
        norms: The norm of its update.
        finite: Whether all that it has made is finite.
        kept: The second output of the transform.
        local: Its local tensors.
    """

    norms: Tensor
    finite: Tensor
    kept: PyTree
    local: dict[str, Tensor]


class Average:
    """The running sums of a round.

    In its methods, `ends` holds by slot some clients' stacked tensors after training, and `starts`
    those before it, for the slots in which the clients start differently.
    """

    def __init__(self, job: Job, server: Server) -> None:
        self._job = job
        self._server = server
        self._templates = job.templates
        self._spec, self._initial = spec_and_tensors(job.model)
        self._origins = dict(enumerate(self._initial)) | dict(server.origins)
        self._local = [self._spec.slots[name] for name in server.local]
        flags = stacked_flags(self._spec, self._initial)
        self._stacked = [slot for slot, is_stacked in enumerate(flags) if is_stacked]
        slots = range(len(self._initial))
        self._params = slots[self._spec.params]
        self._buffers = slots[self._spec.buffers]
        self._sum: WeightedSum[TotalKey] = WeightedSum(
            clip=server.clip,
            has_zero_weights=server.has_zero_weights,
            drop_nonfinite=server.drop_nonfinite,
        )

    @property
    def totals(self) -> dict[TotalKey, Tensor]:
        """The weighted sums so far."""
        return self._sum.totals

    def add(
        self, positions: Positions, params: Sequence[Tensor | Change], buffers: Sequence[Tensor]
    ) -> Received:
        """Add some clients, given their stacked parameters and buffers after training."""
        starts = {slot: select(self._initial[slot], positions) for slot in self._stacked}
        ends, changes = self._sorted_by_form(positions, params)
        ends.update(zip(self._buffers, buffers, strict=True))
        ends = self._without_sparse(starts | ends)
        self._zero_origins_of_resized(ends)
        unmeasured = self._unmeasured(ends, starts)
        local = {self._spec.names[slot]: ends.pop(slot) for slot in self._local}
        if self._server.clip is not None and _is_differentiated(params):
            self._check_clip_is_differentiable(ends, starts)

        # Unless all must be seen first, only one parameter's update exists at a time.
        updates: Iterable[tuple[int, Tensor]] = self._updates(ends, starts, changes.keys())
        kept = None
        if self._server.transform is not None:
            raw = dict(updates)
            unmeasured += raw.values()
            updates, kept = self._transform(self._server.transform, raw, positions)

        if self._server.weights is None:
            weights = weighting.ones(len(positions), self._templates)
        else:
            weights = select(self._server.weights, positions)
        finite = None
        if unmeasured:
            finite = finiteness.finite_rows(unmeasured)
        addends = itertools.chain(
            (
                self._factored_update(slot, change, len(positions))
                for slot, change in changes.items()
            ),
            self._addends(updates, ends, starts, weights),
        )
        with engine.without_autocast():
            measures, _ = self._sum.add_clients(addends, weights, finite=finite)
        return Received(norms=measures.norms, finite=measures.finite, kept=kept, local=local)

    def _sorted_by_form(
        self, positions: Positions, params: Sequence[Tensor | Change]
    ) -> tuple[dict[int, Tensor], dict[int, Change]]:
        """Return by slot the parameters as tensors, and those whose factors are all it takes."""
        ends = {}
        changes = {}
        for slot, param in enumerate(params):
            if not isinstance(param, Change):
                ends[slot] = param
                continue
            has_own_decay = slot in self._stacked and not is_one(param.scale)
            if self._server.transform is not None or slot in self._local or has_own_decay:
                shape = self._spec.shapes[slot]
                ends[slot] = formed_for(param, self._initial[slot], shape, positions)
            else:
                changes[slot] = param
        return ends, changes

    def _factored_update(self, slot: int, change: Change, count: int) -> Addend[TotalKey]:
        """Return how far each of `count` clients has moved a weight, without forming it."""
        base = self._origins[slot]
        term = change.term()
        if term is None:
            left = base.new_zeros(count, len(base), 1)
            term = LowRank(left, base.new_zeros(count, 1, base[0].numel()))
        base_scales = None
        if not is_one(change.scale):
            base_scales = base.new_ones(count) * (change.scale - 1)
        return Addend((Quantity.CHANGE, slot), term, base=base, base_scales=base_scales)

    def _without_sparse(self, ends: dict[int, Tensor]) -> dict[int, Tensor]:
        """Leave the sparse tensors out, which must be as they were."""
        dense = {}
        for slot, end in ends.items():
            if not self._origins[slot].is_sparse:
                dense[slot] = end
            elif not _is_repeat(end, self._origins[slot]):
                raise ValueError(
                    f"The clients change the sparse buffer {self._spec.names[slot]!r}, of which a "
                    "round takes no mean. Make it dense."
                )
        return dense

    def _zero_origins_of_resized(self, ends: dict[int, Tensor]) -> None:
        """Give an origin of zeros to a buffer that got its shape in the first forward pass."""
        for slot in self._buffers:
            if slot not in ends or slot in self._local:
                continue
            shape = ends[slot].shape[1:]
            if shape == self._origins[slot].shape:
                continue
            if (Quantity.CHANGE, slot) in self.totals:
                raise ValueError(
                    f"The clients leave the buffer {self._spec.names[slot]!r} with different "
                    "shapes, so it has no mean. Run the module on one batch first."
                )
            self._origins[slot] = ends[slot].new_zeros(shape)

    def _start(self, slot: int, end: Tensor, starts: dict[int, Tensor]) -> Tensor:
        """Return what the clients started from, in a shape that broadcasts against `end`."""
        start = starts.get(slot)
        if start is None or start.shape != end.shape:
            return self._origins[slot]
        return start

    def _unmeasured(self, ends: dict[int, Tensor], starts: dict[int, Tensor]) -> list[Tensor]:
        """Return the stacks whose NaNs the norm of an update may miss, with zeros where unchanged.

        Those are the buffers, and the local and the frozen parameters.
        """
        stacks = []
        for slot, end in ends.items():
            is_update = slot in self._params and slot not in self._local
            if is_differentiable(end) and not is_update:
                # A mask may hold infinities from the start.
                stacks.append(end.masked_fill(end == self._start(slot, end, starts), 0))
        return stacks

    def _check_clip_is_differentiable(
        self, ends: dict[int, Tensor], starts: dict[int, Tensor]
    ) -> None:
        """Refuse a buffer that counts in the norm, and that has moved.

        A graph on it proves nothing, since a method such as `Checkpoint` gives one to every result.
        """
        for slot in self._buffers:
            end = ends.get(slot)
            if end is None or not is_differentiable(end):
                continue
            has_moved = (end != self._start(slot, end, starts)).any()
            if not is_readable(has_moved) or has_moved:
                raise RuntimeError(
                    f"With clip, the buffer {self._spec.names[slot]!r} counts in the norm of each "
                    "update. Autograd does not follow running statistics, so the gradient through "
                    "the clip would be wrong. Keep the buffer in local=, or put its layer in eval "
                    "mode."
                )

    def _updates(
        self, ends: dict[int, Tensor], starts: dict[int, Tensor], factored: Collection[int]
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield each dense parameter's slot, and how far each client has moved it."""
        for slot in self._params:
            if slot in ends and slot not in factored:
                yield slot, widen(ends[slot]) - widen(self._start(slot, ends[slot], starts))

    def _transform(
        self, transform: Transform, updates: dict[int, Tensor], positions: Positions
    ) -> tuple[list[tuple[int, Tensor]], PyTree]:
        names = self._spec.names
        by_name = {names[slot]: update for slot, update in updates.items()}
        sent, kept = transforms.apply(transform, by_name, self._job, positions)
        return [(slot, sent[names[slot]].to(old.dtype)) for slot, old in updates.items()], kept

    def _addends(
        self,
        updates: Iterable[tuple[int, Tensor]],
        ends: dict[int, Tensor],
        starts: dict[int, Tensor],
        weights: Tensor,
    ) -> Iterator[Addend[TotalKey]]:
        for slot, update in updates:
            yield Addend((Quantity.CHANGE, slot), Dense(update))
        for slot, end in ends.items():
            if slot in self._buffers:
                yield from self._buffer_addends(slot, end, starts, weights)
            elif slot in starts:
                yield self._unclipped_change(slot, starts[slot])

    def _buffer_addends(
        self, slot: int, end: Tensor, starts: dict[int, Tensor], weights: Tensor
    ) -> Iterator[Addend[TotalKey]]:
        if not is_differentiable(end):
            yield self._unclipped_change(slot, end)
            return

        # BatchNorm's statistics are constants, and its kernel refuses ones with a graph.
        constant = not functorch.needs_grad(end)
        if self._server.clip is not None:
            start = self._start(slot, end, starts)
            yield Addend((Quantity.CHANGE, slot), Dense(_change(end, start)), constant=constant)
            if start is starts.get(slot):
                yield self._unclipped_change(slot, start)
            return

        yield self._unclipped_change(slot, end)
        if self._server.has_zero_weights:
            # Zero times infinity would be NaN.
            end = end.masked_fill(end.isinf() & as_column(weights == 0, end), 0)
        yield Addend((Quantity.VALUE, slot), Dense(end), clipped=False, constant=constant)

    def _unclipped_change(self, slot: int, stack: Tensor) -> Addend[TotalKey]:
        """Return the distance of `stack` from the origin, which is no part of a client's update."""
        constant = slot >= self._spec.buffers.start and not functorch.needs_grad(stack)
        change = Dense(_change(stack, self._origins[slot]))
        return Addend((Quantity.CHANGE, slot), change, clipped=False, constant=constant)


class Sums(NamedTuple):
    """The sums of a round, by slot.

    Attributes:
        weight: The sum of the weights of the clients that count.
    """

    changes: dict[int, Tensor]
    values: dict[int, Tensor]
    weight: Tensor


def to_sums(totals: Mapping[TotalKey, Tensor], weight: Tensor) -> Sums:
    """Sort the `totals` of an `Average` by what they add up."""
    by_quantity: dict[Quantity, dict[int, Tensor]] = {quantity: {} for quantity in Quantity}
    # All ranks need one order, whichever weights each has kept factored.
    for quantity, slot in sorted(totals, key=lambda key: key[1]):
        by_quantity[quantity][slot] = totals[quantity, slot]
    return Sums(
        changes=by_quantity[Quantity.CHANGE], values=by_quantity[Quantity.VALUE], weight=weight
    )


def mean_model(
    model: Model, origins: Mapping[int, Tensor], sums: Sums, local: Collection[str]
) -> Model:
    """Return the mean of the clients' models.

    Args:
        model: The server's model, of whose `local` tensors the result has copies.
        origins: As in `Server`.
    """
    module_spec, initial = spec_and_tensors(model)
    tensors = [origins.get(slot, tensor) for slot, tensor in enumerate(initial)]
    for name in local:
        slot = module_spec.slots[name]
        tensors[slot] = tensors[slot].clone()

    for slot, change in sums.changes.items():
        old = tensors[slot]
        if old.shape != change.shape:
            old = old.new_zeros(change.shape)
        weight = sums.weight
        if slot >= module_spec.buffers.start and not functorch.needs_grad(change):
            weight = weight.detach()
        tensors[slot] = _mean(old, change, sums.values.get(slot), weight).to(old.dtype)
    return Model(module_spec, tensors)


def _mean(old: Tensor, change: Tensor, value: Tensor | None, weight: Tensor) -> Tensor:
    if not is_differentiable(old):
        return old + (change / weight).round().long()
    mean = torch.addcdiv(old, change, weight)
    if value is None:
        return mean
    # Both formulas give the mean. The first is exact near `old`, and the second far from it.
    is_near = (change / weight).abs() < old.abs() / 2
    return torch.where(is_near, mean, value / weight)


def _change(new: Tensor, old: Tensor) -> Tensor:
    """Return `new - old` in at least single precision. An infinity that has stayed gives zero."""
    if not is_differentiable(new):
        # A large counter would lose its steps as a float.
        return (new.long() - old.long()).to(wide_dtype(new.dtype))
    return (widen(new) - widen(old)).masked_fill((new == old) & old.isinf(), 0)


def _is_differentiated(params: Sequence[Tensor | Change]) -> bool:
    """Return whether a derivative of the trained `params` may be taken."""
    if functorch.forward_mode_active():
        return True
    return torch.is_grad_enabled() and any(map(functorch.needs_grad, trees.tensors_in(params)))


def _is_repeat(stack: Tensor, sparse: Tensor) -> bool:
    """Return whether each member of the sparse `stack` equals the tensor `sparse`."""
    actual = stack.coalesce()
    expected = torch.stack([sparse for _ in range(len(stack))]).coalesce()
    return actual.indices().equal(expected.indices()) and actual.values().equal(expected.values())
