"""Pointwise ops, and others of a few lines, that lack a batching rule or a second derivative."""

from __future__ import annotations

from types import NotImplementedType

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import engine, functorch


@rewrites(F.hardsigmoid)
def _hardsigmoid(
    mode: Rewrites, input: Tensor, inplace: bool = False
) -> Tensor | NotImplementedType:
    if not mode.beyond_one_backward:
        return NotImplemented
    result = F.relu6(input + 3) / 6
    if inplace:
        return input.copy_(result)
    return result


@rewrites(F.mish)
def _mish(mode: Rewrites, input: Tensor, inplace: bool = False) -> Tensor | NotImplementedType:
    """Avoid the kernel, whose second derivative is also NaN where `exp` overflows."""
    if mode.ordinary:
        return NotImplemented
    if not inplace:
        return input * F.softplus(input).tanh()
    original = input.clone()
    return input.copy_(original * F.softplus(original).tanh())


@rewrites(F.dropout)
def _dropout(
    mode: Rewrites, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | NotImplementedType:
    """Avoid an accelerator's kernel, whose rule crashes under a `vmap` of tangents in another."""
    is_nested = functorch.forward_mode_active() and functorch.transforms().vmap > 1
    if input.is_cpu or inplace or not (is_nested and training and 0 < p < 1):
        return NotImplemented
    is_kept = torch.rand(input.shape, dtype=torch.float32, device=input.device) >= p
    return input * is_kept / (1 - p)


@rewrites(torch.dropout)
def _native_dropout(mode: Rewrites, input: Tensor, p: float, train: bool) -> object:
    return _dropout(mode, input, p, train)


@rewrites(F.glu)
def _glu(mode: Rewrites, input: Tensor, dim: int = -1) -> Tensor | NotImplementedType:
    if not mode.beyond_one_backward or input.ndim == 0 or input.shape[dim] % 2:
        return NotImplemented
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


@rewrites(F.rrelu)
def _rrelu(
    mode: Rewrites,
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor | NotImplementedType:
    if mode.ordinary or lower > upper:
        return NotImplemented
    fraction = torch.rand_like(input) if training else 0.5
    slope = lower + (upper - lower) * fraction
    result = torch.where(input > 0, input, input * slope)
    if inplace:
        return input.copy_(result)
    return result


@rewrites(F.bilinear)
def _bilinear(
    mode: Rewrites, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | NotImplementedType:
    if not mode.batched or engine.any_autocast():
        return NotImplemented
    widths = (*input1.shape[-1:], *input2.shape[-1:])
    if input1.shape[:-1] != input2.shape[:-1] or widths != weight.shape[1:]:
        return NotImplemented
    output = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    if bias is None:
        return output
    return output + bias


@rewrites(F.one_hot)
def _one_hot(mode: Rewrites, input: Tensor, num_classes: int = -1) -> Tensor | NotImplementedType:
    if not (mode.batched or mode.traced) or num_classes < 1 or input.dtype != torch.int64:
        return NotImplemented
    zeros = torch.zeros(*input.shape, num_classes, dtype=input.dtype, device=input.device)
    # `scatter` refuses a class that is out of range, where a comparison would give a row of zeros.
    return zeros.scatter(-1, input.unsqueeze(-1), 1)
