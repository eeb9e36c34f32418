"""Pointwise ops, and others of a few lines, that lack a batching rule or a second derivative."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import engine


def _delivered(input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return input.copy_(result) if inplace else result


@rewrites(F.hardsigmoid)
def _hardsigmoid(mode: Rewrites, input: Tensor, inplace: bool = False) -> Any:
    return _delivered(input, F.relu6(input + 3) / 6, inplace) if mode.exact else NotImplemented


@rewrites(F.mish)
def _mish(mode: Rewrites, input: Tensor, inplace: bool = False) -> Any:
    """The kernel's second derivative is also NaN where `exp` overflows."""
    if mode.ordinary:
        return NotImplemented
    x = input.clone() if inplace else input
    return _delivered(input, x * F.softplus(x).tanh(), inplace)


@rewrites(F.glu)
def _glu(mode: Rewrites, input: Tensor, dim: int = -1) -> Any:
    if not mode.exact or not input.ndim or input.shape[dim] % 2:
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
) -> Any:
    if mode.ordinary or lower > upper:
        return NotImplemented
    slope = lower + (upper - lower) * (torch.rand_like(input) if training else 0.5)
    return _delivered(input, torch.where(input > 0, input, input * slope), inplace)


@rewrites(F.bilinear)
def _bilinear(
    mode: Rewrites, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Any:
    sizes = (*input1.shape[-1:], *input2.shape[-1:])
    fits = input1.shape[:-1] == input2.shape[:-1] and sizes == weight.shape[1:]
    if not (mode.batched and fits) or engine.any_autocast():
        return NotImplemented
    out = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return out if bias is None else out + bias


@rewrites(F.one_hot)
def _one_hot(mode: Rewrites, input: Tensor, num_classes: int = -1) -> Any:
    """`scatter` refuses a class that is out of range; a comparison would give a row of zeros."""
    if not (mode.batched or mode.traced) or num_classes < 1 or input.dtype != torch.int64:
        return NotImplemented
    zeros = torch.zeros(*input.shape, num_classes, dtype=input.dtype, device=input.device)
    return zeros.scatter(-1, input.unsqueeze(-1), 1)
