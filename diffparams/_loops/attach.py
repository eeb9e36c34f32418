"""Give outputs that were computed with no graph a backward pass of a method's own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from diffparams._loops.replay import Grads, Replay, Tensors, detached
from diffparams._model.cotangents import under_new_vmap
from diffparams._ops import derivatives
from diffparams._torch import functorch
from diffparams._torch.dynamo import opaque
from diffparams._utils import scope
from diffparams._utils.numerics import is_differentiable, is_large

Backward = Callable[[Tensors, Tensors, Grads], Grads]
"""`(inputs, saved, cotangents) -> gradients`. Every tensor that it reads must come in this way."""


def attach(
    replay: Replay, inputs: Tensors, outputs: Tensors, saved: Tensors, backward: Backward
) -> tuple[Any, Any]:
    """The loop's result, whose gradient by `inputs` is what `backward` says."""
    if any(map(functorch.needs_grad, inputs)):
        read = (
            {functorch.storage_id(t) for t in inputs + saved} if any(map(is_large, outputs)) else ()
        )
        copied = [not is_large(t) or functorch.storage_id(t) in read for t in outputs]
        if replay.surroundings:
            replay.surroundings.ran()
        attached = _Attachment(replay, len(inputs), copied, backward, scope.is_eager())
        outputs = _Attached.apply(attached, *inputs, *outputs, *saved)
    return replay.result.fill(outputs)


@dataclasses.dataclass
class _Attachment:
    """Not a tuple, which `torch.func` would take apart."""

    replay: Replay
    inputs: int
    copied: list[bool]
    """For each output, whether the caller gets a copy, which is theirs to write to."""
    backward: Backward
    is_eager: bool


class _Attached(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(attached: _Attachment, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = zip(tensors[attached.inputs :], attached.copied, strict=False)
        return tuple(t.clone() if copied else t.detach() for t, copied in outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.attached, *tensors = inputs
        ctx.save_for_backward(
            *tensors[: ctx.attached.inputs], *tensors[ctx.attached.inputs + len(output) :]
        )
        ctx.set_materialize_grads(False)

    @staticmethod
    @opaque
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        attached, tensors = ctx.attached, list(ctx.saved_tensors)
        inputs, saved = tensors[: attached.inputs], tensors[attached.inputs :]
        attached.replay.asked = derivatives.wanted(ctx, inputs) if attached.is_eager else None
        grads = under_new_vmap(functools.partial(_pulled, attached, inputs, saved), cotangents)
        return None, *grads, *[None] * (len(attached.copied) + len(saved))


def _pulled(
    attached: _Attachment, inputs: Tensors, saved: Tensors, cotangents: Sequence[Tensor | None]
) -> Grads:
    with attached.replay.replay_context.keeping_random_state(), torch.no_grad(), scope.Scope():
        seeds = [None if c is None else c.detach() for c in cotangents]
        grads = attached.backward(detached(inputs), detached(saved), seeds)
    if not torch.is_grad_enabled():
        return grads
    # `torch.func.grad` always asks for a graph, so only its use can be refused.
    sources = [t for t in (*inputs, *cotangents) if is_differentiable(t)]
    name = type(attached.replay.method).__name__
    return [g if g is None else _Final.apply(name, g, *sources) for g in grads]


class _Final(torch.autograd.Function):
    """The identity on a gradient that cannot be differentiated again."""

    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, grad: Tensor, *sources: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.method = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise RuntimeError(
            f"A gradient through {ctx.method} cannot be differentiated again. Use Reverse()."
        )
