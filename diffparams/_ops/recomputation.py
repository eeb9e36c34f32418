"""A Function that saves only its inputs, and whose backward pass is itself on the pullback."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._ops import derivatives
from diffparams._torch import engine, functorch


def reattached(
    function: derivatives.Flat, inputs: Sequence[Tensor], results: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The `results` of `function(*inputs)`, with a graph that keeps nothing but `inputs`."""
    return _Recomputed.apply(_Call(function, len(inputs)), *inputs, *(t.detach() for t in results))


@dataclasses.dataclass(frozen=True)
class _Call:
    """Tensors that follow the function's `count` arguments are its results."""

    function: derivatives.Flat
    count: int

    def __call__(self, *tensors: Any) -> tuple[Any, ...]:
        if len(tensors) > self.count:
            return tuple(tensor.detach() for tensor in tensors[self.count :])
        with engine.without_autocast():
            return tuple(self.function(*tensors))


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[Any, ...]:
        # One tensor may be two gradients, or be an argument; autograd needs each on its own.
        return tuple(tensor if tensor is None else tensor.detach() for tensor in call(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.results = len(tensors) - ctx.call.count
        ctx.save_for_backward(*tensors[: ctx.call.count])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        inputs = ctx.saved_tensors
        pullback = derivatives.pullback(ctx.call.function, derivatives.wanted(ctx, inputs))
        call = _Call(pullback, len(inputs) + len(cotangents))
        if all(cotangent is None for cotangent in cotangents):
            grads = (None,) * len(inputs)
        elif functorch.forward_mode_active() or derivatives.functions_fail():
            grads = call(*inputs, *cotangents)
        else:
            grads = _Recomputed.apply(call, *inputs, *cotangents)
        return None, *grads, *[None] * ctx.results

    @staticmethod
    def vmap(info: Any, axes: Any, call: _Call, *tensors: Any) -> tuple[Any, Any]:
        count, size = call.count, info.batch_size
        function = _mapped(call.function, axes[1 : 1 + count])
        given = [
            derivatives.mapped_first(t, axis, size)
            if axis is not None
            else t.repeat(size, *[1] * t.ndim)
            for t, axis in zip(tensors[count:], axes[1 + count :], strict=True)
        ]
        results = _Recomputed.apply(_Call(function, count), *tensors[:count], *given)
        return results, tuple(None if result is None else 0 for result in results)


def _mapped(function: derivatives.Flat, axes: Sequence[int | None]) -> derivatives.Flat:
    """`vmap` for a function whose arguments and results may be None."""

    def mapped(*tensors: Any) -> list[Any]:
        present: list[bool] = []

        def one(*own: Any) -> list[Tensor]:
            results = function(*own)
            present.extend(result is not None for result in results)
            return [result for result in results if result is not None]

        found = iter(torch.func.vmap(one, tuple(axes))(*tensors))
        return [next(found) if own else None for own in present]

    return mapped
