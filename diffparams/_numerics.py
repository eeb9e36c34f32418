"""Small pieces of arithmetic that several layers need."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

LARGE = 2**13


def is_differentiable(value: Any) -> bool:
    """Whether `value` is a tensor that can have a gradient."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def is_large(tensor: Tensor, *, calls: int = 1) -> bool:
    """Whether a copy of the tensor costs more than so many calls of Python that avoid it."""
    return tensor.numel() >= calls * LARGE and tensor.layout == torch.strided


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor with a last axis of two, which is how `torch.optim` treats it."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def added(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """The sum of two gradients, of which an absent one is zero."""
    return b if a is None else a if b is None else a + b


def safe_sqrt(x: Tensor) -> Tensor:
    """`sqrt`, with a derivative of zero at zero, where a dead unit would otherwise give NaN."""
    zero = x <= 0
    return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def without_repeats(ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """For `[count, n]` ids of `[count, n, width]` rows: the ids sorted, and their rows added up.

    Of equal ids, the first has the sum and the others have zeros, so no shape depends on values.
    """
    ordered = ids.sort().values.contiguous()
    places = torch.searchsorted(ordered, ids.contiguous())
    return ordered, torch.zeros_like(rows).scatter_add(1, places[..., None].expand_as(rows), rows)


def differs(new: Tensor, old: Tensor, usual: Tensor | float = 0) -> Tensor:
    """Where two runs disagree, beyond what kernels that add in another order could explain.

    `usual` is the size of the numbers that it was computed from, if those may be larger.
    """
    if not (is_differentiable(old) and old.numel()):
        return new != old
    eps = epsilon(old)
    scale = old.abs().nan_to_num(0, 0, 0).max() * eps**0.6 + usual * min(64 * eps, eps**0.6)
    return ((new - old).abs() > scale) | (new.isnan() != old.isnan())


def epsilon(tensor: Tensor) -> float:
    """The relative rounding of ops on such a tensor, which autocast and TF32 make coarser."""
    own, kind = torch.finfo(tensor.dtype).eps, tensor.device.type
    if tensor.dtype != torch.float32:
        return own
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.finfo(torch.get_autocast_dtype(kind)).eps
    backends: Any = torch.backends
    if kind == "cuda":
        settings = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    else:
        settings = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    return max(_ROUNDINGS.get(setting.fp32_precision, own) for setting in settings)


_ROUNDINGS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


def widened(tensor: Any) -> Any:
    """A tensor of half precision in float32. Anything else, even None, stays as it is."""
    half = tensor is not None and tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.float() if half else tensor
