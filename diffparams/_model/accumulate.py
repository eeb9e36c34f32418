"""Hand gradients to an ordinary optimiser."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from diffparams._model.model import Model, did_you_mean, functional, named_tensors
from diffparams._torch import engine, functorch
from diffparams._torch.dynamo import opaque
from diffparams._utils import call_context

_unused = WeakIdKeyDictionary()
"""The zeros that stand for the gradients of unused parameters, each with its count of writes."""


def mark_unused(zeros: Tensor) -> None:
    """Have `accumulate` skip this tensor, which stands for a gradient that autograd left None."""
    if call_context.is_eager():
        _unused[zeros] = engine.version(zeros)


def _is_unused(grad: Tensor) -> bool:
    return grad in _unused and _unused[grad] == engine.version(grad)


@opaque
def accumulate(module: nn.Module | Model, grads: Mapping[str, Tensor]) -> None:
    """Add detached gradients to the parameters' `.grad`, as `backward()` does.

    Parameters that `grads` does not name are left as they are, and so are those that `gradient`
    found unused. Any other zero gradient is a gradient: an optimiser with weight decay moves that
    parameter. Nothing is added unless all of `grads` fits.

    Returns:
        None. The module's `.grad` tensors are changed in place.

    Example:
        >>> net = nn.Linear(2, 1)
        >>> for _ in range(3):
        ...     dp.accumulate(net, {"bias": torch.ones(1)})
        >>> net.bias.grad
        tensor([3.])
    """
    if call_context.is_tracing() or functorch.transforms_active():
        raise RuntimeError(
            "accumulate() changes a module, which compiled or transformed code cannot do. "
            "Return the gradients, and accumulate them outside."
        )
    model = functional(module)
    params = model.params
    for name, grad in named_tensors(grads, "accumulate()'s grads").items():
        if name not in params:
            if name in model.frozen:
                hint = "It is frozen."
            else:
                hint = did_you_mean(name, list(params))
            raise ValueError(f"accumulate() got {name!r}, which is no trainable parameter. {hint}")
        _check_fit(name, params[name], grad)
    for name, grad in grads.items():
        if not _is_unused(grad):
            _add_to_grad(params[name], grad)


@torch.no_grad()
def _add_to_grad(param: Tensor, grad: Tensor) -> None:
    if param.grad is None:
        param.grad = torch.empty_like(param).copy_(grad)
    elif param.grad.is_sparse:
        param.grad = grad.to(param.dtype) + param.grad
    else:
        param.grad += grad


def _check_fit(name: str, param: Tensor, grad: Tensor) -> None:
    """Raise unless `grad` can be added to the `.grad` of the parameter `name`."""
    if not (param.is_leaf and param.requires_grad):
        raise ValueError(
            f"accumulate() needs leaves that require grad, and {name!r} is none. Pass the module."
        )
    if grad.shape != param.shape:
        message = (
            f"accumulate() got {name!r} with shape {tuple(grad.shape)}, "
            f"but the parameter has shape {tuple(param.shape)}."
        )
        if grad.shape[1:] == param.shape:
            message += " Reduce the client axis with sum() or mean()."
        raise ValueError(message)
    if grad.device != param.device:
        raise ValueError(
            f"accumulate() got {name!r} on device {grad.device}, "
            f"but the parameter is on {param.device}. Move it with to()."
        )
    if grad.layout != torch.strided or not torch.can_cast(grad.dtype, param.dtype):
        raise TypeError(
            f"accumulate() needs {name!r} as a dense tensor that casts to {param.dtype}."
        )
