"""The terms that several update rules have in common."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._utils.numerics import as_real, safe_sqrt
from diffparams.updaters._hypers import Scalar, is_on

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    """The dtype for hyperparameters and sums: never half precision, in which 0.999 is 1."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def plus(x: Tensor, factor: Scalar, y: Tensor) -> Tensor:
    """`x + factor * y`, in one pass over memory if `factor` is a number."""
    return x + factor * y if isinstance(factor, Tensor) else torch.add(x, y, alpha=factor)


def minus(x: Tensor, factor: Scalar, y: Tensor) -> Tensor:
    """`x - factor * y`, likewise."""
    return x - factor * y if isinstance(factor, Tensor) else torch.sub(x, y, alpha=factor)


def decayed(param: Tensor, grad: Tensor, h: Any, decoupled: bool = False) -> tuple[Tensor, Tensor]:
    """The parameter and its gradient, after weight decay has acted on one of them."""
    if not is_on(h.weight_decay):
        return param, grad
    if decoupled:
        return param * (1 - h.lr * h.weight_decay), grad
    return param, plus(grad, h.weight_decay, param)


def average(old: Tensor, new: Tensor, decay: Scalar) -> Tensor:
    """`decay * old + (1 - decay) * new`."""
    if isinstance(decay, Tensor) or old.dtype != new.dtype:
        return new + decay * (old - new)
    return old.lerp(new, 1 - decay)


def smooth_root(square: Tensor, h: Any, bias: Tensor | None = None) -> Tensor:
    """`sqrt(square + eps_root)`. If `square` is `bias ** 2` times too small, so is `eps_root`."""
    if not is_on(h.eps_root):
        return safe_sqrt(square)
    return safe_sqrt(square + (h.eps_root if bias is None else h.eps_root * bias.square()))


def squares(x: Tensor) -> Tensor:
    """The squared norm, summed in at least single precision."""
    x = as_real(x)
    return cast(x, at_least_single(x.dtype)).square().sum()


def at_least(x: Tensor, bound: Scalar) -> Tensor:
    return torch.maximum(x, bound) if isinstance(bound, Tensor) else x.clamp(min=bound)


def at_most(x: Tensor, bound: Scalar) -> Tensor:
    return torch.minimum(x, bound) if isinstance(bound, Tensor) else x.clamp(max=bound)


def orthogonal(
    x: Tensor, factors: tuple[Scalar, ...] = NEWTON_SCHULZ, steps: int = 5, eps: Scalar = 1e-7
) -> Tensor:
    """The matrix with its singular values brought near one, by Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return orthogonal(x.mT, factors, steps, eps).mT
    a, b, c = factors
    x = cast(x, at_least_single(x.dtype))
    x = x / at_least(safe_sqrt(squares(x)), eps)
    for _ in range(steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x
