"""Layers whose Python code must change, which is done on the private copy of the module."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from diffparams._ops.backward import adopt_hooks, watched
from diffparams._ops.norms import CumulativeMomentum
from diffparams._torch import functorch, internals
from diffparams._torch.modules import PARAMETERS, has_legacy_backward_hooks
from diffparams._utils import call_context

PARAMETER_HOOKS = "_diffparams_parameter_hooks"
"""The attribute of a copy that holds the `ParameterHooks` of its parameters, by name."""


def adjust_layers(copies: Iterable[nn.Module]) -> None:
    """Adjust the modules of a private copy that would stop `vmap` or a trace, or be wrong."""
    for module in copies:
        adjust = _ADJUSTMENTS.get(type(module).forward)
        if adjust is not None:
            adjust(module)
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_the_weights


def watch_backward_hooks(copies: Iterable[nn.Module]) -> None:
    """Have the backward hooks of a private copy report if they spoil a second derivative."""
    for module in copies:
        for hooks in internals.backward_hooks(module):
            for key, hook in hooks.items():
                hooks[key] = watched(hook)
                if has_legacy_backward_hooks(module):
                    # The graph holds the hook, which must keep the copy alive until it runs.
                    vars(hooks[key])["module"] = module


def apply_parameter_hooks(copies: Iterable[nn.Module]) -> None:
    """Have the hooks on the module's parameters act on the gradient that is being taken."""
    for module in copies:
        state = vars(module)
        for name, hooks in state.get(PARAMETER_HOOKS, {}).items():
            adopt_hooks(state[PARAMETERS][name], hooks)


def _leave_the_weights() -> None:
    """Stand in for `flatten_parameters`, which on CUDA reads addresses and moves the weights."""


def _adjust_batch_norm(module: nn.Module) -> None:
    """Keep a cumulative average from reading its count of batches in Python."""
    if module.momentum is None and (functorch.transforms_active() or call_context.is_tracing()):
        vars(module)["momentum"] = CumulativeMomentum(module)


def _adjust_sync_batch_norm(module: nn.Module) -> None:
    """Make it a BatchNorm if there is no other process."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        vars(module).setdefault("forward", types.MethodType(internals.BatchNorm.forward, module))
        _adjust_batch_norm(module)


def _adjust_cross_map(module: nn.Module) -> None:
    """Use ordinary ops, since the layer's backward pass is not the derivative of its forward."""
    vars(module).setdefault("forward", types.MethodType(_cross_map_forward, module))


def _cross_map_forward(module: nn.CrossMapLRN2d, input: Tensor) -> Tensor:
    channels = torch.arange(input.shape[1], device=input.device)
    is_near = (channels[:, None] - channels).abs() <= (module.size - 1) // 2
    # The running sum in torch's kernel never lets go of channel 0.
    is_summed = is_near | (channels == 0)
    sums = torch.einsum("cd,ndhw->nchw", is_summed.to(input.dtype), input.square())
    return input * (module.k + module.alpha / module.size * sums) ** -module.beta


_ADJUSTMENTS: dict[object, Callable[[nn.Module], None]] = {
    internals.BatchNorm.forward: _adjust_batch_norm,
    nn.SyncBatchNorm.forward: _adjust_sync_batch_norm,
    nn.CrossMapLRN2d.forward: _adjust_cross_map,
}
