"""Reductions whose forward-mode formula in torch is wrong, with no error."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import functorch


@rewrites(torch.logcumsumexp, Tensor.logcumsumexp)
def _logcumsumexp(mode: Rewrites, input: Tensor, dim: int, *, out: Any = None) -> Any:
    """Its `jvp` loses the early entries once a later one is much larger. This scan does not."""
    if out is not None or not input.ndim or not functorch.forward_mode_active():
        return NotImplemented
    totals, reach = input.movedim(dim, 0), 1
    while reach < len(totals):
        totals = torch.cat([totals[:reach], torch.logaddexp(totals[reach:], totals[:-reach])])
        reach *= 2
    return totals.movedim(0, dim)


@rewrites(torch.scatter_reduce, Tensor.scatter_reduce, Tensor.scatter_reduce_)
def _scatter_product(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
    reduce = args[4] if len(args) > 4 else kwargs.get("reduce")
    if reduce == "prod" and functorch.forward_mode_active():
        raise RuntimeError(
            "torch's forward mode for scatter_reduce(reduce='prod') is wrong. "
            "Sum logarithms instead, or use reverse mode."
        )
    return NotImplemented
