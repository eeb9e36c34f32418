"""Under `torch.autograd.detect_anomaly()`, find the step at which a loop diverges."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from diffparams._loops import frozen
from diffparams._loops.loop import Loop, Method, Step, take_step
from diffparams._model import trees
from diffparams._torch import functorch


def run_watched(loop: Loop, method: Method) -> tuple[Any, Any]:
    """Run the loop, and warn of the first tensor of the carry that stops being finite."""
    tensors, tree_spec = trees.split(loop.carry)
    if not tensors or any(tensor.is_meta for tensor in tensors):
        return method._run(loop)
    watched = loop._replace(step=_watched, args=(loop.step, loop.args), hands_over=False)
    carry, (ys, spoilt) = frozen.run(watched, method)
    # The place in [steps, tensors] of the first flag, or one past the end.
    place = (spoilt.flatten().cumsum(0) == 0).sum()
    time, index = divmod(functorch.on_plain(lambda places: int(places.min()), place), len(tensors))
    if time < loop.length:
        warnings.warn(
            f"diffparams: the loop diverges at step {time} of {loop.length}, counted from 0, "
            f"which makes {tree_spec.paths('carry')[index]} NaN or infinite.",
            stacklevel=1,
        )
    return carry, ys


def _watched(carry: Any, x: Any, step: Step, args: tuple[Any, ...]) -> tuple[Any, Any]:
    before = trees.split(carry)
    was_finite = _finite(before[0])
    (tensors, tree_spec), y = take_step(step, before, x, args)
    return tree_spec.fill(tensors), (y, was_finite & ~_finite(tensors))


def _finite(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.isfinite().all().to(tensors[0].device) for tensor in tensors])
