"""`compile`: any function of pytrees, Models and modules."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from diffparams._compile import cache
from diffparams._model import binding, trees
from diffparams._model.batches import checks
from diffparams._model.model import Model
from diffparams._torch import faking
from diffparams._torch.dynamo import opaque
from diffparams._utils import pytrees, scope

P = ParamSpec("P")
T = TypeVar("T")


def compile(fn: Callable[P, T], *, background: bool = False) -> Callable[P, T]:
    """Trace `fn`, inner gradients included, and run it as native code.

    `.backward()` on the result reaches the arguments, so a tensor or module that needs a gradient
    must be an argument. New shapes, modes or Python values cause a new trace; new tensor values,
    captured ones too, do not. Modules run as private copies, so their buffer updates are dropped.
    Python side effects happen only while tracing. Under a `torch.func` transform, `fn` runs as is.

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
        if not background:
            return compiled(_apply, fn, args, kwargs, name=name, as_given=True)
        with scope.Scope(background=True):
            return compiled(_apply, fn, args, kwargs, name=name, as_given=True)

    return wrapper if isinstance(fn, (Model, nn.Module)) else functools.wraps(fn)(wrapper)


def _apply(fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    return fn(*args, **kwargs)


def _marks(tensors: list[Tensor], tree_spec: trees.TreeSpec) -> tuple[Any, ...]:
    """What a stand-in lacks, for the bare tensors that have it: a twin, a class or attributes."""
    first: dict[int, int] = {}
    marks, at, count = [], 0, 0
    for leaf in tree_spec.leaves:
        if leaf is None:
            tensor = tensors[at]
            twin = first.setdefault(id(tensor), count)
            if twin != count or vars(tensor) or type(tensor) is not Tensor:
                marks.append((count, twin, type(tensor), vars(tensor)))
            count += 1
        at += 1 if leaf is None else getattr(leaf, "size", 0)
    return tuple(marks)


def _marked(fn: Callable[..., T], marks: tuple[Any, ...], *args: Any) -> T:
    """`fn` on stand-ins that are as alike, and as marked, as the tensors that it was given."""
    if scope.tracing():
        leaves, spec = pytrees.flatten(args)
        bare = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        for at, twin, cls, attributes in marks:
            leaves[bare[at]] = tensor = leaves[bare[twin]]
            faking.pose_as(tensor, cls)
            vars(tensor).update(attributes)
        return fn(*spec.unflatten(leaves))
    return fn(*args)


def compiled(fn: Callable[..., T], *args: Any, name: str, as_given: bool = False) -> T:
    """`fn(*args)`, compiled if it can be. `name` is what messages call the user's part of it.

    With `as_given`, the function may also ask which tensor an argument is.
    """
    with scope.Scope(differentiable=True) as running:
        if cache.can_run_compiled():
            tensors, tree_spec = trees.split(args)
            marks = as_given and _marks(tensors, tree_spec)
            traced = functools.partial(_marked, fn, marks) if marks else fn
            if found := cache.find(traced, tensors, tree_spec, name):
                program, constants = found
                try:
                    return program(tensors, constants)
                except (RuntimeError, IndexError) as error:
                    if isinstance(error, torch.OutOfMemoryError):
                        raise
                    # The uncompiled run raises it in torch's words, or has its own way to go on.
                    running.note(scope.FallbackReason(error), "uncompiled")
        with binding.rewritten_under_transforms():
            return fn(*trees.isolated(args))


call = compiled
