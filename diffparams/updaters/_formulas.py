"""The terms that several update rules have in common."""

from __future__ import annotations

import torch
from torch import Tensor

from diffparams._ops.factored import FactoredValue
from diffparams._torch import functorch
from diffparams._utils import call_context
from diffparams._utils.numerics import as_real, safe_sqrt, wide_dtype, widen
from diffparams.updaters._hypers import Options, Scalar, is_on

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
"""Muon's coefficients of the quintic polynomial that each step of `orthogonal` applies."""


def to_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor.to(dtype)`, without the cost of an op if it has that dtype already."""
    if tensor.dtype == dtype:
        return tensor
    return tensor.to(dtype)


def scalar_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the real dtype for hyperparameters and sums. In half precision, 0.999 would be 1."""
    return wide_dtype(dtype.to_real())


def plus(x: Tensor, factor: Scalar, y: Tensor) -> Tensor:
    """Return `x + factor * y`, in one pass over memory if `factor` is a number."""
    if isinstance(factor, Tensor):
        return x + factor * y
    return torch.add(x, y, alpha=factor)


def minus(x: Tensor, factor: Scalar, y: Tensor) -> Tensor:
    """Return `x - factor * y`, in one pass over memory if `factor` is a number."""
    # The backward pass of a difference would negate all of `y`'s gradient.
    return plus(x, -factor, y)


def decayed(
    param: Tensor, grad: Tensor, options: Options, *, decoupled: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the parameter and its gradient, after weight decay has acted on one of them."""
    if not is_on(options.weight_decay):
        return param, grad
    if decoupled:
        return param * (1 - options.lr * options.weight_decay), grad
    return param, plus(grad, options.weight_decay, param)


def average(old: Tensor, new: Tensor, decay: Scalar) -> Tensor:
    """Return `decay * old + (1 - decay) * new`."""
    if isinstance(decay, Tensor) or old.dtype != new.dtype:
        return new + decay * (old - new)
    return old.lerp(new, 1 - decay)


def smooth_root(square: Tensor, options: Options, correction: Tensor | None = None) -> Tensor:
    """Return `sqrt(square + eps_root)`.

    Args:
        correction: The bias correction by which the result has still to be divided. `eps_root` is
            scaled by its square, so that it is added to the corrected `square`.
    """
    if is_on(options.eps_root):
        scale = 1 if correction is None else correction.square()
        square = square + options.eps_root * scale
    if torch.is_grad_enabled() or functorch.forward_mode_active() or call_context.is_tracing():
        return safe_sqrt(square)
    # With no derivative to guard, this takes two passes over memory in place of six.
    return square.relu().sqrt_()


def squared_norm(x: Tensor) -> Tensor:
    """Return the squared norm, summed in at least single precision."""
    if isinstance(x, FactoredValue):
        return x.squared_norm()
    return widen(as_real(x)).square().sum()


def at_least(x: Tensor, bound: Scalar) -> Tensor:
    if isinstance(bound, Tensor):
        return torch.maximum(x, bound)
    return x.clamp(min=bound)


def at_most(x: Tensor, bound: Scalar) -> Tensor:
    if isinstance(bound, Tensor):
        return torch.minimum(x, bound)
    return x.clamp(max=bound)


def orthogonal(
    x: Tensor, coefs: tuple[Scalar, ...] = NEWTON_SCHULZ, steps: int = 5, eps: Scalar = 1e-7
) -> Tensor:
    """Return the matrix with its singular values brought near one, by Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return orthogonal(x.mT, coefs, steps, eps).mT
    a, b, c = coefs
    x = widen(x)
    x = x / at_least(safe_sqrt(squared_norm(x)), eps)
    for _ in range(steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x
