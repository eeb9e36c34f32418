"""Forward-mode differentiation of a loop, handed to `backward()` as a Jacobian."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from diffparams._loops.attach import attach
from diffparams._loops.loop import Loop, Method, Step, pure_step
from diffparams._loops.replay import Grads, Replay, Tensors, detached, inputs_of
from diffparams._loops.reverse import Reverse
from diffparams._model import binding, trees
from diffparams._torch import functorch

_MOST_NUMBERS = 2**28
"""In the tangents of the carry and of the inputs."""


@dataclasses.dataclass(frozen=True)
class Forward(Method):
    """The gradient of `Reverse`, in memory that does not grow: for a few hyperparameters.

    Every step carries one tangent per number that requires grad in the carry and in `args`, so
    detach the initial weights. Nothing is replayed.

    Example:
        >>> rate = torch.tensor(2.0, requires_grad=True)
        >>> def step(x, _, rate):
        ...     return rate * x, None
        >>> method = dp.methods.Forward()
        >>> last, _ = dp.unroll(step, torch.ones(()), args=(rate,), length=3, method=method)
        >>> last.backward()
        >>> rate.grad
        tensor(12.)
    """

    def _run(self, loop: Loop) -> tuple[Any, Any]:
        if not torch.is_grad_enabled() or functorch.forward_mode_active():
            return Reverse()._run(loop)
        replay, inputs = Replay(loop, self), inputs_of(loop)
        wanted = [i for i, tensor in enumerate(inputs) if functorch.needs_grad(tensor)]
        sizes = [inputs[index].numel() for index in wanted]
        _check(replay, inputs, wanted)
        values = detached(inputs)
        if not sum(sizes):
            outputs = replay.advance(values, values[: replay.carried], range(loop.length))
            return replay.result.fill(outputs)

        # A scalar may be on the CPU, but not the vector of its tangents.
        device = next((value.device for value in values if not value.is_cpu), values[0].device)
        for index in (*range(replay.carried), *wanted):
            if values[index].is_floating_point():
                values[index] = values[index].to(device)
        seeds, _, shared_seeds = replay.parts(_seeds(values, wanted, replay.carried))
        like, own_xs, step, args = replay.tree_spec.fill(values)
        extra = (step, args, shared_seeds)
        pushing = loop._replace(step=_push, carry=(like, seeds), xs=own_xs, args=extra)
        (carry, tangents), (ys, y_tangents) = _without_capture(replay, pushing)
        outputs, replay.result = trees.split((carry, ys))
        tangents = [*tangents, *(t if t is None else t.transpose(0, 1) for t in y_tangents)]
        moving = [index for index, tangent in enumerate(tangents) if tangent is not None]

        def backward(inputs: Tensors, saved: Tensors, cotangents: Grads) -> Grads:
            pairs = zip(saved, (cotangents[index] for index in moving), strict=True)
            parts = [(t * c).reshape(len(t), -1).sum(1) for t, c in pairs if c is not None]
            grads: Grads = [None] * len(inputs)
            if parts:
                for index, grad in zip(wanted, sum(parts[1:], parts[0]).split(sizes), strict=True):
                    grads[index] = grad.reshape(inputs[index].shape).to(inputs[index])
            return grads

        return attach(replay, inputs, outputs, [tangents[index] for index in moving], backward)


def _check(replay: Replay, inputs: Tensors, wanted: list[int]) -> None:
    if any(map(functorch.needs_grad, replay.parts(inputs)[1])):
        raise ValueError(
            "Forward cannot differentiate by data that differ at each step. Use Checkpoint()."
        )
    if any(tensor.is_complex() for tensor in inputs):
        raise TypeError("Forward takes no complex tensors. Use Checkpoint().")
    numbers = sum(inputs[index].numel() for index in wanted)
    carried = sum(tensor.numel() for tensor in inputs[: replay.carried])
    if numbers * (numbers + carried) > _MOST_NUMBERS:
        raise ValueError(
            f"Forward would carry {numbers:,} tangents of {carried:,} numbers each: it is for a "
            "few hyperparameters. Pass detach(model), or use Checkpoint()."
        )


def _seeds(values: Tensors, wanted: list[int], carried: int) -> Grads:
    """For each input that may move, its derivative by every wanted number, along axis 0."""
    count = sum(values[index].numel() for index in wanted)
    seeds: Grads = [None] * len(values)
    start = 0
    for index, value in enumerate(values):
        options: Any = {"dtype": value.dtype, "device": value.device}
        if index in wanted:
            rows = torch.arange(count, device=value.device)[:, None] - start
            unit = rows == torch.arange(value.numel(), device=value.device)
            seeds[index] = unit.to(**options).reshape(count, *value.shape)
            start += value.numel()
        elif index < carried and value.is_floating_point():
            seeds[index] = torch.zeros(count, *value.shape, **options)
    return seeds


def _without_capture(replay: Replay, loop: Loop) -> Any:
    """The loop's result. Its steps raise as soon as one of them builds a graph."""
    try:
        return Reverse()._run(loop)
    except _Captured:
        raise replay.capture_error() from None


class _Captured(BaseException):
    """Passes through the fallbacks, which would only meet it again."""


def _push(state: Any, x: Any, step: Step, args: tuple[Any, ...], shared_seeds: Grads) -> Any:
    """One step of the carry and of all its tangents."""
    carry, seeds = state
    tensors, tree_spec = trees.split((carry, step, args))
    tangents: list[Any] = [*seeds, *shared_seeds]
    moving = [index for index, tangent in enumerate(tangents) if tangent is not None]
    shapes = []

    def advance(*primals: Tensor) -> tuple[Tensors, Tensors]:
        own = trees.put(tensors, moving, primals)
        with binding.rewritten_under_transforms():
            carry, step, args = tree_spec.fill(own)
            outputs, shape = trees.split(pure_step(carry, x, step, args), as_models=True)
        shapes.append(shape)
        return [t for t in outputs if t.is_floating_point()], outputs

    def along(*direction: Tensor) -> tuple[Tensors, Tensors]:
        # A dual tensor cannot be made of an expanded one.
        primals = tuple(tensors[index].contiguous() for index in moving)
        return torch.func.jvp(advance, primals, direction, has_aux=True)[1:]  # type: ignore[return-value]

    pushed = torch.func.vmap(along, randomness="same")
    found, outputs = pushed(*(tangents[index] for index in moving))
    # They are the same for every tangent, but `out_dims=None` fails inside another `vmap`.
    outputs = [output[0] for output in outputs]
    if any(map(functorch.needs_grad, outputs)):
        raise _Captured
    slopes = iter(found)
    new = [next(slopes).to(t.dtype) if t.is_floating_point() else None for t in outputs]
    carry, y = shapes[0].fill(outputs)
    return (carry, new[: len(seeds)]), (y, new[len(seeds) :])
