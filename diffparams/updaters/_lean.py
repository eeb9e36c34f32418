"""A formula on one large parameter, which keeps no intermediate result for its backward pass.

Adam's graph holds some ten tensors of the parameter's size. Here the backward pass runs the
formula again, and an elementwise one runs on a slice at a time, in both directions.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._ops import derivatives
from diffparams._torch import functorch
from diffparams._utils import scope
from diffparams._utils.numerics import added, is_large
from diffparams._utils.replay_context import ReplayContext

Grads = list[Tensor | None]

_SLICE_ON_CPU, _SLICE_ELSEWHERE = 2**16, 2**23
"""In entries: what stays in a CPU's cache, and what keeps an accelerator busy."""


@dataclasses.dataclass
class Formula:
    """A function of flat tensors, of which the first is the parameter.

    If it is `elementwise`, each result has the parameter's shape or is a scalar.
    """

    function: Callable[[Sequence[Tensor]], list[Tensor]]
    elementwise: bool
    replay_context: ReplayContext


def suits(tensor: Tensor) -> bool:
    """Whether its memory is worth a second run of a formula's Python."""
    return is_large(tensor, calls=8)


def apply(formula: Formula, tensors: list[Tensor]) -> Sequence[Tensor]:
    """The formula's results."""
    if any(map(functorch.needs_grad, tensors)) and torch.is_grad_enabled():
        return _Recomputed.apply(formula, *tensors)
    return _evaluated(formula, tensors)


def _slices(formula: Formula, param: Tensor) -> Iterator[slice] | None:
    size = _SLICE_ON_CPU if param.is_cpu else _SLICE_ELSEWHERE
    if not (formula.elementwise and param.numel() > 2 * size and scope.is_eager()):
        return None
    rows = max(1, size * len(param) // param.numel())
    return (slice(start, start + rows) for start in range(0, len(param), rows))


def _has_rows(tensor: Tensor, param: Tensor) -> bool:
    """Whether it is cut with the parameter. The others are broadcast along its axis 0."""
    return tensor.ndim == param.ndim and len(tensor) == len(param)


def _evaluated(formula: Formula, tensors: Sequence[Tensor]) -> list[Tensor]:
    param = tensors[0]
    if (slices := _slices(formula, param)) is None:
        return formula.function(tensors)
    results: list[Tensor] = []
    for rows in slices:
        parts = formula.function([t[rows] if _has_rows(t, param) else t for t in tensors])
        results = results or [
            torch.empty_like(param, dtype=part.dtype) if part.ndim else part for part in parts
        ]
        for result, part in zip(results, parts, strict=True):
            if part.ndim:
                result[rows] = part
    return results


class _Recomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(formula: Formula, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = set(map(id, tensors))
        return tuple(t.clone() if id(t) in given else t for t in _evaluated(formula, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.formula, *tensors = inputs
        ctx.wanted = list(map(functorch.needs_grad, tensors))
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        formula, tensors = ctx.formula, ctx.saved_tensors
        param, whole = tensors[0], torch.is_grad_enabled() or functorch.in_legacy_vmap()
        if whole or (slices := _slices(formula, param)) is None:
            return None, *_pulled(formula, tensors, ctx.wanted, cotangents)
        grads: list[Any] = [None] * len(tensors)
        for rows in slices:
            own = [t[rows] if _has_rows(t, param) else t for t in tensors]
            # Every slice gives the same scalars, whose cotangents must count once.
            seeds = [
                c if c is None else c[rows] if c.ndim else None if rows.start else c
                for c in cotangents
            ]
            for index, grad in enumerate(_pulled(formula, own, ctx.wanted, seeds)):
                if grad is None or not _has_rows(tensors[index], param):
                    grads[index] = added(grads[index], grad)
                    continue
                if grads[index] is None:
                    grads[index] = torch.empty_like(tensors[index])
                grads[index][rows] = grad
        return None, *grads


def _pulled(
    formula: Formula, tensors: Sequence[Tensor], wanted: list[bool], seeds: Sequence[Tensor | None]
) -> Grads:
    """The formula's vector-Jacobian product, which has a graph if grad mode is on."""

    def function(*own: Tensor) -> list[Tensor]:
        with formula.replay_context.restored():
            return formula.function(own)

    return list(derivatives.pullback(function, wanted)(*tensors, *seeds))
