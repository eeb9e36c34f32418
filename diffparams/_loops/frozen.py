"""Take the frozen weights of a carried Model out of the carry, for as long as no step changes them.

What is carried is stored, compared, copied by compiled code, and given cotangents or tangents.
"""

from __future__ import annotations

import torch
from torch import Tensor

from diffparams._loops.method import Method, Reverse
from diffparams._loops.scan import Loop
from diffparams._loops.step_checks import Step, checked_step
from diffparams._model import trees
from diffparams._torch import functorch
from diffparams._utils import call_context
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.pytrees import PyTree
from diffparams._utils.random_state import RandomState


def run_without_frozen_weights(loop: Loop, method: Method) -> tuple[PyTree, PyTree]:
    """Run the loop by `method`, with the carry's frozen weights among what the steps share.

    Any step may replace one of them, so no check before the run could rule that out. If one does,
    the loop starts again with all of its carry.
    """
    if type(method) is Reverse and not loop.compile:
        return method._run(loop)
    tensors, tree_spec = trees.split(loop.carry)
    is_frozen = tree_spec.in_group("frozen", outside=False)
    indices = tuple(
        index
        for index, tensor in enumerate(tensors)
        if is_frozen[index] and not functorch.needs_grad(tensor)
    )
    if not indices or functorch.forward_mode_active():
        return method._run(loop)

    weights = [tensors[index] for index in indices]
    placeholders = [weights[0].new_zeros((), dtype=torch.uint8)] * len(indices)
    light_carry = tree_spec.fill(trees.put(tensors, indices, placeholders))
    light_loop = loop._replace(carry=light_carry).wrap_step(_step_with_weights, indices, weights)

    random_state = RandomState.capture(tensor.device for tensor in tensors)
    notes = call_context.current().notes
    earlier_notes = dict(notes)
    try:
        carry, ys = method._run(light_loop)
    except Unsupported:
        # The compiler has taken the signal for a reason to warn.
        notes.clear()
        notes.update(earlier_notes)
    else:
        tensors, tree_spec = trees.split(carry)
        return tree_spec.fill(trees.put(tensors, indices, weights)), ys
    random_state.restore()
    return method._run(loop)


def _step_with_weights(
    carry: PyTree,
    x: PyTree,
    step: Step,
    args: tuple[PyTree, ...],
    indices: tuple[int, ...],
    weights: list[Tensor],
) -> tuple[PyTree, PyTree]:
    """Put the frozen `weights` into the carry at `indices`, take a step, and take them out."""
    tensors, tree_spec = trees.split(carry)
    placeholders = [tensors[index] for index in indices]
    carry = tree_spec.fill(trees.put(tensors, indices, weights))
    carry, y = checked_step(carry, x, step, args)

    tensors, tree_spec = trees.split(carry)
    for index, weight in zip(indices, weights, strict=True):
        if not _is_same(tensors[index], weight):
            raise Unsupported("a step replaces a frozen weight of its carry.")
    return tree_spec.fill(trees.put(tensors, indices, placeholders)), y


def _is_same(new: Tensor, old: Tensor) -> bool:
    """Return whether `new` is `old`, perhaps detached."""
    if new is old:
        return True
    return (
        not new.requires_grad
        and functorch.storage_id(new) == functorch.storage_id(old)
        and new.storage_offset() == old.storage_offset()
        and new.stride() == old.stride()
        and new.is_conj() == old.is_conj()
        and new.is_neg() == old.is_neg()
    )
