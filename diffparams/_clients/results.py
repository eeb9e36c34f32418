"""Every client's gradient, and what is commonly made of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from diffparams._clients import weighting
from diffparams._clients.weighting import Weights
from diffparams._map import memory
from diffparams._map.distributed.collectives import ProcessGroup
from diffparams._map.distributed.joint import Joint
from diffparams._model.taps.probe import Records
from diffparams._torch import engine
from diffparams._utils import pytrees, tables
from diffparams._utils.pytrees import record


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
    aux: Any
    taps: Records
    _stacked = ("grads", "losses", "buffers", "aux", "taps")

    def _rows(self) -> list[Tensor]:
        return [grad.reshape(len(grad), math.prod(grad.shape[1:])) for grad in self.grads.values()]

    def _wide_rows(self) -> Iterator[Tensor]:
        """Half precision is too short for squares, and for the factors that clip them."""
        return map(weighting.at_least_single, self._rows())

    def flat(self) -> Tensor:
        """Return the gradients as `[clients, parameters]`, in the order of `ravel(model)`.

        It shares the memory of `grads`, unless they have a graph or differ in dtype.
        """
        shared = memory.joined(list(self.grads.values()))
        return torch.cat(self._rows(), dim=1) if shared is None else shared

    def norms(self) -> Tensor:
        """Return each client's Euclidean norm over all parameters, as `[clients]`."""
        parts = [torch.linalg.vector_norm(rows, dim=1) for rows in self._wide_rows()]
        return torch.linalg.vector_norm(torch.stack(parts), dim=0)

    def gram(self) -> Tensor:
        """Return the inner products between the clients' gradients, as `[clients, clients]`."""
        with engine.without_autocast():
            first, *rest = ((rows @ rows.mH).real for rows in self._wide_rows())
        return sum(rest, first)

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
            A dict with the names and shapes of the parameters.

        Raises:
            ValueError: The gradient of a client whose weight is not zero is not finite.
        """
        return self._combine(self._weights(weights), clip)

    def mean(
        self, *, weights: Weights = None, clip: float | Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the dict that `sum` gives when the weights are scaled to add up to one."""
        return self._combine(weighting.normalised(self._weights(weights)), clip)

    def _weights(self, weights: Weights) -> Tensor:
        given = torch.ones_like(self.losses) if weights is None else weights
        return weighting.client_weights(given, len(self.losses), self.grads.values())

    def _combine(self, weights: Tensor, clip: float | Tensor | None) -> dict[str, Tensor]:
        weighting.check_clip(clip)
        sums = self._weighted(weights, clip)
        if weighting.all_finite(sums.values()):
            return sums
        finite = weighting.finite_rows(self.grads.values())
        weighting.check_finite(finite, weights, "gradient")
        grads = {name: weighting.zeroed(grad, ~finite) for name, grad in self.grads.items()}
        return dataclasses.replace(self, grads=grads)._weighted(weights, clip)

    def _weighted(self, weights: Tensor, clip: float | Tensor | None) -> dict[str, Tensor]:
        if clip is not None:
            bound = weighting.as_tensor(clip, [weights])
            weights = weights * weighting.clip_factors(self.norms(), bound)
        with engine.without_autocast():
            return {
                name: (weights.to(rows.dtype) @ rows).view(grad.shape[1:]).to(grad.dtype)
                for (name, grad), rows in zip(self.grads.items(), self._wide_rows(), strict=True)
            }


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RankGrads(ClientGrads):
    """One rank's `ClientGrads`, whose sums go on over the group."""

    _group: ProcessGroup

    def __repr__(self) -> str:
        return repr(self._local())

    def _repr_html_(self) -> str:
        return tables.table(self._local())

    def _local(self) -> ClientGrads:
        return ClientGrads(self.grads, self.losses, self.buffers, self.aux, self.taps)

    def sum(
        self, *, weights: Weights = None, clip: float | Tensor | None = None
    ) -> dict[str, Tensor]:
        return self._over_ranks("sum", weights, clip)

    def mean(
        self, *, weights: Weights = None, clip: float | Tensor | None = None
    ) -> dict[str, Tensor]:
        return self._over_ranks("mean", weights, clip)

    def _over_ranks(
        self, kind: str, weights: Weights, clip: float | Tensor | None
    ) -> dict[str, Tensor]:
        with Joint(self._group, f"ClientGrads.{kind}()", self.losses) as joint:
            joint.agree(grads=list(self.grads))
            (clip,) = joint.replicated(clip=clip)
            joint.own((self.grads, weights))
            factors = self._weights(weights)
            magnitude = factors.detach().abs().sum()
            # Weights such as example counts would overflow a sum in half precision.
            scale = torch.where(magnitude > 0, magnitude, 1) if kind == "mean" else 1
            own = self._local()._combine(factors / scale, clip).values()
            parts = [weighting.at_least_single(part) * scale for part in own]
            found = joint.finish(
                len(factors), sums=[factors.sum(), magnitude, *parts], weighted=weights is not None
            )
        total, magnitude, *sums = found.sums
        if kind == "mean":
            weighting.check_total(total, magnitude, found.clients)
            sums = [part / total for part in sums]
        pairs = zip(self.grads.items(), sums, strict=True)
        return {name: part.to(grad.dtype) for (name, grad), part in pairs}


def _flatten(own: RankGrads) -> tuple[list[Any], Any]:
    """As for a record, but the group is no leaf."""
    fields = {name: value for name, value in vars(own._local()).items() if value is not None}
    return list(fields.values()), (tuple(fields), own._group)


def _unflatten(meta: Any, children: Any) -> RankGrads:
    fields: Any = {"aux": None} | dict(zip(meta[0], children, strict=True))
    return RankGrads(**fields, _group=meta[1])


pytrees.register(RankGrads, _flatten, _unflatten, lambda meta: meta[0])
