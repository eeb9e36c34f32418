"""The internals of tensors, modules, optimisers and function modes."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from diffparams._torch import private


def _renamed_weight_norm() -> Any:
    """Find weight norm's kernel, without whose rewrite second derivatives would be wrong."""
    layer = torch.nn.ParameterDict({"weight": torch.ones(1, 1)})
    calls = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            calls.append(func)
            return func(*args, **(kwargs or {}))

    try:
        torch.nn.utils.parametrizations.weight_norm(layer)
    except AttributeError:
        return None
    with Noting():
        _ = layer.weight
    (kernel,) = calls
    return kernel


WEIGHT_NORM = private.find("_weight_norm") or _renamed_weight_norm()
MASK_FITS_NESTED_TENSOR = private.find("_nested_tensor_from_mask_left_aligned")
SPARSE_MM = private.find("_C._sparse._sparse_mm")
BatchNorm: Any = torch.nn.BatchNorm1d.__base__


def has_own_ops(tensor: Tensor) -> bool:
    """Return whether the class computes each op itself, as a quantised one without memory does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def changes_functions(cls: type[Tensor]) -> bool:
    """Return whether a class of tensors has a `__torch_function__` that is not torch's."""
    handler = cls.__torch_function__
    return getattr(handler, "__func__", handler) not in _USUAL_HANDLERS


_USUAL_HANDLERS = (
    vars(Tensor)["__torch_function__"].__func__,
    torch.nn.Parameter.__torch_function__,
)


def empty_buffers(module: torch.nn.Module) -> list[str]:
    """Return the names of the module's buffers that are None, which `named_buffers` skips."""
    return [name for name, buffer in module._buffers.items() if buffer is None]


def users_attributes(tensor: Tensor) -> dict[str, Any]:
    """Return a tensor's attributes, without the notes that `torch.compile` leaves there."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_dynamo_")}


def has_hooks(leaf: Tensor) -> bool:
    """Return whether a hook has been registered on the tensor."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def gradient_hooks(leaf: Tensor) -> list[Callable[..., Any]]:
    """Return the hooks from the tensor's `register_hook`, in the order in which they run."""
    return list((leaf._backward_hooks or {}).values())


def post_accumulate_hooks(leaf: Tensor) -> list[Callable[..., Any]]:
    """Return the hooks from the tensor's `register_post_accumulate_grad_hook`, likewise."""
    return list((leaf._post_accumulate_grad_hooks or {}).values())


def written_out(tensor: Tensor) -> Tensor:
    """Return the tensor with its values in memory.

    Autograd's lazy zeros have no memory, and some views only note a change of sign.
    """
    if tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj():
        return tensor.clone()
    return tensor


def default_device() -> torch.device | None:
    """Return what `torch.set_default_device` chose, if anything, sooner than torch's getter."""
    if private.trusted("_C._len_torch_function_stack") and not torch._C._len_torch_function_stack():
        return None
    return torch.get_default_device()


def function_modes() -> list[Any]:
    """Return the function modes that this thread has entered, the outermost first."""
    return torch.overrides._get_current_function_mode_stack()


def global_module_hooks() -> list[dict[int, Any]]:
    """Return the hooks that run around the forward and the backward pass of every module."""
    home = torch.nn.modules.module
    forward = [home._global_forward_pre_hooks, home._global_forward_hooks]
    return [*forward, home._global_backward_pre_hooks, home._global_backward_hooks]


def backward_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """Return the tables of a module's own hooks before and after its backward pass."""
    return module._backward_pre_hooks, module._backward_hooks


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether hooks of its own run before or after this optimiser's `step`."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def is_compiled_wrapper(module: torch.nn.Module) -> bool:
    """Return whether `torch.compile(module)` made this module; its one child is the original."""
    return type(module).__module__.startswith("torch._dynamo.")


def tracing_through_compiled_functions() -> contextlib.AbstractContextManager[Any]:
    """Have a trace run the original of a function that `torch.compile` made, and not raise."""
    from torch._dynamo import config

    return config.patch(error_on_nested_fx_trace=False)


def call_override(module: torch.nn.Module) -> Any:
    """Return what `module(...)` runs in place of `plain_call`, such as compiled code, or None."""
    return module._compiled_call_impl


def set_call_override(module: torch.nn.Module, call: Any) -> None:
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = call


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Return the module's `forward` with its hooks."""
    return module._call_impl


def running_modules() -> Iterator[torch.nn.Module]:
    """Return the modules that this thread is in a call of, the innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            yield frame.f_locals["self"]


def calling_grad_scaler() -> torch.amp.GradScaler | None:
    """Return the `GradScaler` in whose `step` this thread is. It tells an optimiser nothing."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is torch.amp.GradScaler.step.__code__:
            return frame.f_locals["self"]
    return None


@functools.cache
def see_through(function: Any) -> Callable[..., Any]:
    """Return a copy of a `torch.nn.functional` function whose inner ops a function mode sees."""
    names = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = function.__globals__ | dict.fromkeys(names, lambda *tensors: False)
    return types.FunctionType(function.__code__, scope, None, function.__defaults__)


def register_torch_pytree(
    cls: type,
    flatten: Callable[[Any], Any],
    unflatten: Callable[[Any, Any], Any],
    names: Callable[[Any], Any],
    by_attribute: bool,
) -> None:
    """Make `cls` a container for `torch.func`, whose key paths have the `names` of a context."""
    key: Any = _pytree.GetAttrKey if by_attribute else _pytree.MappingKey

    def with_keys(value: Any) -> Any:
        children, context = flatten(value)
        return list(zip(map(key, names(context)), children, strict=True)), context

    _pytree.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=with_keys)
