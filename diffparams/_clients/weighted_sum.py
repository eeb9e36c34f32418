"""The weighted sum over clients, with its clip and its policy for results that are not finite.

With client `i`'s vector `g[i]`, it is the sum of `weights[i] * min(1, clip / |g[i]|) * g[i]`. A
vector comes in parts, such as one for each parameter. Adding some clients takes three steps:
measure their norms, weigh them, and add each part to its total.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from diffparams._ops import terms
from diffparams._ops.factored.norms import squared_norms_with_base
from diffparams._ops.terms import Compact, Dense, SquaredNorms
from diffparams._utils.numerics import records_derivatives, safe_sqrt

Key = TypeVar("Key", bound=Hashable)


class Addend(NamedTuple, Generic[Key]):
    """One part of some clients' vectors.

    Attributes:
        key: The total that it is added to.
        term: The values, with the clients along axis 0.
        clipped: Whether it counts in the clients' norms, and so is scaled by the clip.
        constant: Whether its total must get no graph from the weights or the clip.
        base: If the term is of a weight that counts as a matrix, that weight.
        base_scales: For each client, how many times `base` its values have beside the term.
    """

    key: Key
    term: Compact
    clipped: bool = True
    constant: bool = False
    base: Tensor | None = None
    base_scales: Tensor | None = None

    def measure(self, norms: SquaredNorms[Key]) -> None:
        """Add the squared norm of each client's values to `norms`, if they are clipped."""
        if not self.clipped:
            return
        term = terms.widen(self.term)
        if self.base is None or self.base_scales is None:
            norms.add(self.key, term)
        else:
            norms.add_known(self.key, squared_norms_with_base(term, self.base_scales, self.base))


class Measures(NamedTuple, Generic[Key]):
    """The sizes of some clients' vectors, each of shape `[clients]`.

    Attributes:
        norms: The norm over all clipped addends.
        squared_norms: The squared norm of each clipped addend.
        finite: Whether the client's result is finite.
    """

    norms: Tensor
    squared_norms: dict[Key, Tensor]
    finite: Tensor


class Scales(NamedTuple, Generic[Key]):
    """What some clients' addends are multiplied by, each of shape `[clients]`.

    Attributes:
        weights: The scales of the addends that are not clipped.
        clipped: The scales of the others, for all keys or for each. None stands for `weights`.
        left_out: The clients whose addends are replaced by zeros, since zero times NaN is NaN.
    """

    weights: Tensor
    clipped: Tensor | dict[Key, Tensor] | None = None
    left_out: Tensor | None = None

    def of(self, addend: Addend[Key]) -> Tensor:
        """Return the scales of one addend."""
        if self.clipped is None or not addend.clipped:
            scales = self.weights
        elif isinstance(self.clipped, Tensor):
            scales = self.clipped
        else:
            scales = self.clipped[addend.key]
        return scales.detach() if addend.constant else scales

    def mask(self, term: Compact) -> Compact:
        """Return `term` with zeros for the clients that are left out."""
        left_out = self.left_out
        if left_out is None:
            return term
        return terms.map_tensors(lambda rows: rows.masked_fill(as_column(left_out, rows), 0), term)


class WeightedSum(Generic[Key]):
    """Running totals, to which clients are added a chunk at a time. Autocast must be off.

    Args:
        clip: The bound on a client's norm, or a bound on each addend's norm by its key.
        has_zero_weights: Leave out a client of weight zero whose result is not finite.
        drop_nonfinite: Leave out every client whose result is not finite. Otherwise such a client
            spoils the totals, and the caller raises with `check_finite`.
        totals: Earlier totals, which are then added to.

    Attributes:
        totals: The sum for each key that has had an addend, in at least single precision.
    """

    def __init__(
        self,
        *,
        clip: Tensor | Mapping[Key, Tensor] | None = None,
        has_zero_weights: bool = False,
        drop_nonfinite: bool = False,
        totals: dict[Key, Tensor] | None = None,
    ) -> None:
        self.totals = {} if totals is None else totals
        self._clip = clip
        self._drop_nonfinite = drop_nonfinite
        self._may_leave_out = has_zero_weights or drop_nonfinite

    def add_clients(
        self, addends: Iterable[Addend[Key]], weights: Tensor, *, finite: Tensor | None = None
    ) -> tuple[Measures[Key], Scales[Key]]:
        """Measure, weigh and add some clients.

        Args:
            addends: The parts of their vectors. Unless the scales depend on the norms, only one
                is held at a time, so a generator saves memory.
            weights: Their weights.
            finite: For each client, whether all is finite that its norm does not cover.
        """
        norms: SquaredNorms[Key] = SquaredNorms()
        if self._clip is None and not self._may_leave_out:
            scales: Scales[Key] = Scales(weights)
            for addend in addends:
                addend.measure(norms)
                self.add(addend, scales)
            return _measure(norms, weights, finite), scales

        addends = list(addends)
        for addend in addends:
            addend.measure(norms)
        measures = _measure(norms, weights, finite)
        scales = self._weigh(measures, weights)
        for addend in addends:
            self.add(addend, scales)
        return measures, scales

    def add(self, addend: Addend[Key], scales: Scales[Key]) -> None:
        """Add one part of some clients whose scales are known."""
        term = scales.mask(terms.widen(addend.term))
        total = self.totals.get(addend.key)
        if addend.base is None:
            self.totals[addend.key] = terms.accumulate(total, term, scales.of(addend))
            return

        matrix = None if total is None else total.flatten(1)
        total = terms.accumulate(matrix, term, scales.of(addend)).view(addend.base.shape)
        if addend.base_scales is not None:
            base_scales = scales.mask(Dense(addend.base_scales))
            total = total + terms.weighted_sum(base_scales, scales.of(addend)) * addend.base
        self.totals[addend.key] = total

    def _weigh(self, measures: Measures[Key], weights: Tensor) -> Scales[Key]:
        left_out = None
        if self._may_leave_out:
            left_out = ~measures.finite
            if not self._drop_nonfinite:
                left_out = left_out & (weights == 0)
            weights = weights.masked_fill(left_out, 0)

        def clipped_weights(norms: Tensor, bound: Tensor) -> Tensor:
            if left_out is not None:
                norms = norms.masked_fill(left_out, 0)
            return weights * _clip_scales(norms, bound)

        clipped: Tensor | dict[Key, Tensor] | None = None
        if isinstance(self._clip, Tensor):
            clipped = clipped_weights(measures.norms, self._clip)
        elif self._clip is not None and measures.squared_norms:
            keys = list(measures.squared_norms)
            norms = safe_sqrt(torch.stack([measures.squared_norms[key] for key in keys]))
            bounds = torch.stack([self._clip[key] for key in keys])
            clipped = dict(zip(keys, clipped_weights(norms, bounds[:, None]), strict=True))
        return Scales(weights=weights, clipped=clipped, left_out=left_out)


def add_totals(totals: dict[Key, Tensor], more: Mapping[Key, Tensor]) -> None:
    """Add each tensor of `more` to the entry of `totals` that has its key."""
    for key, tensor in more.items():
        if key in totals:
            totals[key] = totals[key] + tensor
        else:
            totals[key] = tensor


def as_column(vector: Tensor, stack: Tensor) -> Tensor:
    """View a `vector` with an entry for each client so that it broadcasts against `stack`."""
    ones = (1 for _ in range(stack.ndim - 1))
    return vector.view(-1, *ones)


def _measure(norms: SquaredNorms[Key], weights: Tensor, finite: Tensor | None) -> Measures[Key]:
    squared_norms: dict[Key, Tensor] = {}
    if norms.keys:
        matrix = norms.matrix()
        squared_norms = dict(zip(norms.keys, matrix.unbind(), strict=True))
        squared = matrix.sum(0)
    else:
        squared = torch.zeros_like(weights)
    # This is false for NaN too, and `isfinite` takes four kernels.
    is_finite = squared < torch.inf
    if finite is not None:
        is_finite = is_finite & finite
    return Measures(norms=safe_sqrt(squared), squared_norms=squared_norms, finite=is_finite)


def _clip_scales(norms: Tensor, bound: Tensor) -> Tensor:
    """Return `min(1, bound / norms)`."""
    if not records_derivatives():
        return (bound / norms).clamp(max=1)
    too_large = norms > bound
    # Choosing before the division keeps a zero norm and an infinite bound out of the derivative.
    return torch.where(too_large, bound, 1) / torch.where(too_large, norms, 1)
