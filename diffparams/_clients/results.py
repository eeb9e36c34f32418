"""`ClientGrads`: every client's gradient, and what is commonly made of them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._clients import finiteness, weighting
from diffparams._clients.weighted_sum import Addend, Scales, WeightedSum
from diffparams._clients.weighting import Weights
from diffparams._map import memory
from diffparams._map.ranks import Chained, JointCall, ProcessGroup, Summed
from diffparams._model import named_grads, trees
from diffparams._model.named_grads import Grad
from diffparams._model.result import ClientResult
from diffparams._model.taps.probe import Records
from diffparams._ops import terms
from diffparams._ops.terms import Compact, Dense, LowRank
from diffparams._torch import engine
from diffparams._torch.dynamo import opaque
from diffparams._utils import pytrees
from diffparams._utils.numerics import safe_sqrt
from diffparams._utils.pytrees import PyTree, record


class _GradSums(NamedTuple):
    """The weighted sums of the gradients, and what a mean must know of the weights.

    Attributes:
        weight: The sum of the weights.
        magnitude: The sum of their absolute values.
        clients: Their number.
        unused: For each process with clients, the parameters that none of them has used.
    """

    grads: Summed[dict[str, Tensor]]
    weight: Summed[Tensor]
    magnitude: Summed[Tensor]
    clients: Summed[Tensor]
    unused: Chained[list[list[str]]]


@record
class ClientGrads(ClientResult):
    """The result of `client_grads`. Every tensor has the clients along axis 0.

    With `group=`, those are this rank's clients. Only `sum` and `mean` cover all ranks: every rank
    must call them, with its own clients' `weights`.

    Attributes:
        grads: A dict keyed like `model.params`, with zeros where a loss ignores a parameter.
            With `factored=True`, some values are a `LowRank`.
        losses: Shape `[clients]`.
        buffers: The buffers that each client's forward pass left behind.
        aux: The loss's second output with `has_aux=True`, else None.
        taps: For each name in `taps`, the records of its calls.
    """

    grads: dict[str, Any]
    losses: Tensor
    buffers: dict[str, Tensor]
    aux: PyTree
    taps: Records

    @opaque
    def flat(self) -> Tensor:
        """Return the gradients as `[clients, parameters]`, in the order of `ravel(model)`.

        It shares the memory of `grads`, unless they have a graph, differ in dtype or are factors.
        """
        if self.losses.ndim == 0:
            return self._with_client_axis().flat()[0]
        grads = [named_grads.formed(grad) for grad in self.grads.values()]
        shared = memory.joined(grads)
        if shared is not None:
            return shared
        return torch.cat([_as_rows(grad) for grad in grads], dim=1)

    @opaque
    def norms(self) -> Tensor:
        """Return each client's Euclidean norm over all parameters, as `[clients]`."""
        if self.losses.ndim == 0:
            return self._with_client_axis().norms()[0]
        with engine.without_autocast():
            squares = [terms.squared_norms(_wide_term(grad)) for grad in self.grads.values()]
        return safe_sqrt(torch.stack(squares).sum(0))

    @opaque
    def gram(self) -> Tensor:
        """Return the inner products between the clients' gradients, as `[clients, clients]`."""
        self._check_several("gram")
        with engine.without_autocast():
            grams = (terms.gram([_wide_term(g)], _template(g)) for g in self.grads.values())
            return functools.reduce(torch.add, grams)

    def cosine(self) -> Tensor:
        """Return the cosines as `[clients, clients]`. A gradient of zero has cosines of zero."""
        self._check_several("cosine")
        norms = self.norms()
        norms = torch.where(norms > 0, norms, 1)
        return self.gram() / norms[:, None] / norms

    @opaque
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
        return self._as_result(sums.grads, sums.unused, clip)

    @opaque
    def mean(
        self, *, weights: Weights = None, clip: float | Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the dict that `sum` gives when the weights are scaled to add up to one."""
        sums = self._add_up("mean", weights, clip)
        weighting.check_total(sums.weight, sums.magnitude, sums.clients)
        means = {name: total / sums.weight for name, total in sums.grads.items()}
        return self._as_result(means, sums.unused, clip)

    def _with_client_axis(self) -> ClientGrads:
        """Return the gradient of `result[i]` as that of a single client."""
        grads = trees.map_tensors(lambda tensor: tensor[None], self.grads)
        return ClientGrads(grads=grads, losses=self.losses[None], buffers={}, aux=None, taps={})

    def _check_several(self, method: str) -> None:
        if self.losses.ndim == 0:
            raise TypeError(
                f"{method}() needs the client axis, which result[i] drops. Its gradient is .grads; "
                "to keep the axis, write result[[i]]."
            )

    def _add_up(self, method: str, weights: Weights, clip: float | Tensor | None) -> _GradSums:
        """Add up the gradients for the `method` of this name."""
        self._check_several(method)
        templates = [named_grads.first_tensor(grad) for grad in self.grads.values()]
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
        unused = [name for name, grad in self.grads.items() if named_grads.is_unused(grad)]
        return _GradSums(
            grads=totals,
            weight=vector.sum(),
            magnitude=vector.detach().abs().sum(),
            clients=vector.new_full((), count),
            unused=[unused] if count else [],
        )

    def _as_result(
        self, totals: dict[str, Tensor], unused: list[list[str]], clip: object
    ) -> dict[str, Tensor]:
        """Return `totals` in the gradients' dtypes, unless they were clipped."""
        if clip is None:
            dtypes = {name: named_grads.first_tensor(g).dtype for name, g in self.grads.items()}
            totals = {name: total.to(dtypes[name]) for name, total in totals.items()}
        for name in named_grads.unused_by_all(unused):
            named_grads.mark_unused(totals[name])
        return totals


def _template(grad: Grad) -> Tensor:
    """Return a tensor with one client's shape and dtype, which has no memory."""
    return named_grads.first_tensor(grad).new_empty(()).expand(named_grads.shape_of(grad)[1:])


def _as_term(grad: Grad) -> Compact:
    """Return the clients' gradients as a term, which is formed if its factors are no smaller."""
    if not isinstance(grad, LowRank):
        return Dense(grad)
    (term,) = terms.compact([grad], _template(grad), len(grad.left))
    return term


def _wide_term(grad: Grad) -> Compact:
    """Half precision is too short for squares."""
    return terms.widen(_as_term(grad))


def _as_rows(stack: Tensor) -> Tensor:
    return stack.reshape(len(stack), stack.shape[1:].numel())


def _weighted_totals(
    grads: dict[str, Grad], weights: Tensor, clip: Tensor | None
) -> dict[str, Tensor]:
    addends = [Addend(name, _as_term(grad)) for name, grad in grads.items()]
    if clip is None:
        # Measuring costs as much as adding, and is needed only if the totals are not finite.
        unchecked: WeightedSum[str] = WeightedSum()
        for addend in addends:
            unchecked.add(addend, Scales(weights))
        if finiteness.all_finite(unchecked.totals.values()):
            return unchecked.totals

    has_zero_weights = weighting.may_be_zero(weights)
    has_graph = any(named_grads.first_tensor(grad).requires_grad for grad in grads.values())
    if has_zero_weights and has_graph:
        # The backward pass of a norm would turn the zero that such a client gets into NaN.
        tensors = [tensor for addend in addends for tensor in terms.tensors(addend.term)]
        left_out = (weights == 0) & ~finiteness.finite_rows(tensors)
        scales: Scales[str] = Scales(weights, left_out=left_out)
        addends = [addend._replace(term=scales.mask(addend.term)) for addend in addends]

    checked: WeightedSum[str] = WeightedSum(clip=clip, has_zero_weights=has_zero_weights)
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
