"""Every client's gradient, and what is commonly made of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._core import private
from diffparams._core.pytrees import record

Weights = Tensor | Sequence[float] | None


@record
class ClientGrads:
    """The result of `client_grads`. Every tensor has the clients along axis 0.

    Attributes:
        grads: A dict keyed like `model.params`, with zeros where a loss ignores a parameter.
        losses: Shape `[clients]`.
        buffers: The buffers that each client's forward pass left behind.
        aux: The loss's second output with `has_aux=True`, else None.
    """

    grads: dict[str, Tensor]
    losses: Tensor
    buffers: dict[str, Tensor]
    aux: Any

    def _rows(self) -> list[Tensor]:
        return [grad.reshape(len(grad), math.prod(grad.shape[1:])) for grad in self.grads.values()]

    def flat(self) -> Tensor:
        """Shape `[clients, parameters]`, in the order of `ravel(model)`."""
        return torch.cat(self._rows(), dim=1)

    def norms(self) -> Tensor:
        """Each client's Euclidean norm, over all parameters."""
        parts = [torch.linalg.vector_norm(rows, dim=1) for rows in self._rows()]
        return torch.linalg.vector_norm(torch.stack(parts), dim=0)

    def gram(self) -> Tensor:
        """The inner products between clients, shape `[clients, clients]`."""
        with private.without_autocast():
            first, *rest = ((rows @ rows.mH).real for rows in self._rows())
        return sum(rest, first)

    def cosine(self) -> Tensor:
        """The cosines between clients; zero for a client whose gradient is zero."""
        norms = self.norms()
        norms = torch.where(norms > 0, norms, 1)
        return self.gram() / norms[:, None] / norms

    def sum(
        self, *, weights: Weights = None, clip: float | Tensor | None = None
    ) -> dict[str, Tensor]:
        """The sum over clients: `clip` first bounds each one's norm, then `weights` multiplies."""
        return self._combine(client_weights(weights, self.losses, self._dtype), clip)

    def mean(
        self, *, weights: Weights = None, clip: float | Tensor | None = None
    ) -> dict[str, Tensor]:
        """`sum`, with the weights scaled to add up to one."""
        return self._combine(normalised(client_weights(weights, self.losses, self._dtype)), clip)

    @property
    def _dtype(self) -> torch.dtype:
        wide = any(grad.dtype.to_real() == torch.float64 for grad in self.grads.values())
        return torch.float64 if wide else torch.float32

    def _combine(self, weights: Tensor, clip: float | Tensor | None) -> dict[str, Tensor]:
        if clip is not None:
            weights = weights * clip_factors(self.norms(), clip)
        with private.without_autocast():
            return {
                name: torch.tensordot(weights.to(grad.dtype), grad, dims=1)
                for name, grad in self.grads.items()
            }


def client_weights(weights: Weights, losses: Tensor, dtype: torch.dtype) -> Tensor:
    """One weight for each of `losses`; ones by default."""
    if weights is None:
        return torch.ones(losses.shape, dtype=dtype, device=losses.device)
    weights = torch.as_tensor(weights, dtype=dtype, device=losses.device)
    if weights.shape != losses.shape:
        raise ValueError(
            f"weights must have one entry per client, shape {tuple(losses.shape)}, "
            f"but has shape {tuple(weights.shape)}."
        )
    return weights


def normalised(weights: Tensor) -> Tensor:
    total = weights.sum()
    if not (private.is_abstract(total) or total.is_meta) and total == 0:
        raise ValueError("weights add up to zero, so there is no weighted mean.")
    return weights / total


def clip_factors(norms: Tensor, clip: float | Tensor) -> Tensor:
    """What scales each norm down to at most `clip`."""
    if clip.ndim if isinstance(clip, Tensor) else not clip > 0:
        raise ValueError(f"clip must be one positive number, not {clip!r}.")
    over = norms > clip
    # The inner `where`s keep a zero norm and an infinite bound out of the derivative.
    bound = clip if isinstance(clip, Tensor) else norms.new_full((), clip)
    return torch.where(over, bound, 1) / torch.where(over, norms, 1)
