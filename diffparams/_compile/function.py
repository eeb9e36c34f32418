"""Run a function by its program, or else uncompiled: `dp.compile`, and what the verbs call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import nn

from diffparams._compile import buffer_updates, cache, traits
from diffparams._model import binding, trees
from diffparams._model.batches import checks
from diffparams._model.model import Model
from diffparams._torch.dynamo import opaque
from diffparams._utils.call_context import CallContext
from diffparams._utils.fallbacks import FallbackReason
from diffparams._utils.pytrees import PyTree

P = ParamSpec("P")
T = TypeVar("T")


def compile(fn: Callable[P, T], *, background: bool = False) -> Callable[P, T]:
    """Trace `fn`, inner gradients included, and run it as native code.

    `.backward()` on the result reaches the arguments, so a tensor or module that needs a gradient
    must be an argument. New shapes, modes or Python values cause a new trace; new tensor values,
    captured ones too, do not. The modules among the arguments update their buffers as usual.
    Python side effects happen only on a new trace. Under a `torch.func` transform, `fn` just runs.

    With `background=True`, calls do not wait for the native code. They run the traced ops until it
    is ready, so their rounding can differ from run to run.

    Returns:
        A function with the arguments and results of `fn`.

    Example:
        >>> @dp.compile
        ... def slope(net, x):
        ...     return dp.gradient(lambda net, x: net(x).sum(), net, x).grads["weight"]
        >>> slope(nn.Linear(2, 1), torch.tensor([3.0, 4.0])).tolist()
        [[3.0, 4.0]]
    """
    if not isinstance(fn, Model):
        checks.check_callable(fn, "fn", "of tensors")
    checks.check_flags(background=background)
    name = getattr(fn, "__name__", type(fn).__name__)

    @opaque
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        # As an argument, a `fn` that is a module or a Model has its tensors among the inputs.
        if not background:
            return compiled(_apply, fn, args, kwargs, name=name, is_direct=True)
        with CallContext(background=True):
            return compiled(_apply, fn, args, kwargs, name=name, is_direct=True)

    if isinstance(fn, (Model, nn.Module)):
        return wrapper
    return functools.wraps(fn)(wrapper)


def compiled(fn: Callable[..., T], *args: PyTree, name: str, is_direct: bool = False) -> T:
    """Return `fn(*args)`, computed by its program if it can have one.

    Args:
        name: What messages call the user's part of `fn`.
        is_direct: Whether this stands for the user's direct call. `fn` may then ask which tensor
            an argument is, and updates its modules' buffers. Otherwise it gets private copies.
    """
    with CallContext(differentiable=True) as context:
        if cache.can_run_compiled():
            tensors, tree_spec = trees.split(args, keep_factors=True)
            updates_buffers = is_direct and tree_spec.has_modules
            traced: Callable[..., PyTree] = fn
            if updates_buffers:
                traced = functools.partial(buffer_updates.call_and_collect, traced)
            if is_direct:
                traced = traits.keeping_traits(traced, tensors, tree_spec)

            bound = cache.find(traced, tensors, tree_spec, name)
            if bound is not None:
                try:
                    if updates_buffers:
                        return buffer_updates.run_and_write_back(bound, tensors, tree_spec, args)
                    return bound.program(tensors, bound.constants)
                except torch.OutOfMemoryError:
                    raise
                except (RuntimeError, IndexError) as error:
                    # The uncompiled run raises it in torch's words, or has another way to go on.
                    context.note(FallbackReason(error), "uncompiled")

        if not is_direct:
            args = trees.isolated(args)
        with binding.rewritten_under_transforms():
            return fn(*args)


def _apply(fn: Callable[..., T], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> T:
    return fn(*args, **kwargs)
