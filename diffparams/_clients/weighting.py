"""The factors of a sum over clients: weights and clipping, and who spoils it."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._torch import functorch

Weights = Tensor | Sequence[float] | None

_NAMED = 8
"""How many clients an error lists."""


def dtype_for(templates: Iterable[Tensor]) -> torch.dtype:
    """As precise as `likes`, and never half precision."""
    wide = any(like.dtype.to_real() == torch.float64 for like in templates)
    return torch.float64 if wide else torch.float32


def as_tensor(value: Any, templates: Iterable[Tensor]) -> Tensor:
    """`value` on the device of `likes`, with the `dtype_for` them."""
    templates = list(templates)
    if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
        # `as_tensor` would cut their graphs.
        return torch.stack([as_tensor(item, templates) for item in value])
    return torch.as_tensor(value, dtype=dtype_for(templates), device=templates[0].device)


def is_readable(tensor: Tensor) -> bool:
    return not (functorch.is_abstract(tensor) or tensor.is_meta)


def listed(chosen: Tensor) -> str:
    positions = [position for position, flag in enumerate(chosen.tolist()) if flag]
    more = f" and {len(positions) - _NAMED} more" * (len(positions) > _NAMED)
    return ", ".join(f"client {position}" for position in positions[:_NAMED]) + more


def client_weights(weights: Any, count: int | None, templates: Iterable[Tensor]) -> Tensor:
    """One finite weight for each client, of whom there are `count` if that is known."""
    if isinstance(weights, Mapping):
        raise TypeError(
            "weights must be a sequence or a tensor, in the order of the clients, not a "
            f"{type(weights).__name__}. Pass [weights[name] for name in names]."
        )
    weights = as_tensor(weights, templates)
    if weights.ndim != 1 or count not in (None, len(weights)):
        short = weights.ndim == 1 and count is not None and len(weights) < count
        expected = "clients" if count is None else count
        raise ValueError(
            f"weights must have one entry per client, shape ({expected},), but has shape "
            f"{tuple(weights.shape)}{f': client {len(weights)} has none' if short else ''}."
        )
    if is_readable(weights) and not weights.isfinite().all():
        raise ValueError(f"weights is not finite for {listed(~weights.isfinite())}.")
    return weights


def normalised(weights: Tensor) -> Tensor:
    total = weights.sum()
    check_total(total, weights.abs().sum(), len(weights))
    return weights / total


def check_shares(weights: Tensor) -> None:
    """Refuse a negative share of a mean."""
    if is_readable(weights) and (weights < 0).any():
        raise ValueError(
            f"weights is negative for {listed(weights < 0)}, but it holds the clients' shares of "
            "a mean. A weight of 0 leaves a client out."
        )


def check_total(total: Tensor, magnitude: Tensor, count: int) -> None:
    """`total` is the sum of `count` weights, and `magnitude` that of their absolute values."""
    if is_readable(total) and total.abs() <= torch.finfo(total.dtype).eps * magnitude:
        raise ValueError(
            f"weights add up to zero over the {count} clients, so there is no weighted mean."
        )


def at_least_single(tensor: Tensor) -> Tensor:
    wide = tensor.dtype in (torch.float32, torch.float64)
    return tensor if wide else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def check_clip(clip: Any, name: str = "clip") -> None:
    if isinstance(clip, Tensor):
        valid = not clip.ndim and (not is_readable(clip) or bool(clip > 0))
    else:
        valid = clip is None or (isinstance(clip, numbers.Real) and float(clip) > 0)
    if not valid:
        raise ValueError(f"{name} must be one positive number, not {clip!r}.")


def clip_factors(norms: Tensor, clip: Tensor) -> Tensor:
    """What scales each norm down to at most `clip`."""
    over = norms > clip
    # The inner `where`s keep a zero norm and an infinite bound out of the derivative.
    return torch.where(over, clip, 1) / torch.where(over, norms, 1)


def has_zeros(weights: Tensor | None) -> bool:
    """Whether some client may be left out by its weight."""
    return weights is not None and (not is_readable(weights) or not weights.all())


def ignored(weights: Tensor, finite: Tensor) -> Tensor:
    """The clients to leave out of a sum, where zero times NaN would be NaN."""
    return (weights == 0) & ~finite


def zeroed(stacked: Tensor, chosen: Tensor) -> Tensor:
    """`stacked` with zeros for the `chosen` clients."""
    return stacked.masked_fill(chosen.view(-1, *[1] * (stacked.ndim - 1)), 0)


def finite_rows(stacked: Iterable[Tensor]) -> Tensor:
    """For each client, whether its part of every tensor is finite."""
    # A sum is finite only if its terms are, and is several times quicker to take than `isfinite`.
    rows = (tensor.detach().reshape(len(tensor), -1) for tensor in stacked if tensor.numel())
    sums = [row.sum(1, dtype=torch.promote_types(row.dtype, torch.float32)) for row in rows]
    return torch.stack([total.isfinite() for total in sums]).all(0)


def check_finite(finite: Tensor, weights: Tensor | None, what: str) -> None:
    """Name the clients that count in a sum, and are not `finite`."""
    bad = ~finite if weights is None else ~finite & (weights != 0)
    if is_readable(bad) and bad.any():
        raise ValueError(
            f"The {what} is NaN or infinite for {listed(bad)}, and would spoil the sum over "
            "clients. Check that data; a weight of 0 leaves a client out."
        )


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Whether no value is known to be NaN or infinite."""
    finite = finite_rows(tensor[None] for tensor in tensors)
    return not is_readable(finite) or bool(finite)
