"""Attention, or any derivative of it, as one loop over tiles that keeps none of them.

The graph holds only the loop's arguments, and the derivative of such a loop is another one.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops import batching, derivatives
from diffparams._ops.attention import cpu_kernels, formulas
from diffparams._ops.attention.arguments import AttentionArguments
from diffparams._ops.attention.formulas import AttentionOperands, Changes, TileFormulas
from diffparams._ops.attention.tiles import Layout, TileSize, tiles
from diffparams._ops.batching import Axes, VmapInfo
from diffparams._ops.derivatives import FlatFunction, Grads
from diffparams._torch import engine, faking
from diffparams._torch.engine import FunctionContext
from diffparams._utils.numerics import wide_dtype, widen_if_floating

# A second derivative holds eight arrays of a tile's scores. They should stay in a CPU's cache, or
# keep an accelerator busy.
_TILE_ON_CPU = TileSize(queries=64, scores=2**16)
_TILE_ELSEWHERE = TileSize(queries=512, scores=2**24)

_OPERAND_LAYOUTS = (
    Layout.PER_QUERY,  # query
    Layout.PER_KEY,  # key
    Layout.PER_KEY,  # value
    Layout.PER_SCORE,  # mask
    Layout.PER_QUERY,  # query_seeds
    Layout.PER_KEY,  # key_seeds
)
_OPERAND_COUNT = len(_OPERAND_LAYOUTS)
_MASK_INDEX = AttentionOperands._fields.index("mask")
_REVERSE = "reverse"
_FORWARD = "forward"


def tiled_attention(call: AttentionArguments) -> Tensor:
    """Return `F.scaled_dot_product_attention(*call)`, for a call that is known to be valid."""
    query, key, value = call.prepared_operands()
    output_shape = (*query.shape[:-1], value.shape[-1])
    # The kernels want four axes or more, and operands that differ only in their number of rows.
    width = max(query.shape[-1], value.shape[-1])
    batch_shape = (1,) * (4 - query.ndim) + query.shape[:-2]
    query, key, value = (_conformed(tensor, batch_shape, width) for tensor in (query, key, value))
    mask = call.attn_mask
    if mask is not None:
        mask = mask[(None,) * (query.ndim - mask.ndim)]
    query_seeds = None
    key_seeds = None
    if call.dropout_p:
        query_seeds, key_seeds = formulas.dropout_seeds(query, key)

    output = _attend(
        *AttentionOperands(query, key, value, mask, query_seeds, key_seeds),
        scale=float(call.score_scale),
        is_causal=bool(call.is_causal),
        dropout_p=float(call.dropout_p),
    )
    if width != output_shape[-1]:
        output = output[..., : output_shape[-1]]
    return output.view(output_shape)


def _conformed(tensor: Tensor, batch_shape: Sequence[int], width: int) -> Tensor:
    if tensor.shape[-1] != width:
        tensor = F.pad(tensor, (0, width - tensor.shape[-1]))
    return tensor.expand(*batch_shape, -1, -1)


@derivatives.one_op
def _attend(*operands: Tensor | None, scale: float, is_causal: bool, dropout_p: float) -> Tensor:
    output, *_ = TileLoop(scale=scale, is_causal=is_causal, dropout_p=dropout_p)(*operands)
    return output


class _Differentiation(NamedTuple):
    """One derivative: its mode, and for each argument whether it is taken by that argument."""

    mode: str
    chosen: tuple[bool, ...]


class _Signature(NamedTuple):
    """What a `TileLoop` takes and returns.

    Attributes:
        layouts: The layout of each argument.
        templates: For each result, the index of the argument whose shape and dtype it has, or None
            if the result is None.
    """

    layouts: tuple[Layout, ...]
    templates: tuple[int | None, ...]

    def templates_among(self, arguments: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return for each result the argument whose shape and dtype it has, or None."""
        return [None if index is None else arguments[index] for index in self.templates]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileLoop:
    """Attention after some differentiations, as a function of flat tensors.

    With none, it takes the operands and returns the output. Each differentiation adds arguments,
    as `derivatives.pullback` and `derivatives.pushforward` do.

    Where the CPU's fused kernel computes the output, the log-sum-exps are a second result. Both
    results are then two further arguments of the first reverse derivative.
    """

    scale: float
    is_causal: bool
    dropout_p: float
    differentiations: tuple[_Differentiation, ...] = ()

    def __call__(self, *tensors: Tensor | None) -> Sequence[Any]:
        if not derivatives.functions_fail():
            return _TileLoopFunction.apply(self, *tensors)
        # The whole problem is one tile, whose ops the transforms can follow.
        arguments = tensors[: len(self.signature.layouts)]
        whole_problem = self._tile_function(first_query=0)
        with engine.without_autocast():
            results = whole_problem(*derivatives.map_present(widen_if_floating, arguments))
        return self._completed(results, tensors)

    def differentiated(self, mode: str, chosen: Sequence[bool]) -> TileLoop:
        """Return the derivative by the `chosen` arguments."""
        step = _Differentiation(mode=mode, chosen=tuple(chosen))
        return dataclasses.replace(self, differentiations=(*self.differentiations, step))

    @functools.cached_property
    def signature(self) -> _Signature:
        layouts: tuple[Layout, ...] = _OPERAND_LAYOUTS
        templates: tuple[int | None, ...] = (0,)
        for mode, chosen in self.differentiations:
            # The layout of a result that is None is never used.
            result_layouts = tuple(layouts[template or 0] for template in templates)
            if mode == _REVERSE:
                layouts = (*layouts, *result_layouts)
                templates = tuple(
                    index if is_chosen else None for index, is_chosen in enumerate(chosen)
                )
            else:
                layouts = (*layouts, *layouts, *result_layouts)
        return _Signature(layouts=layouts, templates=templates)

    def has_fused_forward(self, operands: AttentionOperands) -> bool:
        """Return whether the loop computes the output, and the CPU's kernel can do that."""
        if self.differentiations or self.dropout_p or not operands.query.is_cpu:
            return False
        # The kernel hides the future before it scales, and -inf times such a scale is not -inf.
        return not self.is_causal or (operands.mask is None and self.scale > 0)

    def compute(self, *tensors: Any) -> Grads:
        """Return the results for plain tensors, with no graph."""
        operands = AttentionOperands._make(tensors[:_OPERAND_COUNT])
        if self.has_fused_forward(operands):
            return list(cpu_kernels.forward(operands, scale=self.scale, is_causal=self.is_causal))

        has_fused_results = len(tensors) > len(self.signature.layouts)
        if has_fused_results and self.signature.templates[_MASK_INDEX] is None:
            output_grad, output, log_sums = tensors[_OPERAND_COUNT:]
            if cpu_kernels.is_precise(log_sums):
                query_grad, key_grad, value_grad = cpu_kernels.backward(
                    operands,
                    output_grad,
                    output,
                    log_sums,
                    scale=self.scale,
                    is_causal=self.is_causal,
                )
                grads = Changes(query=query_grad, key=key_grad, value=value_grad)
                return self._completed(grads, tensors)
        return self._completed(self._sum_over_tiles(operands, tensors), tensors)

    def _sum_over_tiles(self, operands: AttentionOperands, tensors: Sequence[Any]) -> Grads:
        layouts, templates = self.signature
        totals = derivatives.map_present(_wide_zeros, self.signature.templates_among(tensors))
        size = _TILE_ON_CPU if operands.query.is_cpu else _TILE_ELSEWHERE
        for tile in tiles(operands.query, operands.key, size, is_causal=self.is_causal):
            arguments = [
                None if tensor is None else widen_if_floating(tile.view(tensor, layout))
                for tensor, layout in zip(tensors, layouts, strict=False)
            ]
            parts = self._tile_function(first_query=tile.queries.start)(*arguments)
            for total, part, template in zip(totals, parts, templates, strict=True):
                if total is not None and part is not None and template is not None:
                    tile.view(total, layouts[template]).add_(part)
        return totals

    def _tile_function(self, *, first_query: int) -> FlatFunction:
        """Return the function of one tile: a written formula, differentiated further if need be."""
        modes = tuple(step.mode for step in self.differentiations)
        while modes not in _FORMULAS:
            modes = modes[:-1]
        formula = _FORMULAS[modes]

        def apply_formula(*tensors: Tensor | None) -> Sequence[Tensor | None]:
            tile = TileFormulas(
                AttentionOperands._make(tensors[:_OPERAND_COUNT]),
                scale=self.scale,
                is_causal=self.is_causal,
                dropout_p=self.dropout_p,
                first_query=first_query,
            )
            return formula(tile, *tensors[_OPERAND_COUNT:])

        function: FlatFunction = apply_formula
        for mode, chosen in self.differentiations[len(modes) :]:
            if mode == _REVERSE:
                function = derivatives.pullback(function, chosen)
            else:
                function = derivatives.pushforward(function, chosen)
        return function

    def _completed(self, results: Sequence[Tensor | None], tensors: Sequence[Any]) -> Grads:
        """Return exactly the results that the signature promises, in their dtypes."""
        completed: Grads = []
        for result, template in zip(results, self.signature.templates, strict=True):
            if template is None:
                completed.append(None)
            elif result is None:
                completed.append(torch.zeros_like(tensors[template]))
            else:
                completed.append(result.to(tensors[template].dtype))
        return completed


def _wide_zeros(template: Tensor) -> Tensor:
    return template.new_zeros(template.shape, dtype=wide_dtype(template.dtype))


def _output(tile: TileFormulas) -> Sequence[Tensor | None]:
    return [tile.output()]


def _output_tangent(tile: TileFormulas, *tangents: Tensor | None) -> Sequence[Tensor | None]:
    return [tile.output_tangent(Changes._make(tangents[:_OPERAND_COUNT]))]


def _second_gradients(
    tile: TileFormulas, output_grad: Tensor, *cotangents: Tensor | None
) -> Sequence[Tensor | None]:
    by_operands, by_output_grad = tile.second_gradients(output_grad, Changes._make(cotangents))
    return [*by_operands, by_output_grad]


def _gradient_tangents(
    tile: TileFormulas, output_grad: Tensor, *tangents: Tensor | None
) -> Sequence[Tensor | None]:
    of_operands = Changes._make(tangents[:_OPERAND_COUNT])
    return tile.gradient_tangents(output_grad, of_operands, tangents[_OPERAND_COUNT])


_FORMULAS: dict[tuple[str, ...], Callable[..., Sequence[Tensor | None]]] = {
    (): _output,
    (_FORWARD,): _output_tangent,
    (_REVERSE,): TileFormulas.gradients,
    (_REVERSE, _FORWARD): _gradient_tangents,
    (_REVERSE, _REVERSE): _second_gradients,
}
"""By the modes of its differentiations, each formula. It takes the arguments after the operands."""


class _TileLoopFunction(torch.autograd.Function):
    @staticmethod
    def forward(loop: TileLoop, *tensors: Any) -> tuple[Tensor | None, ...]:
        if not any(faking.is_fake(tensor) for tensor in tensors):
            with engine.without_autocast():
                return tuple(loop.compute(*tensors))
        *present, _spare = _traceable_op()(tensors, json.dumps(dataclasses.asdict(loop)))
        remaining = iter(present)
        templates = loop.signature.templates
        results = [None if template is None else next(remaining) for template in templates]
        return *results, *remaining

    @staticmethod
    def setup_context(
        ctx: FunctionContext, inputs: tuple[object, ...], output: tuple[Tensor | None, ...]
    ) -> None:
        ctx.loop, *tensors = inputs
        layouts, templates = ctx.loop.signature
        arguments = tensors[: len(layouts)]
        log_sums = output[len(templates) :]
        fused_results = output if log_sums else ()
        ctx.mark_non_differentiable(*log_sums)
        ctx.save_for_backward(*arguments, *fused_results)
        ctx.save_for_forward(*arguments)
        ctx.set_materialize_grads(False)
        ctx.tensor_count = len(tensors)
        ctx.output_count = len(output)

    @staticmethod
    def backward(ctx: FunctionContext, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        layouts, templates = ctx.loop.signature
        saved = ctx.saved_tensors
        cotangents = cotangents[: len(templates)]
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (1 + ctx.tensor_count)
        arguments = saved[: len(layouts)]
        fused_results = derivatives.detached(saved[len(layouts) :])
        derivative = ctx.loop.differentiated(_REVERSE, derivatives.wanted(ctx, arguments))
        grads = derivative(*arguments, *cotangents, *fused_results)
        return None, *grads, *[None] * (ctx.tensor_count - len(grads))

    @staticmethod
    def jvp(ctx: FunctionContext, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        signature = ctx.loop.signature
        arguments = ctx.saved_tensors
        tangents = tangents[: len(signature.layouts)]
        zeros = derivatives.map_present(torch.zeros_like, signature.templates_among(arguments))
        derivative = ctx.loop.differentiated(_FORWARD, [entry is not None for entry in tangents])
        results = derivative(*arguments, *tangents, *zeros)
        return *results, *[None] * (ctx.output_count - len(results))

    @staticmethod
    def vmap(
        info: VmapInfo, axes: Axes, loop: TileLoop, *tensors: Tensor | None
    ) -> tuple[tuple[Tensor | None, ...], Axes]:
        batched = [
            None if tensor is None else batching.batch_first(tensor, axis, info.batch_size)
            for tensor, axis in zip(tensors, axes[1:], strict=True)
        ]
        results = tuple(loop(*batched))
        return results, batching.leading_axes(results)


def _from_json(text: str) -> TileLoop:
    fields = json.loads(text)
    steps = fields.pop("differentiations")
    loop = TileLoop(**fields)
    for mode, chosen in steps:
        loop = loop.differentiated(mode, chosen)
    return loop


@functools.cache
def _traceable_op() -> Callable[..., list[Tensor]]:
    """Register a `TileLoop` as one op, whose results are those that are not None, and a spare.

    Unrolled in a trace, the tiles would compile slowly, and might all be kept at once. The spare is
    there because Inductor's C++ crashes on a list of one result.
    """

    def run(tensors: Sequence[Any], loop_json: str) -> list[Tensor]:
        with torch.no_grad(), engine.without_autocast():
            results = _from_json(loop_json).compute(*tensors)
        present = [result.contiguous() for result in results if result is not None]
        return [*present, tensors[0].new_zeros(1)]

    def run_on_fakes(tensors: Sequence[Any], loop_json: str) -> list[Tensor]:
        loop = _from_json(loop_json)
        operands = AttentionOperands._make(tensors[:_OPERAND_COUNT])
        templates = [tensors[index] for index in loop.signature.templates if index is not None]
        present = [template.new_empty(template.shape) for template in templates]
        if loop.has_fused_forward(operands):
            present.append(cpu_kernels.empty_log_sums(operands.query))
        return [*present, operands.query.new_empty(1)]

    schema = "(Tensor?[] tensors, str loop_json) -> Tensor[]"
    op = torch.library.custom_op("diffparams::tiled_attention", run, mutates_args=(), schema=schema)
    op.register_fake(run_on_fakes)
    return op
