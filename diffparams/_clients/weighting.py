"""Check the `weights` and the `clip` of a sum over clients, and turn them into tensors."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from diffparams._clients.finiteness import name_clients
from diffparams._utils.numerics import is_readable
from diffparams._utils.pytrees import PyTree

Weights = Tensor | Sequence[float] | None


def as_tensor(value: object, templates: Sequence[Tensor]) -> Tensor:
    """Return numbers as a real tensor on the device of `templates`, and as precise as those.

    It has at least single precision.
    """
    if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
        # `torch.as_tensor` would cut their graphs.
        return torch.stack([as_tensor(item, templates) for item in value])
    if type(value) in (int, float):
        # To copy it from the host would wait for the device.
        return torch.full(
            (), cast(float, value), dtype=_real_dtype(templates), device=templates[0].device
        )
    return torch.as_tensor(value, dtype=_real_dtype(templates), device=templates[0].device)


def ones(count: int, templates: Sequence[Tensor]) -> Tensor:
    """Return the weights of `count` clients that were given none."""
    return torch.ones(count, dtype=_real_dtype(templates), device=templates[0].device)


def check_weights(weights: object, count: int | None, templates: Sequence[Tensor]) -> Tensor:
    """Return one finite weight for each client, of whom there are `count` if that is known."""
    if isinstance(weights, Mapping):
        raise TypeError(
            "weights must be a sequence or a tensor, in the order of the clients, not a "
            f"{type(weights).__name__}. Pass [weights[name] for name in names]."
        )
    vector = as_tensor(weights, templates)
    if vector.ndim != 1 or count not in (None, len(vector)):
        raise ValueError(_describe_bad_shape(vector, count))
    if is_readable(vector) and not vector.isfinite().all():
        raise ValueError(f"weights is not finite for {name_clients(~vector.isfinite())}.")
    return vector


def check_not_negative(weights: Tensor) -> None:
    """Refuse a negative share of a mean."""
    if is_readable(weights) and (weights < 0).any():
        raise ValueError(
            f"weights is negative for {name_clients(weights < 0)}, but it holds the clients' "
            "shares of a mean. A weight of 0 leaves a client out."
        )


def check_total(total: Tensor, magnitude: Tensor, count: int | Tensor) -> None:
    """Refuse to divide by the `total` of `count` weights, if that is zero up to rounding.

    Args:
        magnitude: The sum of the weights' absolute values.
    """
    if is_readable(total) and total.abs() <= torch.finfo(total.dtype).eps * magnitude:
        raise ValueError(
            f"weights add up to zero over the {int(count)} clients, so there is no weighted mean."
        )


def may_be_zero(weights: Tensor | None) -> bool:
    """Return whether some client's weight is zero, or might be for all that Python can see."""
    if weights is None:
        return False
    return not is_readable(weights) or not weights.all()


def check_bound(bound: object, name: str) -> None:
    """Refuse a bound on norms that is not one positive number."""
    if isinstance(bound, Tensor):
        is_valid = bound.ndim == 0 and (not is_readable(bound) or bool(bound > 0))
    else:
        is_valid = isinstance(bound, numbers.Real) and float(bound) > 0
    if not is_valid:
        raise ValueError(f"{name} must be one positive number, not {bound!r}.")


def copy_of_bound(clip: PyTree, norms: Tensor) -> PyTree:
    """Return `clip`, or each bound of a dict, as a constant beside `norms`, for a result."""
    if clip is None:
        return None
    if isinstance(clip, Mapping):
        return {name: copy_of_bound(bound, norms) for name, bound in clip.items()}
    # Neither of these waits for the device, as a copy from the host would.
    zero = torch.zeros((), dtype=norms.dtype, device=norms.device)
    return zero + (clip.detach().to(norms.dtype) if isinstance(clip, Tensor) else clip)


def _real_dtype(templates: Sequence[Tensor]) -> torch.dtype:
    if any(template.dtype.to_real() == torch.float64 for template in templates):
        return torch.float64
    return torch.float32


def _describe_bad_shape(weights: Tensor, count: int | None) -> str:
    expected = "clients" if count is None else count
    text = (
        f"weights must have one entry per client, shape ({expected},), but has shape "
        f"{tuple(weights.shape)}"
    )
    if weights.ndim == 1 and count is not None and len(weights) < count:
        return f"{text}: client {len(weights)} has none."
    return f"{text}."
