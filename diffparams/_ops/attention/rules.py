"""Choose between torch's kernel, tiles and plain ops for `F.scaled_dot_product_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffparams._ops import derivatives
from diffparams._ops.attention.arguments import AttentionArguments
from diffparams._ops.attention.composite import composite_attention
from diffparams._ops.attention.tiled import tiled_attention
from diffparams._ops.autocast import lowered
from diffparams._ops.mode import Rewrites, rewrites
from diffparams._ops.watch import TorchFunction
from diffparams._torch import cudnn, engine, internals
from diffparams._torch.engine import FunctionContext

# With fewer scores in one head than these, the ops of the tiles cost more than they save.
_LEAST_SCORES_ON_CPU = 2**15
_LEAST_SCORES_ELSEWHERE = 2**20


@rewrites(F.scaled_dot_product_attention)
def attention(mode: Rewrites, *args: Any, **kwargs: Any) -> Tensor | NotImplementedType:
    """Rewrite `F.scaled_dot_product_attention`."""
    if mode.ordinary:
        return in_training_loop(mode, F.scaled_dot_product_attention, *args, **kwargs)
    call = AttentionArguments(*args, **kwargs)
    if _suits_tiles(call):
        return tiled_attention(call)
    return composite_attention(call)


def in_training_loop(
    mode: TorchFunctionMode, func: TorchFunction, /, *args: Any, **kwargs: Any
) -> Tensor | NotImplementedType:
    """Run attention where one backward pass is expected, so that more remain possible.

    For any other `func` it returns `NotImplemented`.
    """
    if func is F.multi_head_attention_forward:
        with mode:
            return internals.see_through(func)(*args, **kwargs)
    if func is not F.scaled_dot_product_attention:
        return NotImplemented

    call = AttentionArguments(*args, **kwargs)
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)
    # Dropout's masks must not depend on whether there is a graph.
    if (is_recorded or call.dropout_p) and call.query.is_cpu and _suits_tiles(call):
        return tiled_attention(call)
    if call.dropout_p or not is_recorded or not all(map(derivatives.is_dense, call.operands)):
        return NotImplemented
    first_node = engine.next_node_number()
    output = func(*args, **kwargs)
    cudnn.guard_attention_of(output, since=first_node)
    return _with_higher_derivatives(output, *call)


def _suits_tiles(call: AttentionArguments) -> bool:
    """Return whether the call is large, and valid: the kernels check nothing."""
    if min(operand.ndim for operand in call.operands) < 2:
        return False
    least = _LEAST_SCORES_ON_CPU if call.query.is_cpu else _LEAST_SCORES_ELSEWHERE
    if call.query.shape[-2] * call.key.shape[-2] < least:
        return False
    if isinstance(call.scale, Tensor) or not 0 <= call.dropout_p < 1:
        return False
    for tensor in call.tensors:
        is_usual = derivatives.is_dense(tensor) and tensor.numel() > 0
        if not is_usual or tensor.device != call.query.device:
            return False
    return _has_valid_shapes(call) and _has_valid_dtypes(call)


def _has_valid_shapes(call: AttentionArguments) -> bool:
    query, key, value = call.operands
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        return False
    batch_end = -2
    if call.enable_gqa:
        batch_end = -3
        if any(operand.ndim < 3 for operand in call.operands):
            return False
        if query.shape[-3] % key.shape[-3] or query.shape[-3] % value.shape[-3]:
            return False
    batch_shape = query.shape[:batch_end]
    if not all(_expands_to(operand.shape[:batch_end], batch_shape) for operand in (key, value)):
        return False
    scores_shape = (*query.shape[:-1], key.shape[-2])
    return call.attn_mask is None or _expands_to(call.attn_mask.shape, scores_shape)


def _expands_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def _has_valid_dtypes(call: AttentionArguments) -> bool:
    dtypes = {lowered(operand[..., :0]).dtype for operand in call.operands}
    if len(dtypes) > 1 or not call.query.is_floating_point():
        return False
    mask = call.attn_mask
    return mask is None or mask.dtype == torch.bool or mask.is_floating_point()


@derivatives.one_op
def _with_higher_derivatives(output: Tensor, *arguments: object) -> Tensor:
    return _BypassKernel.apply(output, *arguments)


class _BypassKernel(torch.autograd.Function):
    """The identity on the kernel's output. It also takes the arguments that the kernel had.

    A backward pass that builds a graph goes around the kernel's, which has no derivative.
    """

    @staticmethod
    def forward(ctx: FunctionContext, output: Tensor, *arguments: Any) -> Tensor:
        call = AttentionArguments(*arguments)
        ctx.save_for_backward(*call.operands, call.attn_mask)
        ctx.options = {
            "is_causal": call.is_causal,
            "scale": call.scale,
            "enable_gqa": call.enable_gqa,
        }
        ctx.dtype = output.dtype
        return output.detach()

    @staticmethod
    def backward(ctx: FunctionContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        argument_count = len(AttentionArguments._fields)
        if not torch.is_grad_enabled():
            return grad, *[None] * argument_count

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> list[Tensor]:
            call = AttentionArguments(
                query=query.to(ctx.dtype),
                key=key.to(ctx.dtype),
                value=value.to(ctx.dtype),
                attn_mask=mask,
                **ctx.options,
            )
            return [composite_attention(call)]

        tensors = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1 : 1 + len(tensors)]
        with engine.without_autocast():
            grads = derivatives.pullback(attend, wanted)(*tensors, grad)
        return None, *grads, *[None] * (argument_count - len(tensors))
