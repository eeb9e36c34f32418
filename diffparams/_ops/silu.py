"""SiLU under a second derivative, for which torch keeps four more arrays of the input's size."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops import batching, derivatives
from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import functorch, kernels

_LEAST = 2**17
"""With fewer entries, a Function's Python takes more time than those arrays do."""


@rewrites(F.silu)
def _silu(mode: Rewrites, input: Tensor, inplace: bool = False) -> Any:
    if inplace or not mode.exact or mode.traced or functorch.forward_mode_active():
        return NotImplemented
    usual = derivatives.is_dense(input) and input.is_floating_point()
    return (
        _lean(input) if usual and functorch.unwrapped(input).numel() >= _LEAST else NotImplemented
    )


@derivatives.one_op
def _lean(x: Tensor) -> Tensor:
    return _Silu.apply(x)


def _times_slope(grad: Tensor, x: Tensor) -> Tensor:
    if functorch.forward_mode_active() or derivatives.functions_fail():
        s = x.sigmoid()
        return grad * s * (1 + x * (1 - s))
    return _Slope.apply(grad, x)


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)


class _Silu(_Pointwise):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return F.silu(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _times_slope(grad, *ctx.saved_tensors)

    @staticmethod
    def vmap(info: Any, axes: Any, x: Tensor) -> tuple[Tensor, int]:
        return _Silu.apply(x), axes[0]


class _Slope(_Pointwise):
    @staticmethod
    def forward(grad: Tensor, x: Tensor) -> Tensor:
        return kernels.silu_backward(grad, x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        grad, x = ctx.saved_tensors
        s = x.sigmoid()
        curvature = torch.addcmul(s, s, s, value=-1) * (2 + torch.addcmul(x, x, s, value=-2))
        return _times_slope(cotangent, x), cotangent * grad * curvature

    @staticmethod
    def vmap(info: Any, axes: Any, *tensors: Tensor) -> tuple[Tensor, int]:
        pairs = zip(tensors, axes, strict=True)
        return _Slope.apply(*(batching.batch_first(*p, info.batch_size) for p in pairs)), 0
