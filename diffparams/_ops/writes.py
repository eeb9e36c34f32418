"""Writes in place that `vmap` refuses: into a tensor that the clients share, or through a mask."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import functorch


def _register_factory(op: Any) -> None:
    @rewrites(op)
    def rule(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
        if not mode.batch_new or kwargs.get("out") is not None or kwargs.get("requires_grad"):
            return NotImplemented
        new = op(*args, **kwargs)
        return new + functorch.batched_scalar(new.device).to(new.dtype)


for _name in ("empty", "zeros", "ones", "full"):
    _register_factory(getattr(torch, _name))
    _register_factory(getattr(torch, f"{_name}_like"))
    _register_factory(getattr(Tensor, f"new_{_name}"))
for _op in (torch.tensor, torch.eye, Tensor.clone, torch.clone):
    _register_factory(_op)


@rewrites(Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.__iadd__, Tensor.__isub__, Tensor.__imul__)
def _running_total(mode: Rewrites, total: Tensor, *others: Any, **_: Any) -> Any:
    """For a scalar `total`, `vmap` lets the kernel fail, and a trace would keep that op."""
    shared = mode.batched and not total.ndim and not functorch.is_batched(total)
    if shared and any(
        isinstance(other, Tensor) and functorch.is_batched(other) for other in others
    ):
        raise RuntimeError("the clients write to one shared tensor.")
    return NotImplemented


@rewrites(Tensor.__setitem__)
def _masked_write(mode: Rewrites, tensor: Tensor, mask: Any, value: Any) -> Any:
    """`x[mask] = number` keeps its shape, but torch looks for the mask's nonzero entries first."""
    is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool
    if not (is_mask and mode.batched and isinstance(value, int | float)):
        return NotImplemented
    if mask.shape != tensor.shape[: mask.ndim] or mask.device != tensor.device:
        return NotImplemented
    tensor.masked_fill_(mask[(..., *[None] * (tensor.ndim - mask.ndim))], value)
    return None


@rewrites(Tensor.numpy)
def _array(mode: Rewrites, tensor: Tensor, **options: Any) -> Any:
    """No mode sees a write to an array."""
    return mode.protection.lend(tensor, tensor.numpy(**options))


@rewrites(Tensor.__array__)
def _as_array(mode: Rewrites, tensor: Tensor, *args: Any, **options: Any) -> Any:
    return mode.protection.lend(tensor, tensor.__array__(*args, **options))


@rewrites(torch.select_scatter, Tensor.select_scatter)
def _select_scatter(mode: Rewrites, input: Tensor, src: Tensor, dim: int, index: int) -> Any:
    """Its batching rule silently gives a wrong second derivative."""
    if not mode.batched or not -input.shape[dim] <= index < input.shape[dim]:
        return NotImplemented
    start = index % input.shape[dim]
    return input.slice_scatter(src.unsqueeze(dim), dim, start, start + 1)
