"""Run a function by its program, or else uncompiled: `dp.compile`, and what the verbs call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from diffparams._compile import cache
from diffparams._model import binding, trees
from diffparams._model.batches import checks
from diffparams._model.model import Model
from diffparams._model.trees import Opened, TreeSpec
from diffparams._torch import faking
from diffparams._torch.dynamo import opaque
from diffparams._utils import call_context, pytrees
from diffparams._utils.call_context import CallContext
from diffparams._utils.fallbacks import FallbackReason
from diffparams._utils.pytrees import PyTree

P = ParamSpec("P")
T = TypeVar("T")


def compile(fn: Callable[P, T], *, background: bool = False) -> Callable[P, T]:
    """Trace `fn`, inner gradients included, and run it as native code.

    `.backward()` on the result reaches the arguments, so a tensor or module that needs a gradient
    must be an argument. New shapes, modes or Python values cause a new trace; new tensor values,
    captured ones too, do not. Modules run as private copies, so their buffer updates are dropped.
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
            return compiled(_apply, fn, args, kwargs, name=name, keeps_traits=True)
        with CallContext(background=True):
            return compiled(_apply, fn, args, kwargs, name=name, keeps_traits=True)

    if isinstance(fn, (Model, nn.Module)):
        return wrapper
    return functools.wraps(fn)(wrapper)


def compiled(fn: Callable[..., T], *args: PyTree, name: str, keeps_traits: bool = False) -> T:
    """Return `fn(*args)`, computed by its program if it can have one.

    Args:
        name: What messages call the user's part of `fn`.
        keeps_traits: Whether `fn` may ask which tensor an argument is, or for its class or its
            attributes.
    """
    with CallContext(differentiable=True) as context:
        if cache.can_run_compiled():
            tensors, tree_spec = trees.split(args)
            traced = _keeping_traits(fn, tensors, tree_spec) if keeps_traits else fn
            bound = cache.find(traced, tensors, tree_spec, name)
            try:
                if bound is not None:
                    return bound.program(tensors, bound.constants)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, IndexError) as error:
                # The uncompiled run raises it in torch's words, or has another way to go on.
                context.note(FallbackReason(error), "uncompiled")

        with binding.rewritten_under_transforms():
            return fn(*trees.isolated(args))


call = compiled


def _apply(fn: Callable[..., T], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> T:
    return fn(*args, **kwargs)


class _Traits(NamedTuple):
    """What a tensor argument has and a stand-in for it lacks.

    Attributes:
        leaf: The tensor's position among the leaves of the arguments.
        first_leaf: The first position at which the same tensor was given.
    """

    leaf: int
    first_leaf: int
    cls: type
    attributes: Mapping[str, object]


def _keeping_traits(
    fn: Callable[..., T], tensors: list[Tensor], tree_spec: TreeSpec
) -> Callable[..., T]:
    """Return `fn`, wrapped so that its stand-ins get the traits of `tensors` if any has some."""
    all_traits = []
    first_leaves: dict[int, int] = {}
    index = 0
    for position, leaf in enumerate(tree_spec.leaves):
        if isinstance(leaf, Opened):
            index += leaf.size
        elif leaf is None:
            tensor = tensors[index]
            index += 1
            first = first_leaves.setdefault(id(tensor), position)
            if first != position or vars(tensor) or type(tensor) is not Tensor:
                traits = _Traits(
                    leaf=position, first_leaf=first, cls=type(tensor), attributes=vars(tensor)
                )
                all_traits.append(traits)
    if not all_traits:
        return fn
    # The traits are then part of the function's fingerprint.
    return functools.partial(_call_with_traits, fn, tuple(all_traits))


def _call_with_traits(fn: Callable[..., T], all_traits: tuple[_Traits, ...], *args: PyTree) -> T:
    if not call_context.is_tracing():
        return fn(*args)
    leaves, spec = pytrees.flatten(args)
    for traits in all_traits:
        fake: Tensor = leaves[traits.first_leaf]
        faking.pose_as(fake, traits.cls)
        fake.__dict__.update(traits.attributes)
        leaves[traits.leaf] = fake
    return fn(*spec.unflatten(leaves))
