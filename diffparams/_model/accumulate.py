"""Hand gradients to an ordinary optimiser."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from diffparams._model import named_grads
from diffparams._model.gradient_verb import Gradient
from diffparams._model.model import Model, did_you_mean, functional
from diffparams._model.named_grads import Grad
from diffparams._model.selection import Only, narrowed
from diffparams._torch import functorch
from diffparams._torch.dynamo import opaque
from diffparams._utils import call_context


@opaque
def accumulate(
    module: nn.Module | Model,
    grads: Mapping[str, Grad] | Tensor | Gradient,
    *,
    only: Only = None,
) -> None:
    """Add detached gradients to the parameters' `.grad`, as `backward()` does.

    Parameters that `grads` does not name are left as they are, and so are those that a verb found
    unused. Any other zero gradient is a gradient: an optimiser with weight decay moves that
    parameter. Nothing is changed unless all of `grads` fits.

    Args:
        module: The module whose parameters get the gradients.
        grads: A dict from names to tensors or `LowRank`s; or one vector in the order of `flat()`;
            or a `Gradient`, whose buffers, such as BatchNorm's statistics, are then written too.
        only: The parameters that a vector holds, as they were given to the verb that made it. Of a
            dict or a `Gradient`, only these are added.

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
    chosen = narrowed(model, only).params
    buffers = {}
    if isinstance(grads, Gradient):
        buffers = grads.model.buffers
        grads = grads.grads
    elif isinstance(grads, Tensor):
        grads = _cut_vector(grads, chosen)

    params = model.params
    for name, grad in named_grads.checked(grads, "accumulate()'s grads").items():
        if name not in params:
            if name in model.frozen:
                hint = "It is frozen."
            else:
                hint = did_you_mean(name, list(params))
            raise ValueError(f"accumulate() got {name!r}, which is no trainable parameter. {hint}")
        _check_fit(name, params[name], grad)
    for name, buffer in buffers.items():
        _check_buffer(module, model, name, buffer)

    for name, grad in grads.items():
        if name in chosen and not named_grads.is_unused(grad):
            _add_to_grad(params[name], grad)
    for name, buffer in buffers.items():
        assert isinstance(module, nn.Module)
        _write_buffer(module, name, buffer.detach())


def _cut_vector(vector: Tensor, params: dict[str, Tensor]) -> dict[str, Tensor]:
    sizes = [param.numel() for param in params.values()]
    if vector.shape != (sum(sizes),):
        hint = "If it holds only some of them, name those in only=."
        if vector.shape[1:] == (sum(sizes),):
            hint = "Reduce the client axis with sum(0) or mean(0)."
        raise ValueError(
            f"accumulate() got a tensor of shape {tuple(vector.shape)}, but the parameters make a "
            f"vector of {sum(sizes)} numbers. {hint}"
        )
    # `flat()` is complex as a whole if one parameter is.
    is_complex = any(param.is_complex() for param in params.values())
    grads = {}
    for (name, param), part in zip(params.items(), vector.split(sizes), strict=True):
        if is_complex and not param.is_complex():
            part = part.real
        grads[name] = part.reshape(param.shape)
    return grads


def _check_buffer(module: nn.Module | Model, model: Model, name: str, buffer: Tensor) -> None:
    present = model.buffers.get(name)
    if present is None or present.device != buffer.device:
        problem = f"the module has no such buffer on {buffer.device}"
    elif isinstance(module, Model):
        problem = "no call changes a Model's buffers"
    else:
        return
    raise ValueError(
        f"accumulate() got a Gradient with the buffer {name!r}, but {problem}. Pass the module "
        "that the gradient was taken of, or pass just its .grads."
    )


def _write_buffer(module: nn.Module, name: str, buffer: Tensor) -> None:
    present = module.get_buffer(name)
    is_alike = (present.shape, present.dtype) == (buffer.shape, buffer.dtype)
    if is_alike and present.layout == torch.strided and present.is_contiguous():
        # As in BatchNorm, the write must not spoil a graph that has saved the buffer.
        present.data.copy_(buffer)
    else:
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, buffer.clone())


@torch.no_grad()
def _add_to_grad(param: Tensor, grad: Grad) -> None:
    grad = named_grads.formed(grad)
    if param.grad is None:
        param.grad = torch.empty_like(param).copy_(grad)
    elif param.grad.is_sparse:
        param.grad = grad.to(param.dtype) + param.grad
    else:
        param.grad += grad


def _check_fit(name: str, param: Tensor, grad: Grad) -> None:
    """Raise unless `grad` can be added to the `.grad` of the parameter `name`."""
    if not (param.is_leaf and param.requires_grad):
        raise ValueError(
            f"accumulate() needs leaves that require grad, and {name!r} is none. Pass the module."
        )
    shape = named_grads.shape_of(grad)
    grad = named_grads.first_tensor(grad)
    if shape != param.shape:
        message = (
            f"accumulate() got {name!r} with shape {tuple(shape)}, "
            f"but the parameter has shape {tuple(param.shape)}."
        )
        if shape[1:] == param.shape:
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
