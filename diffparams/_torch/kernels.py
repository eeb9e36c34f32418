"""Kernels that torch offers only through autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._torch import private


def attention(
    *tensors: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The CPU's attention on query, key and value of four axes, and each row's log-sum-exp."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(*tensors, 0.0, causal, attn_mask=bias, scale=scale)


def attention_backward(
    *tensors: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """From the output's gradient, query, key, value and both results of `attention`."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return kernel(*tensors, 0.0, causal, attn_mask=bias, scale=scale)


def softmax_backward(grad: Tensor, weights: Tensor) -> Tensor:
    """`weights * (grad - (weights * grad).sum(-1, keepdim=True))` in one pass."""
    return torch._softmax_backward_data(grad, weights, -1, weights.dtype)


def convolution_backward(
    grad: Tensor, input: Tensor, weight: Tensor, options: Any, by_input: bool, by_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `torch.convolution(input, weight, None, *options)` that are asked for."""
    kernel = torch.ops.aten.convolution_backward.default
    found = kernel(grad, input, weight, None, *options, (by_input, by_weight, False))
    return found[0] if by_input else None, found[1] if by_weight else None


def silu_backward(grad: Tensor, input: Tensor) -> Tensor:
    """`grad` times SiLU's slope at `input`, in one pass that has no derivative."""
    return torch.ops.aten.silu_backward.default(grad, input)


def has_onednn_bfloat16() -> bool:
    """Whether oneDNN's kernels take bfloat16 on this CPU. If torch no longer says, they do not."""
    ask = private.find("ops.mkldnn._is_mkldnn_bf16_supported")
    return ask is not None and bool(ask())
