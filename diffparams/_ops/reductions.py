"""Reductions whose forward-mode formula in torch is wrong, with no error."""

from __future__ import annotations

from types import NotImplementedType

import torch
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import functorch


@rewrites(torch.logcumsumexp, Tensor.logcumsumexp)
def _logcumsumexp(
    mode: Rewrites, input: Tensor, dim: int, *, out: Tensor | None = None
) -> Tensor | NotImplementedType:
    """Scan in doubling strides. torch's `jvp` loses early entries if a later one is much larger."""
    if out is not None or input.ndim == 0 or not functorch.forward_mode_active():
        return NotImplemented
    totals = input.movedim(dim, 0)
    stride = 1
    while stride < len(totals):
        combined = torch.logaddexp(totals[stride:], totals[:-stride])
        totals = torch.cat([totals[:stride], combined])
        stride *= 2
    return totals.movedim(0, dim)


@rewrites(torch.scatter_reduce, Tensor.scatter_reduce, Tensor.scatter_reduce_)
def _scatter_reduce(mode: Rewrites, *args: object, **kwargs: object) -> NotImplementedType:
    names = ("input", "dim", "index", "src", "reduce")
    arguments = dict(zip(names, args, strict=False)) | kwargs
    if arguments.get("reduce") == "prod" and functorch.forward_mode_active():
        raise RuntimeError(
            "torch's forward mode for scatter_reduce(reduce='prod') is wrong. "
            "Sum logarithms instead, or use reverse mode."
        )
    return NotImplemented
