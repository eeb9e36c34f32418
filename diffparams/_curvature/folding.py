"""One wide matrix product in place of a batch of skinny ones that share an operand.

`vmap` makes such batches of a backward pass for many queries, and a CPU's BLAS then reads and packs
the shared matrix once for each query.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import faking
from diffparams._utils import accelerators

_FEWEST_QUERIES = 8
"""From so many queries at once, wider products pay for a look at each op of a backward pass."""
_MOST_ROWS = 64
"""A product with more rows is efficient as it is."""
_FEWEST_SHARED_ENTRIES = 2**14
"""A smaller shared matrix costs little to read again."""


def folding_products(cotangents: Sequence[Tensor]) -> contextlib.AbstractContextManager[object]:
    """Return the context for a backward pass that is mapped over axis 0 of `cotangents`."""
    first = cotangents[0]
    if first.is_cpu and len(first) >= _FEWEST_QUERIES and accelerators.enabled():
        return _Folding()
    return contextlib.nullcontext()


class _Folding(faking.DispatchMode):
    def __torch_dispatch__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        if func is torch.ops.aten.bmm.default and args[0].is_cpu:
            left, right = args
            if _is_foldable(left, right):
                return _fold(left, right)
            if _is_foldable(right.mT, left.mT):
                return _fold(right.mT, left.mT).mT.contiguous()
        return func(*args, **(kwargs or {}))


def _is_foldable(skinny: Tensor, shared: Tensor) -> bool:
    if len(skinny) < 2 or shared.stride(0) != 0:
        return False
    return skinny.shape[1] <= _MOST_ROWS and shared.shape[1:].numel() >= _FEWEST_SHARED_ENTRIES


def _fold(skinny: Tensor, shared: Tensor) -> Tensor:
    return torch.mm(skinny.flatten(0, 1), shared[0]).unflatten(0, skinny.shape[:2])
