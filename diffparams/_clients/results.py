"""`ClientGrads`: every client's gradient, and what is commonly made of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._clients import finiteness, weighting
from diffparams._clients.weighted_sum import Addend, Scales, WeightedSum
from diffparams._clients.weighting import Weights
from diffparams._map import memory
from diffparams._map.ranks import JointCall, ProcessGroup, Summed
from diffparams._model.taps.probe import Records
from diffparams._ops.terms import Dense, squared_norms
from diffparams._torch import engine
from diffparams._utils import pytrees, tables
from diffparams._utils.numerics import safe_sqrt, widen
from diffparams._utils.pytrees import PyTree, record


class _GradSums(NamedTuple):
    """The weighted sums of the gradients, and what a mean must know of the weights.

    Attributes:
        weight: The sum of the weights.
        magnitude: The sum of their absolute values.
        clients: Their number.
    """

    grads: Summed[dict[str, Tensor]]
    weight: Summed[Tensor]
    magnitude: Summed[Tensor]
    clients: Summed[Tensor]


@record
class ClientGrads:
    """The result of `client_grads`. Every tensor has the clients along axis 0.

    With `group=`, those are this rank's clients. Only `sum` and `mean` cover all ranks: every rank
    must call them, with its own clients' `weights`.

    Attributes:
        grads: A dict keyed like `model.params`, with zeros where a loss ignores a parameter.
        losses: Shape `[clients]`.
        buffers: The buffers that each client's forward pass left behind.
        aux: The loss's second output with `has_aux=True`, else None.
        taps: For each name in `taps`, the records of its calls.
    """

    grads: dict[str, Tensor]
    losses: Tensor
    buffers: dict[str, Tensor]
    aux: PyTree
    taps: Records
    _stacked = ("grads", "losses", "buffers", "aux", "taps")

    def flat(self) -> Tensor:
        """Return the gradients as `[clients, parameters]`, in the order of `ravel(model)`.

        It shares the memory of `grads`, unless they have a graph or differ in dtype.
        """
        shared = memory.joined(list(self.grads.values()))
        if shared is not None:
            return shared
        return torch.cat([_as_rows(grad) for grad in self.grads.values()], dim=1)

    def norms(self) -> Tensor:
        """Return each client's Euclidean norm over all parameters, as `[clients]`."""
        squares = [squared_norms(Dense(rows)) for rows in self._wide_rows()]
        return safe_sqrt(torch.stack(squares).sum(0))

    def gram(self) -> Tensor:
        """Return the inner products between the clients' gradients, as `[clients, clients]`."""
        with engine.without_autocast():
            first, *others = [(rows @ rows.mH).real for rows in self._wide_rows()]
        return sum(others, first)

    def cosine(self) -> Tensor:
        """Return the cosines as `[clients, clients]`. A gradient of zero has cosines of zero."""
        norms = self.norms()
        norms = torch.where(norms > 0, norms, 1)
        return self.gram() / norms[:, None] / norms

    def sum(
        self, *, weights: Weights = None, clip: float | Tensor | None = None
    ) -> dict[str, Tensor]:
        """Add up `weights[i] * min(1, clip / |g[i]|) * g[i]` over the clients' gradients `g[i]`.

        Returns:
            A dict with the names and shapes of the parameters. With `clip`, it has at least single
            precision, since rounding could exceed the bound.

        Raises:
            ValueError: The gradient of a client whose weight is not zero is not finite.
        """
        sums = self._add_up("sum", weights, clip)
        return self._in_result_dtype(sums.grads, clip)

    def mean(
        self, *, weights: Weights = None, clip: float | Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the dict that `sum` gives when the weights are scaled to add up to one."""
        sums = self._add_up("mean", weights, clip)
        weighting.check_total(sums.weight, sums.magnitude, sums.clients)
        means = {name: total / sums.weight for name, total in sums.grads.items()}
        return self._in_result_dtype(means, clip)

    def _wide_rows(self) -> Iterator[Tensor]:
        """Yield each gradient as a matrix. Half precision is too short for squares."""
        for grad in self.grads.values():
            yield widen(_as_rows(grad))

    def _add_up(self, method: str, weights: Weights, clip: float | Tensor | None) -> _GradSums:
        """Add up the gradients for the `method` of this name."""
        templates = list(self.grads.values())
        count = len(self.losses)
        if weights is None:
            vector = weighting.ones(count, templates)
        else:
            vector = weighting.check_weights(weights, count, templates)
        bound = None
        if clip is not None:
            weighting.check_bound(clip, "clip")
            bound = weighting.as_tensor(clip, templates)

        with engine.without_autocast():
            totals = _weighted_totals(self.grads, vector, bound)
        return _GradSums(
            grads=totals,
            weight=vector.sum(),
            magnitude=vector.detach().abs().sum(),
            clients=vector.new_full((), count),
        )

    def _in_result_dtype(self, totals: dict[str, Tensor], clip: object) -> dict[str, Tensor]:
        """Return `totals` in the gradients' dtypes, unless they were clipped."""
        if clip is not None:
            return totals
        return {name: total.to(self.grads[name].dtype) for name, total in totals.items()}


def _as_rows(stack: Tensor) -> Tensor:
    return stack.reshape(len(stack), stack.shape[1:].numel())


def _weighted_totals(
    grads: dict[str, Tensor], weights: Tensor, clip: Tensor | None
) -> dict[str, Tensor]:
    addends = [Addend(name, Dense(grad)) for name, grad in grads.items()]
    if clip is None:
        # Measuring costs as much as adding, and is needed only if the totals are not finite.
        unchecked: WeightedSum[str] = WeightedSum()
        for addend in addends:
            unchecked.add(addend, Scales(weights))
        if finiteness.all_finite(unchecked.totals.values()):
            return unchecked.totals

    checked: WeightedSum[str] = WeightedSum(
        clip=clip, has_zero_weights=weighting.may_be_zero(weights)
    )
    measures, _ = checked.add_clients(addends, weights)
    finiteness.check_finite(measures.finite, weights, "gradient")
    return checked.totals


def with_group(grads: ClientGrads, group: ProcessGroup | None) -> ClientGrads:
    """Return one rank's `grads` in a form whose `sum` and `mean` cover all ranks of `group`."""
    if group is None:
        return grads
    return RankGrads(**vars(grads), _group=group)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RankGrads(ClientGrads):
    """One rank's `ClientGrads`, whose sums go on over the group."""

    _group: ProcessGroup

    def __repr__(self) -> str:
        return repr(self._without_group())

    def _repr_html_(self) -> str:
        return tables.table(self._without_group())

    def _without_group(self) -> ClientGrads:
        return ClientGrads(
            grads=self.grads, losses=self.losses, buffers=self.buffers, aux=self.aux, taps=self.taps
        )

    def _add_up(self, method: str, weights: Weights, clip: float | Tensor | None) -> _GradSums:
        with JointCall(self._group, f"ClientGrads.{method}()", self.losses) as call:
            call.agree(grads=list(self.grads))
            clip = call.replicate({"clip": clip})["clip"]
            call.declare_local((self.grads, weights))
            # A rank without clients adds up too, so that its graph has the path that the others'
            # have, and higher derivatives meet the collectives in the same order.
            sums = super()._add_up(method, weights, clip)
            has_weights = None
            if len(self.losses) > 0:
                has_weights = weights is not None
            return call.combine(sums, _GradSums, has_weights=has_weights)


class _RankGradsSpec(NamedTuple):
    """What a `RankGrads` has besides its leaves: the names of its fields, and its group."""

    names: tuple[str, ...]
    group: ProcessGroup


def _flatten(grads: RankGrads) -> tuple[list[PyTree], _RankGradsSpec]:
    fields = vars(grads._without_group())
    # torch.func takes None for a leaf, and refuses to return one.
    names = tuple(name for name, value in fields.items() if value is not None)
    return [fields[name] for name in names], _RankGradsSpec(names=names, group=grads._group)


def _unflatten(spec: _RankGradsSpec, children: Iterable[PyTree]) -> RankGrads:
    fields = dict(zip(spec.names, children, strict=True))
    fields.setdefault("aux", None)
    return RankGrads(**fields, _group=spec.group)


pytrees.register(RankGrads, _flatten, _unflatten, lambda spec: spec.names)
