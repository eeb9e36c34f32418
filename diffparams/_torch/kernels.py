"""Kernels that torch offers only through autograd."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from diffparams._torch import private


def attention(
    *tensors: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Run the CPU's attention on a query, key and value of four axes, with log-sum-exps."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(*tensors, 0.0, causal, attn_mask=bias, scale=scale)


def attention_backward(
    *tensors: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Take the output's gradient, the query, key and value, and both results of `attention`."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return kernel(*tensors, 0.0, causal, attn_mask=bias, scale=scale)


def softmax_backward(grad: Tensor, weights: Tensor) -> Tensor:
    """Return `weights * (grad - (weights * grad).sum(-1, keepdim=True))` in one pass."""
    return torch._softmax_backward_data(grad, weights, -1, weights.dtype)


def convolution_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    options: Sequence[object],
    *,
    by_input: bool,
    by_weight: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the chosen gradients of `torch.convolution(input, weight, None, *options)`."""
    kernel = torch.ops.aten.convolution_backward.default
    output_mask = (by_input, by_weight, False)
    input_grad, weight_grad, _ = kernel(grad, input, weight, None, *options, output_mask)
    # Some backends return a gradient that was not asked for.
    return input_grad if by_input else None, weight_grad if by_weight else None


def has_onednn_bfloat16() -> bool:
    """Return whether oneDNN takes bfloat16 on this CPU. If torch cannot say, it does not."""
    ask = private.find("ops.mkldnn._is_mkldnn_bf16_supported")
    return ask is not None and bool(ask())
