"""Layers whose own Python code must change, which is done on the private copy."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._ops.backward import watched
from diffparams._ops.norms import CumulativeMomentum
from diffparams._torch import functorch, internals
from diffparams._utils import scope


def prepare(copies: Iterable[nn.Module], is_plain: bool = False) -> None:
    """Adjust the modules of a private copy that would stop `vmap` or a trace, or be wrong.

    A plain one is known to have no hooks.
    """
    for module in copies:
        if (adjust := _ADJUSTMENTS.get(type(module).forward)) is not None:
            adjust(module)
        for hooks in () if is_plain else internals.backward_hooks(module):
            hooks.update({key: watched(hook) for key, hook in hooks.items()})
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_the_weights


def _leave_the_weights() -> None:
    """On CUDA, `flatten_parameters` reads their addresses, and moves them in place."""


def _batch_norm(module: Any) -> None:
    if module.momentum is None and (functorch.transforms_active() or scope.tracing()):
        vars(module)["momentum"] = CumulativeMomentum(module)


def _sync_batch_norm(module: Any) -> None:
    """With no other process it is BatchNorm."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        vars(module).setdefault("forward", types.MethodType(internals.BatchNorm.forward, module))
        _batch_norm(module)


def _cross_map(module: Any) -> None:
    """Its own backward pass is not the derivative of its forward pass."""

    def forward(input: Tensor) -> Tensor:
        channels = torch.arange(input.shape[1], device=input.device)
        # Its running sum never lets go of channel 0.
        near = ((channels[:, None] - channels).abs() <= (module.size - 1) // 2) | (channels == 0)
        sums = torch.einsum("cd,ndhw->nchw", near.to(input.dtype), input.square())
        return input * (module.k + module.alpha / module.size * sums) ** -module.beta

    vars(module).setdefault("forward", forward)


_ADJUSTMENTS: dict[Any, Callable[[Any], None]] = {
    internals.BatchNorm.forward: _batch_norm,
    nn.SyncBatchNorm.forward: _sync_batch_norm,
    nn.CrossMapLRN2d.forward: _cross_map,
}
