"""Normalisation layers.

The fused kernels' backward passes treat the saved mean and variance as constants when they are
differentiated under `vmap`, in forward mode or a third time, with no error. Built from `sum` and
`rsqrt` they are right to any order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import functorch, internals
from diffparams._utils.numerics import widened


def _kernel_fails(mode: Rewrites, x: Tensor) -> bool:
    """The batching rules also refuse what autocast gives them: half inputs, float32 weights."""
    return mode.exact or (x.dtype.itemsize == 2 and mode.batched)


def _has_graph(running: tuple[Tensor | None, ...]) -> bool:
    """The kernels refuse statistics that require grad, as all in a replayed carry do."""
    return any(statistic is not None and functorch.needs_grad(statistic) for statistic in running)


def _centred(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, the mean and the variance.

    The backward passes of `mean` and of a difference would divide and negate at the size of `x`.
    """
    x = widened(x)
    share = 1 / max(1, math.prod(x.shape[dim] for dim in dims))
    mean = x.sum(dims, keepdim=True) * share
    centred = x + -mean
    return centred, mean, (centred * centred).sum(dims, keepdim=True) * share


def _standardised(x: Tensor, dims: list[int], eps: float) -> Tensor:
    centred, _, variance = _centred(x, dims)
    return centred * (variance + eps).rsqrt()


def _scaled(
    centred: Tensor, variance: Tensor, eps: float, affine: Sequence[Any], dtype: torch.dtype
) -> Tensor:
    """With a weight for each channel, which joins the deviation before that meets `centred`."""
    (weight, bias), scale = affine, (variance + eps).rsqrt()
    return _affine(centred, scale if weight is None else scale * weight, bias, dtype)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x = x if weight is None else x * weight
    return (x if bias is None else x + bias).to(dtype)


def _per_channel(x: Tensor, *vectors: Any) -> list[Any]:
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    return [None if vector is None else vector.reshape(shape) for vector in vectors]


def _autocast_dtype(x: Tensor) -> torch.dtype:
    """On accelerators, autocast runs layer and group norms in float32."""
    return widened(x).dtype if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype


def _trailing(x: Tensor, shape: Sequence[int] | int) -> list[int] | None:
    """The axes that `shape` covers; None if it does not fit, which the kernel should report."""
    shape = [shape] if isinstance(shape, int) else list(shape)
    return list(range(-len(shape), 0)) if list(x.shape[-len(shape) :]) == shape else None


@rewrites(F.layer_norm, torch.layer_norm)
def _layer_norm(
    mode: Rewrites,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    if not _kernel_fails(mode, input) or not (dims := _trailing(input, normalized_shape)):
        return NotImplemented
    input = input if mode.batched else input.contiguous()  # as the kernel's result is
    return _affine(_standardised(input, dims, eps), weight, bias, _autocast_dtype(input))


@rewrites(F.rms_norm, torch.rms_norm)
def _rms_norm(
    mode: Rewrites,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    if mode.ordinary or input.is_complex() or not (dims := _trailing(input, normalized_shape)):
        return NotImplemented
    x = widened(input)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _affine(x * ((x * x).mean(dims, keepdim=True) + eps).rsqrt(), weight, None, input.dtype)


@rewrites(F.group_norm, torch.group_norm)
def _group_norm(
    mode: Rewrites,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    # On any other layout the kernel asks for the memory format, which `vmap` cannot tell.
    needed = _kernel_fails(mode, input) or (mode.batched and not input.is_contiguous())
    if not needed or input.ndim < 2 or input.shape[1] % num_groups:
        return NotImplemented
    groups = _standardised(input.reshape(len(input), num_groups, -1), [-1], eps)
    weight, bias = _per_channel(input, weight, bias)
    return _affine(groups.reshape(input.shape), weight, bias, _autocast_dtype(input))


class CumulativeMomentum:
    """Replaces `momentum=None`, for which BatchNorm reads its counter as a Python number."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer


def _with_statistics(
    x: Tensor,
    dims: list[int],
    running: tuple[Any, Any],
    affine: tuple[Tensor | None, Tensor | None],
    use_input: bool,
    momentum: Any,
    eps: float,
) -> Tensor:
    """Normalise over `dims` and update the running statistics, or normalise by them."""
    vectors = _per_channel(x, *affine)
    if not use_input:
        mean, variance = _per_channel(x, *running)
        return _scaled(x - mean, variance, eps, vectors, x.dtype)
    centred, mean, variance = _centred(x, dims)
    count = x.numel() // mean.numel()
    for buffer, new in zip(running, (mean, variance * (count / (count - 1))), strict=True):
        if buffer is not None:
            share = momentum
            if isinstance(momentum, CumulativeMomentum):
                share = 1 / momentum.layer.get_buffer("num_batches_tracked").to(new.dtype)
            buffer.copy_((1 - share) * buffer + share * new.detach().mean(0).reshape(-1))
    return _scaled(centred, variance, eps, vectors, x.dtype)


def _is_valid(x: Tensor, dims: list[int], use_input: bool, *vectors: Tensor | None) -> bool:
    """Bad input is left to the kernel, whose errors users know."""
    fits = x.ndim > 1 and all(v is None or v.shape == x.shape[1:2] for v in vectors)
    return fits and x.numel() > 0 and (not use_input or any(x.shape[dim] > 1 for dim in dims))


@rewrites(F.batch_norm)
def _batch_norm(
    mode: Rewrites,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Any:
    dims, running = [0, *range(2, input.ndim)], (running_mean, running_var)
    if training and running_mean is not None:
        mode.protection.check(F.batch_norm, running)
    needed = _kernel_fails(mode, input) or mode.traced or isinstance(momentum, CumulativeMomentum)
    # On the way to cuDNN, torch asks for the memory format, which `vmap` cannot tell.
    needed = needed or (mode.batched and not (input.is_cpu or input.is_contiguous()))
    if not (needed or _has_graph(running)) or not _is_valid(
        input, dims, training, *running, weight, bias
    ):
        return NotImplemented
    return _with_statistics(input, dims, running, (weight, bias), training, momentum, eps)


@rewrites(F.instance_norm)
def _instance_norm(
    mode: Rewrites,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    dims, running = list(range(2, input.ndim)), (running_mean, running_var)
    if use_input_stats and running_mean is not None:
        mode.protection.check(F.instance_norm, running)
    needed = not mode.ordinary or _has_graph(running)
    if not needed or not _is_valid(input, dims, use_input_stats, *running, weight, bias):
        return NotImplemented
    return _with_statistics(input, dims, running, (weight, bias), use_input_stats, momentum, eps)


def _weights_first(rule: Any) -> Any:
    """`torch.batch_norm` and `torch.instance_norm` order their arguments unlike `F`'s."""

    def reordered(
        mode: Rewrites, input: Tensor, weight: Any, bias: Any, *rest: Any, **named: Any
    ) -> Any:
        named.pop("cudnn_enabled", None)
        if len(rest) < 2:
            return rule(mode, input, *rest, weight=weight, bias=bias, **named)
        return rule(mode, input, *rest[:2], weight, bias, *rest[2:5], **named)

    return reordered


rewrites(torch.batch_norm)(_weights_first(_batch_norm))
rewrites(torch.instance_norm)(_weights_first(_instance_norm))


def _statistics(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor]:
    """What a native kernel also returns: the mean and the inverse deviation, as constants."""
    _, mean, variance = _centred(x.detach(), dims)
    return mean, (variance + eps).rsqrt()


@rewrites(torch.native_layer_norm)
def _native_layer_norm(mode: Rewrites, x: Tensor, shape: Any, w: Any, b: Any, eps: float) -> Any:
    if (out := _layer_norm(mode, x, shape, w, b, eps)) is NotImplemented:
        return out
    return out, *_statistics(x, list(range(-len(shape), 0)), eps)


@rewrites(torch.native_group_norm)
def _native_group_norm(mode: Rewrites, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *_, groups, eps = rest
    if (out := _group_norm(mode, x, groups, weight, bias, eps)) is NotImplemented:
        return out
    return out, *(s[..., 0] for s in _statistics(x.reshape(len(x), groups, -1), [-1], eps))


@rewrites(torch.native_batch_norm)
def _native_batch_norm(mode: Rewrites, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *running, training, momentum, eps = rest
    mean, variance = running or (None, None)
    out = _batch_norm(mode, x, mean, variance, weight, bias, training, momentum, eps)
    if out is NotImplemented:
        return out
    statistics = _statistics(x, [0, *range(2, x.ndim)], eps)
    return out, *(s.flatten() if training else s.new_empty(0) for s in statistics)


def _frozen_batch_norm(mode: Rewrites, *args: Any) -> Any:
    return _native_batch_norm(mode, *args[:5], False, *args[5:])


def _functional_batch_norm(mode: Rewrites, *args: Any) -> Any:
    running = [statistic.clone() for statistic in args[3:5]]
    found = _native_batch_norm(mode, *args[:3], *running, *args[5:])
    return found if found is NotImplemented else (*found, *running)


NATIVE: dict[str, Any] = {
    "_native_batch_norm_legit": _native_batch_norm,
    "_native_batch_norm_legit_no_training": _frozen_batch_norm,
    "_native_batch_norm_legit_functional": _functional_batch_norm,
}
"""By name, the ops that an exported graph has in place of BatchNorm."""


@rewrites(internals.WEIGHT_NORM)
def _weight_norm(mode: Rewrites, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The kernel's second derivative is wrong even in plain autograd."""
    dims = [d for d in range(v.ndim) if dim == -1 or d != dim % v.ndim]
    squares = widened(v).square()
    norm = (squares.sum(dims, keepdim=dim != -1) if dims else squares).sqrt()
    return (v * (g / norm)).to(v.dtype)
