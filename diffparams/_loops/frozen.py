"""Take the frozen weights of a carried Model out of the carry, for as long as no step changes them.

What is carried is stored, compared, copied by compiled code, and given cotangents or tangents.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._loops.loop import Loop, Method, Step, take_step
from diffparams._loops.reverse import Reverse
from diffparams._model import trees
from diffparams._torch import functorch
from diffparams._utils.replay_context import ReplayContext


class _Replaced(BaseException):
    """A step has returned other frozen weights. It passes through the fallbacks."""


def run(loop: Loop, method: Method) -> tuple[Any, Any]:
    """`method._run(loop)`, with those weights among what the steps share."""
    if type(method) is Reverse and not loop.compile:
        return method._run(loop)
    tensors, tree_spec = trees.split(loop.carry)
    flags = tree_spec.in_group("frozen", outside=False)
    places = tuple(i for i, on in enumerate(flags) if on and not functorch.needs_grad(tensors[i]))
    if not places or functorch.forward_mode_active():
        return method._run(loop)
    frozen, replay_context = [tensors[place] for place in places], ReplayContext(tensors)
    random = replay_context.random_state()
    blanks = [frozen[0].new_zeros((), dtype=torch.uint8)] * len(places)
    carry, args = (
        tree_spec.fill(trees.put(tensors, places, blanks)),
        (loop.step, loop.args, places, frozen),
    )
    try:
        carry, ys = method._run(loop._replace(step=_step, carry=carry, args=args, hands_over=False))
    except _Replaced:
        replay_context.set_random_state(random)
        return method._run(loop)
    tensors, tree_spec = trees.split(carry)
    return tree_spec.fill(trees.put(tensors, places, frozen)), ys


def _step(
    carry: Any, x: Any, step: Step, args: Any, places: tuple[int, ...], frozen: list[Tensor]
) -> tuple[Any, Any]:
    before, tree_spec = trees.split(carry)
    (after, tree_spec), y = take_step(step, (trees.put(before, places, frozen), tree_spec), x, args)
    if not all(_is_same(after[place], old) for place, old in zip(places, frozen, strict=True)):
        raise _Replaced
    return tree_spec.fill(trees.put(after, places, [before[place] for place in places])), y


def _is_same(new: Tensor, old: Tensor) -> bool:
    """Whether `new` is `old`, perhaps detached."""
    if new is old:
        return True
    if new.requires_grad or functorch.storage_id(new) != functorch.storage_id(old):
        return False
    forms = [(t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()) for t in (new, old)]
    return forms[0] == forms[1]
