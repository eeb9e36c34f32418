"""Under `torch.autograd.detect_anomaly()`, find the step at which a loop diverges."""

from __future__ import annotations

import torch
from torch import Tensor

from diffparams._loops import frozen
from diffparams._loops.method import Method
from diffparams._loops.scan import Loop
from diffparams._loops.step_checks import CheckedStep, Step
from diffparams._model import trees
from diffparams._torch import functorch
from diffparams._utils.fallbacks import warn_at_users_line
from diffparams._utils.pytrees import PyTree


def run_and_warn(loop: Loop, method: Method) -> tuple[PyTree, PyTree]:
    """Run the loop, and warn of the first tensor of the carry that stops being finite."""
    tensors, tree_spec = trees.split(loop.carry)
    if not tensors or any(tensor.is_meta for tensor in tensors):
        return method._run(loop)
    flagging_loop = loop.wrap_step(_step_with_flags, loop.resizable)
    carry, (ys, diverged) = frozen.run_without_frozen_weights(flagging_loop, method)

    # In the flags of shape [steps, tensors], this is the place of the first, or one past the end.
    place = (diverged.flatten().cumsum(0) == 0).sum()
    earliest_place = functorch.on_plain(lambda places: int(places.min()), place)
    time, index = divmod(earliest_place, len(tensors))
    if time < loop.length:
        warn_at_users_line(
            f"the loop diverges at step {time} of {loop.length}, counted from 0, "
            f"which makes {tree_spec.paths('carry')[index]} NaN or infinite."
        )
    return carry, ys


def _step_with_flags(
    carry: PyTree, x: PyTree, step: Step, args: tuple[PyTree, ...], resizable: range
) -> tuple[PyTree, tuple[PyTree, Tensor]]:
    """Take a step, and add to its output which of the carry's tensors have stopped being finite."""
    was_finite = _are_finite(carry)
    carry, y = CheckedStep(step, carry, resizable=resizable)(carry, x, *args)
    return carry, (y, was_finite & ~_are_finite(carry))


def _are_finite(carry: PyTree) -> Tensor:
    tensors, _ = trees.split(carry)
    return torch.stack([tensor.isfinite().all().to(tensors[0].device) for tensor in tensors])
