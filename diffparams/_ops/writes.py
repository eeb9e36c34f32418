"""Rules for writes in place: into a tensor that the clients share, and by NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._ops.watch import TorchFunction
from diffparams._torch import faking, functorch


def _register_factory(factory: TorchFunction) -> None:
    @rewrites(factory)
    def one_per_client(mode: Rewrites, *args: object, **kwargs: object) -> object:
        """Give each client its own new tensor, if the code writes a client's values to one."""
        if not (mode.needs.per_client_new and mode.batched):
            return NotImplemented
        if kwargs.get("out") is not None or kwargs.get("requires_grad"):
            return NotImplemented
        new = factory(*args, **kwargs)
        return new + functorch.batched_scalar(new.device).to(new.dtype)


for _name in ("empty", "zeros", "ones", "full"):
    _register_factory(getattr(torch, _name))
    _register_factory(getattr(torch, f"{_name}_like"))
    _register_factory(getattr(Tensor, f"new_{_name}"))
for _factory in (torch.tensor, torch.eye, Tensor.clone, torch.clone):
    _register_factory(_factory)


@rewrites(Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.__iadd__, Tensor.__isub__, Tensor.__imul__)
def _running_total(mode: Rewrites, total: Tensor, *others: object, **_: object) -> object:
    """Fail early for a shared scalar, since a trace would keep the op whose kernel fails."""
    if not mode.batched or total.ndim > 0 or functorch.is_batched(total):
        return NotImplemented
    if any(isinstance(other, Tensor) and functorch.is_batched(other) for other in others):
        raise RuntimeError("the clients write to one shared tensor.")
    return NotImplemented


@rewrites(Tensor.numpy)
def _numpy(mode: Rewrites, tensor: Tensor, **options: bool) -> np.ndarray:
    """Hand out a copy of a parameter's memory, since no mode sees a write to an array."""
    return mode.protection.lend(tensor, tensor.numpy(**options))


@rewrites(Tensor.__array__)
def _as_array(mode: Rewrites, tensor: Tensor, *args: Any, **options: Any) -> np.ndarray:
    return mode.protection.lend(tensor, tensor.__array__(*args, **options))


@rewrites(torch.select_scatter, Tensor.select_scatter)
def _select_scatter(mode: Rewrites, input: Tensor, src: Tensor, dim: int, index: int) -> object:
    """Use `slice_scatter`, since this op's batching rule gives a wrong second derivative."""
    if not mode.batched or not -input.shape[dim] <= index < input.shape[dim]:
        return NotImplemented
    start = index % input.shape[dim]
    return input.slice_scatter(src.unsqueeze(dim), dim, start, start + 1)


@rewrites(Tensor.__deepcopy__)
def _deep_copy(mode: Rewrites, tensor: Tensor, memo: dict[int, object]) -> object:
    """Clone a plain constant, since torch's copy reads memory that a transform's tensor lacks."""
    if not (mode.traced or functorch.transforms_active()):
        return NotImplemented
    is_plain = faking.is_fake(tensor) or (type(tensor) is Tensor and not vars(tensor))
    if is_plain and not functorch.needs_grad(tensor):
        return tensor.clone()
    if mode.traced:
        # Torch's copy of a storage in a trace corrupts memory.
        raise RuntimeError("it deep-copies a tensor that is no plain constant.")
    return NotImplemented
