"""Small pieces of arithmetic that several layers need."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._torch import functorch

LARGE = 2**13
"""A copy of so many numbers costs about as much as one call of Python."""
_ROUNDINGS = {"tf32": 2.0**-10, "bf16": 2.0**-7}
"""The relative rounding for each of torch's reduced settings of `fp32_precision`."""


def is_differentiable(value: object) -> bool:
    """Return whether `value` is a tensor that can have a gradient."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def is_large(tensor: Tensor, *, calls: int = 1) -> bool:
    """Return whether a copy of the tensor costs more than so many calls of Python that avoid it."""
    return tensor.numel() >= calls * LARGE and tensor.layout == torch.strided


def as_real(tensor: Tensor) -> Tensor:
    """View a complex tensor with a last axis of two, which is how `torch.optim` treats it."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor


def added(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """Return the sum of two gradients, of which an absent one is zero."""
    if a is None:
        return b
    if b is None:
        return a
    return a + b


def records_derivatives() -> bool:
    """Return whether autograd, a transform or forward mode may follow what is computed now."""
    return torch.is_grad_enabled() or functorch.forward_mode_active()


def safe_sqrt(x: Tensor) -> Tensor:
    """Return `sqrt` with a derivative of zero at zero, where a dead unit would give NaN."""
    if not records_derivatives():
        return x.clamp(min=0).sqrt()
    zero = x <= 0
    return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def without_repeats(ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Sort `ids`, of shape `[count, n]`, and add up the `[count, n, width]` rows of equal ones.

    Of equal ids, the first has the sum and the others have zeros, so no shape depends on values.
    """
    ordered = ids.sort().values.contiguous()
    places = torch.searchsorted(ordered, ids.contiguous())
    return ordered, torch.zeros_like(rows).scatter_add(1, places[..., None].expand_as(rows), rows)


def close(
    actual: Tensor,
    expected: Tensor,
    *,
    same_kernels: bool,
    scale: Tensor | float = 0,
    eps: float | None = None,
) -> Tensor:
    """Return a boolean scalar that says whether rounding explains the difference of two tensors.

    The result is a tensor, so that a caller can gather many and wait for the device once. Entries
    that are NaN or infinite must be the same in both.

    Args:
        same_kernels: Whether the same code made both, so that only the order of sums may differ.
            Each entry may then be off by `eps ** 0.6` of the largest. Other kernels may round a
            ReLU's input to the other side of zero, so the difference as a whole may then have
            `4 * eps ** (1 / 3)` of the norm of `expected`, and at most half of it.
        scale: The size of the numbers from which they were computed, if those may be larger.
        eps: The coarsest rounding of the ops that made them. By default it is `epsilon(expected)`.
    """
    if not is_differentiable(expected) or expected.numel() == 0:
        return (actual == expected).all()
    if eps is None:
        eps = epsilon(expected)

    identical = (actual == expected) | (actual.isnan() & expected.isnan())
    errors = (widen(actual) - widen(expected)).abs().masked_fill(identical, 0)
    sizes = widen(expected).abs().nan_to_num(nan=0, posinf=0)
    if same_kernels:
        return errors.max() <= eps**0.6 * sizes.max() + min(64 * eps, eps**0.6) * scale
    tolerance = min(0.5, 4 * eps ** (1 / 3))
    norm = torch.linalg.vector_norm
    return norm(errors) <= tolerance * norm(sizes) + eps**0.66 * scale


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return `dtype` if it has at least single precision, and else the nearest one that has."""
    return torch.promote_types(dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    """Return `tensor` in at least single precision, which squares and long sums need."""
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return tensor.to(wide_dtype(tensor.dtype))


def widen_if_floating(tensor: Tensor) -> Tensor:
    """Return `widen(tensor)`, but leave integers and masks as they are."""
    if tensor.is_floating_point():
        return widen(tensor)
    return tensor


def converted(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Move or cast a tensor as `nn.Module.to` does, which leaves the dtype of integers alone."""
    if is_differentiable(tensor):
        return tensor.to(*args, **kwargs)
    # An empty tensor tells which device is meant.
    moved = tensor.new_empty(0, dtype=torch.float32).to(*args, **kwargs)
    return tensor.to(moved.device)


def is_readable(tensor: Tensor) -> bool:
    """Return whether Python can read the values, which it cannot under `vmap` or in a trace."""
    return not (functorch.is_abstract(tensor) or tensor.is_meta)


def epsilon(tensor: Tensor, *, convolves: bool = True) -> float:
    """Return the relative rounding of ops on such a tensor, which autocast and TF32 make coarser.

    Args:
        convolves: Whether those ops may be convolutions or recurrent layers. On a GPU these use
            TF32 by default, while matrix products do not.
    """
    eps = torch.finfo(tensor.dtype).eps
    kind = tensor.device.type
    if tensor.dtype != torch.float32:
        return eps
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.finfo(torch.get_autocast_dtype(kind)).eps

    backends: Any = torch.backends
    if kind == "cuda":
        products = backends.cuda
        layers = backends.cudnn
    else:
        products = layers = backends.mkldnn
    settings = [products.matmul]
    if convolves:
        settings += [layers.conv, layers.rnn]
    return max(_ROUNDINGS.get(setting.fp32_precision, eps) for setting in settings)
