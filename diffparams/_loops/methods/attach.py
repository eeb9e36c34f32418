"""Give the outputs of a loop, which were computed with no graph, a method's backward pass."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from diffparams._loops.method import Method
from diffparams._ops import recompute
from diffparams._ops.derivatives import Grads
from diffparams._ops.recompute import BackwardPass, Schedule
from diffparams._torch import functorch
from diffparams._utils import call_context
from diffparams._utils.call_context import CallContext
from diffparams._utils.numerics import is_large
from diffparams._utils.replay_context import ReplayContext


def refuse_tracing(method: Method) -> None:
    """Raise inside a trace, which cannot hold a backward pass that is written in Python."""
    if call_context.is_tracing():
        raise RuntimeError(f"{method} cannot be traced. Pass compile=True to the loop instead.")


def any_needs_grad(tensors: Sequence[Tensor]) -> bool:
    """Return whether autograd or a transform follows one of the `tensors`."""
    return any(functorch.needs_grad(tensor) for tensor in tensors)


def attach_schedule(
    method: Method,
    schedule: Schedule,
    *,
    inputs: list[Tensor],
    outputs: list[Tensor],
    saved: list[Tensor],
    context: ReplayContext,
) -> list[Tensor]:
    """Return `outputs`, whose gradient by `inputs` is what `schedule` computes from `saved`."""
    if not any_needs_grad(inputs):
        return outputs

    def run_schedule(backward: BackwardPass) -> Grads:
        with CallContext():
            return schedule(backward)

    writable_outputs = _apart_from(outputs, inputs + saved)
    name = type(method).__name__
    return recompute.attach(
        run_schedule, inputs, writable_outputs, saved=saved, context=context, name=name
    )


def _apart_from(outputs: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    """Copy the outputs that may share memory with `others`, since the user may write to them."""
    storages: set[int] = set()
    if any(is_large(output) for output in outputs):
        storages = {functorch.storage_id(tensor) for tensor in others}
    # To copy a small tensor is cheaper than to look at its storage.
    separate = []
    for output in outputs:
        if not is_large(output) or functorch.storage_id(output) in storages:
            output = output.clone()
        separate.append(output)
    return separate
