"""Hide from a loss that its convolutions run with the channels last.

Under `vmap` on a CPU, convolutions and pooling are several times quicker in that layout. But the
loss may count on the usual one, as `view` does, or ask for memory formats, of which `vmap` knows
nothing. So only the ops listed here get such a tensor, and any other gets a copy.
"""

from __future__ import annotations

from typing import TypeGuard

import torch
from torch import Tensor

_SIZES = ("get", "size", "dim", "len", "numel")
_LAYERS = ("conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d", "dropout")
_ARITHMETIC = ("add", "iadd", "sub", "mul", "imul", "mean", "sum")
_ACTIVATIONS = ("relu", "leaky_relu", "hardtanh", "elu", "gelu", "silu", "tanh", "sigmoid")

_OPS_OF_ANY_LAYOUT = frozenset(
    spelling
    for name in _SIZES + _LAYERS + _ARITHMETIC + _ACTIVATIONS
    for spelling in (name, f"{name}_", f"__{name}__")
)


def needs_usual_layout(operand: object, func: object) -> TypeGuard[Tensor]:
    """Return whether `operand` has its channels last, and `func` could tell."""
    if getattr(func, "__name__", "") in _OPS_OF_ANY_LAYOUT or not isinstance(operand, Tensor):
        return False
    return operand.ndim == 4 and operand.layout == torch.strided and operand.stride(1) == 1
