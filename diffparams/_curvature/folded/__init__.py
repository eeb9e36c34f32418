"""One wide matrix product in place of a batch of skinny ones that share an operand.

`vmap` makes such batches of a backward pass for many queries, and a CPU's BLAS then reads and packs
the shared matrix once for each query.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._torch import faking

_SKINNY, _SHARED = 64, 2**14
"""The most rows of each product, and the fewest entries of the shared matrix, for which it pays."""


class Folding(faking.DispatchMode):
    """Encloses a mapped backward pass."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.bmm.default and args[0].is_cpu:
            left, right = args
            if _suits(left, right):
                return _folded(left, right)
            if _suits(right.mT, left.mT):
                return _folded(right.mT, left.mT).mT.contiguous()
        return func(*args, **kwargs or {})


def _suits(own: Tensor, shared: Tensor) -> bool:
    skinny = own.shape[1] <= _SKINNY and shared.shape[1:].numel() >= _SHARED
    return skinny and len(own) > 1 and not shared.stride(0)


def _folded(own: Tensor, shared: Tensor) -> Tensor:
    return torch.mm(own.flatten(0, 1), shared[0]).unflatten(0, own.shape[:2])


def available() -> bool:
    return True


def agrees() -> bool:
    """On small integers, whose products are exact."""
    numbers = torch.arange(128 * 128, dtype=torch.float64, device="cpu") % 7
    own, shared = numbers[: 6 * 128].view(2, 3, 128), numbers.view(128, 128).expand(2, -1, -1)
    pairs = [(own, shared), (shared, own.mT)]
    with Folding():
        found = [torch.bmm(*pair) for pair in pairs]
    return all(ours.equal(torch.bmm(*pair)) for ours, pair in zip(found, pairs, strict=True))
