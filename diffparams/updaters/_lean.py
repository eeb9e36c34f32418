"""Run an update's formula on one large parameter, and keep no intermediate result for `backward`.

Adam's graph holds some ten tensors of the parameter's size. Here the backward pass runs the
formula again, and an elementwise formula runs on a slice at a time, in both directions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from diffparams._ops import derivatives
from diffparams._ops.derivatives import Grads
from diffparams._ops.recompute import BackwardPass, recompute
from diffparams._torch import functorch
from diffparams._utils import call_context
from diffparams._utils.numerics import added, is_large
from diffparams._utils.replay_context import ReplayContext

Formula = Callable[..., list[Tensor]]
"""A function of flat tensors, of which the first is the parameter."""

_SLICE_ON_CPU = 2**16
"""The number of entries that stay in a CPU's cache."""
_SLICE_ELSEWHERE = 2**23
"""The number of entries that keep an accelerator busy."""


def is_worth_recomputing(tensor: Tensor) -> bool:
    """Return whether the memory of `tensor` is worth a second run of a formula's Python."""
    return is_large(tensor, calls=8)


def apply(formula: Formula, tensors: list[Tensor], *, elementwise: bool) -> list[Tensor]:
    """Return `formula(*tensors)`, with a graph that holds only `tensors`.

    Args:
        elementwise: Whether the formula may run on some rows of the parameter at a time. Each of
            its results must then have the parameter's shape or be a scalar.
    """
    slices = _row_slices(tensors[0]) if elementwise else []
    function = functools.partial(_evaluate, formula, slices)
    if not records_graph(tensors):
        return function(*tensors)
    if not slices or not call_context.is_eager():
        return recompute(function, tensors)
    context = ReplayContext(tensors)
    schedule = functools.partial(_backward_by_slices, formula, slices, context)
    return recompute(function, tensors, context=context, schedule=schedule)


def records_graph(tensors: Sequence[Tensor]) -> bool:
    """Return whether autograd would record the ops on `tensors`."""
    return torch.is_grad_enabled() and any(map(functorch.needs_grad, tensors))


def _row_slices(param: Tensor) -> list[slice]:
    """Cut the rows of a parameter into slices. A small parameter gets none."""
    size = _SLICE_ON_CPU if param.is_cpu else _SLICE_ELSEWHERE
    if param.numel() <= 2 * size:
        return []
    row_count = max(1, size * len(param) // param.numel())
    return [slice(start, start + row_count) for start in range(0, len(param), row_count)]


def _has_rows(tensor: Tensor, param: Tensor) -> bool:
    """Return whether a tensor is cut with the parameter. The others are broadcast along axis 0."""
    return tensor.ndim == param.ndim and len(tensor) == len(param)


def _cut(tensors: Sequence[Tensor], rows: slice) -> list[Tensor]:
    param = tensors[0]
    return [tensor[rows] if _has_rows(tensor, param) else tensor for tensor in tensors]


def _evaluate(formula: Formula, slices: list[slice], *tensors: Tensor) -> list[Tensor]:
    """Run the formula, slice by slice unless a graph or a transform follows it."""
    if not slices or not call_context.is_eager() or records_graph(tensors):
        return formula(*tensors)
    results: list[Tensor] = []
    for rows in slices:
        parts = formula(*_cut(tensors, rows))
        if not results:
            results = [_whole_for(part, tensors[0]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            if part.ndim > 0:
                result[rows] = part
    return results


def _whole_for(part: Tensor, param: Tensor) -> Tensor:
    """Return the tensor that collects one result of all slices. They agree on a scalar."""
    if part.ndim == 0:
        return part
    return torch.empty_like(param, dtype=part.dtype)


def _backward_by_slices(
    formula: Formula, slices: list[slice], context: ReplayContext, backward: BackwardPass
) -> Grads:
    def replay(*tensors: Tensor) -> list[Tensor]:
        with context.restored():
            return formula(*tensors)

    inputs = backward.inputs
    pullback = derivatives.pullback(replay, backward.wanted)
    grads: Grads = [None] * len(inputs)
    for rows in slices:
        cotangents = [_cut_cotangent(cotangent, rows) for cotangent in backward.cotangents]
        for index, part in enumerate(pullback(*_cut(inputs, rows), *cotangents)):
            grad = grads[index]
            if part is not None and _has_rows(inputs[index], inputs[0]):
                if grad is None:
                    grad = torch.empty_like(inputs[index])
                grad[rows] = part
            else:
                grad = added(grad, part)
            grads[index] = grad
    return grads


def _cut_cotangent(cotangent: Tensor | None, rows: slice) -> Tensor | None:
    if cotangent is None:
        return None
    if cotangent.ndim > 0:
        return cotangent[rows]
    # Every slice gives the same scalars, whose cotangents must count once.
    return cotangent if rows.start == 0 else None
