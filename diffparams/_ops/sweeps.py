"""Attention, or any derivative of it, as one sweep over the tiles that keeps none of them.

The graph holds only a sweep's arguments, and the derivative of a sweep is another sweep.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._ops import batching, derivatives, fused_attention
from diffparams._ops.tile_formulas import Formulas
from diffparams._ops.tiles import Axes, tiles
from diffparams._torch import engine, faking
from diffparams._utils.numerics import widened

_TILE_ON_CPU, _TILE_ELSEWHERE = (64, 2**16), (512, 2**24)
"""Queries and scores. A second derivative holds eight such arrays, which should stay in a CPU's
cache, or keep an accelerator busy."""
_OPERANDS = Axes.QUERIES, Axes.KEYS, Axes.KEYS, Axes.SCORES, Axes.QUERIES, Axes.KEYS
_BACKWARD, _FORWARD = "backward", "forward"
_FORMULAS: dict[tuple[str, ...], Any] = {
    (): Formulas.output,
    (_FORWARD,): Formulas.output_tangent,
    (_BACKWARD,): Formulas.gradients,
    (_BACKWARD, _FORWARD): Formulas.gradient_tangents,
    (_BACKWARD, _BACKWARD): Formulas.second_gradients,
}


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A function of `(q, k, v, mask, *dropout_seeds)`, and of what its derivatives take besides.

    The first three have four axes or more, and differ only in their number of rows. The fused
    kernels pass on more: a last result of the output's sweep, and two last arguments of the next.

    Attributes:
        steps: The derivatives taken so far: each one's mode, and the arguments that it is by.
    """

    scale: float
    causal: bool
    dropout: float
    steps: tuple[tuple[str, tuple[bool, ...]], ...] = ()

    def __call__(self, *tensors: Any) -> Sequence[Any]:
        if not derivatives.functions_fail():
            return _Swept.apply(self, *tensors)
        takes, templates = self.layout
        with engine.without_autocast():
            found = self._on_tile(0)(*map(widened, tensors[: len(takes)]))
        return _completed(found, templates, tensors)

    def then(self, mode: str, chosen: Sequence[bool]) -> Sweep:
        return dataclasses.replace(self, steps=(*self.steps, (mode, tuple(chosen))))

    @functools.cached_property
    def layout(self) -> tuple[tuple[Axes, ...], list[int | None]]:
        """The arguments' axes, and for each result the argument that it is like, or None."""
        takes: tuple[Axes, ...] = _OPERANDS
        templates: list[int | None] = [0]
        for mode, chosen in self.steps:
            gives = tuple(takes[like or 0] for like in templates)
            if mode == _BACKWARD:
                templates = [index if own else None for index, own in enumerate(chosen)]
            takes = takes * (1 + (mode == _FORWARD)) + gives
        return takes, templates

    def _on_tile(self, start: int) -> derivatives.FlatFunction:
        modes = tuple(mode for mode, _ in self.steps)
        known = max(count for count in range(len(modes) + 1) if modes[:count] in _FORMULAS)
        formulas = Formulas(self.scale, self.causal, self.dropout, start)
        function: derivatives.FlatFunction = functools.partial(_FORMULAS[modes[:known]], formulas)
        for mode, chosen in self.steps[known:]:
            derive = derivatives.pullback if mode == _BACKWARD else derivatives.pushforward
            function = derive(function, chosen)
        return function

    def starts_fused(self, tensors: Sequence[Any]) -> bool:
        """Whether this is the output's sweep, and the CPU's kernel can do it."""
        plain = not (self.steps or self.dropout or (self.causal and tensors[3] is not None))
        return plain and tensors[0].is_cpu

    def compute(self, *tensors: Any) -> list[Any]:
        """The results, from plain tensors."""
        takes, templates = self.layout
        if self.starts_fused(tensors):
            return fused_attention.output(self.scale, self.causal, *tensors[:4])
        if (
            len(tensors) > len(takes)
            and templates[3] is None
            and fused_attention.is_precise(tensors[-1])
        ):
            grads = fused_attention.gradients(self.scale, self.causal, *tensors[:4], *tensors[6:])
            return _completed([*grads, None, None, None], templates, tensors)
        totals = [
            None if i is None else widened(tensors[i].new_zeros(tensors[i].shape))
            for i in templates
        ]
        size = _TILE_ON_CPU if tensors[0].is_cpu else _TILE_ELSEWHERE
        for tile in tiles(tensors[0], tensors[1], self.causal, *size):
            parts = map(widened, map(tile.of, tensors, takes))
            found = self._on_tile(tile.queries.start)(*parts)
            for total, part, like in zip(totals, found, templates, strict=True):
                if like is not None and part is not None:
                    tile.of(total, takes[like]).add_(part)
        return _completed(totals, templates, tensors)


def _completed(found: Sequence[Any], templates: Sequence[int | None], tensors: Any) -> list[Any]:
    """Just the results that `likes` promises, in their dtypes."""
    return [
        None if i is None else torch.zeros_like(tensors[i]) if t is None else t.to(tensors[i].dtype)
        for t, i in zip(found, templates, strict=True)
    ]


class _Swept(torch.autograd.Function):
    @staticmethod
    def forward(sweep: Sweep, *tensors: Any) -> tuple[Any, ...]:
        if not any(faking.is_fake(tensor) for tensor in tensors):
            with engine.without_autocast():
                return tuple(sweep.compute(*tensors))
        found = iter(_traced_op()(tensors, repr(dataclasses.astuple(sweep)))[:-1])
        return *(None if like is None else next(found) for like in sweep.layout[1]), *found

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.sweep, *tensors = inputs
        takes, templates = ctx.sweep.layout
        extra = output[len(templates) :]
        ctx.mark_non_differentiable(*extra)
        ctx.save_for_backward(*tensors[: len(takes)], *(output if extra else ()))
        ctx.save_for_forward(*tensors[: len(takes)])
        ctx.set_materialize_grads(False)
        ctx.counts = len(tensors), len(output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        (takes, templates), saved = ctx.sweep.layout, ctx.saved_tensors
        tensors, cotangents, grads = saved[: len(takes)], cotangents[: len(templates)], ()
        if any(cotangent is not None for cotangent in cotangents):
            kept = [tensor.detach() for tensor in saved[len(takes) :]]
            sweep = ctx.sweep.then(_BACKWARD, derivatives.wanted(ctx, tensors))
            grads = sweep(*tensors, *cotangents, *kept)
        return None, *grads, *[None] * (ctx.counts[0] - len(grads))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        (takes, templates), tensors = ctx.sweep.layout, ctx.saved_tensors
        tangents = tangents[: len(takes)]
        zeros = [None if like is None else torch.zeros_like(tensors[like]) for like in templates]
        sweep = ctx.sweep.then(_FORWARD, [tangent is not None for tangent in tangents])
        return *sweep(*tensors, *tangents, *zeros), *[None] * (ctx.counts[1] - len(templates))

    @staticmethod
    def vmap(info: Any, axes: Any, sweep: Sweep, *tensors: Any) -> tuple[Any, Any]:
        pairs = zip(tensors, axes[1:], strict=True)
        results = tuple(
            sweep(
                *(
                    None if p[0] is None else batching.batch_first(*p, info.batch_size)
                    for p in pairs
                )
            )
        )
        return results, tuple(None if result is None else 0 for result in results)


@functools.cache
def _traced_op() -> Any:
    """A sweep as one node. Unrolled, the tiles would compile slowly, and might be kept at once."""

    def run(tensors: Sequence[Any], recipe: str) -> list[Tensor]:
        with torch.no_grad(), engine.without_autocast():
            found = Sweep(*ast.literal_eval(recipe)).compute(*tensors)
        # Inductor's C++ crashes on a list of one result, hence the spare.
        return [*(t.contiguous() for t in found if t is not None), tensors[0].new_zeros(1)]

    def shapes(tensors: Sequence[Any], recipe: str) -> list[Tensor]:
        sweep, query = Sweep(*ast.literal_eval(recipe)), tensors[0]
        found = [tensors[i].new_empty(tensors[i].shape) for i in sweep.layout[1] if i is not None]
        if sweep.starts_fused(tensors):
            found.append(fused_attention.empty_sums(query))
        return [*found, query.new_empty(1)]

    schema = "(Tensor?[] tensors, str recipe) -> Tensor[]"
    op = torch.library.custom_op("diffparams::sweep", run, mutates_args=(), schema=schema)
    op.register_fake(shapes)
    return op
