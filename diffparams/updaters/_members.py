"""Keep the members of a stack apart, where `init` and `update` are called on its `params`.

A rule that treats each entry on its own needs nothing for that. A norm or a mean over a whole
tensor would run over the member axis too, so such an updater runs under `vmap`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar, cast

import torch
from torch import Tensor

from diffparams._model import member_axes
from diffparams._model.vectorise import vmap_or_loop
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._base import MEMBERS_KEY, Tensors, Updater, check_like_params

Method = TypeVar("Method", bound=Callable[..., PyTree])


def init_by_member(init: Method) -> Method:
    """Decorate an updater's `init`, so that a stack's parameters get a stack of states."""

    @functools.wraps(init)
    def wrapper(updater: Updater, params: Tensors) -> PyTree:
        if not (updater._mixes_entries and _are_of_a_stack(params)):
            return init(updater, params)
        state = vmap_or_loop(functools.partial(init, updater), params, key=init, unit="members")
        if not isinstance(state, dict):
            return state
        # The parameters lose their mark when they are detached or traced. The state keeps this.
        first = next(iter(params.values()))
        return state | {MEMBERS_KEY: torch.arange(len(first), device=first.device)}

    return cast(Method, wrapper)


def update_by_member(update: Method) -> Method:
    """Decorate an updater's `update`, so that each member of a stack is updated on its own."""

    @functools.wraps(update)
    def wrapper(
        updater: Updater, grads: Tensors, state: PyTree, params: Tensors, **extra: PyTree
    ) -> tuple[dict[str, Tensor], PyTree]:
        members = state.get(MEMBERS_KEY) if isinstance(state, Mapping) else None
        has_members = members is not None and members.ndim == 1
        if not (updater._mixes_entries and (has_members or _are_of_a_stack(params))):
            return update(updater, grads, state, params, **extra)

        check_like_params(grads, params, "grads")
        one_member = functools.partial(update, updater, **extra)
        new_params, state = vmap_or_loop(
            one_member, dict(grads), state, dict(params), key=update, unit="members"
        )
        member_axes.mark(new_params.values())
        return new_params, state

    return cast(Method, wrapper)


def _are_of_a_stack(params: object) -> bool:
    return isinstance(params, Mapping) and member_axes.are_marked(params.values())
