"""Give a trace's stand-ins the traits of the real arguments: identity, class and attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from torch import Tensor

from diffparams._model.trees import Opened, TreeSpec
from diffparams._torch import faking
from diffparams._utils import call_context, pytrees
from diffparams._utils.pytrees import PyTree

T = TypeVar("T")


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


def keeping_traits(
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
