"""Normalisation layers.

The fused kernels' backward passes treat the saved mean and variance as constants when they are
differentiated under `vmap`, in forward mode or a third time, with no error. Built from `sum` and
`rsqrt` they are right to any order. Bad input is left to the kernels, whose errors users know.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffparams._ops.mode import Rewrite, Rewrites, rewrites
from diffparams._torch import functorch, internals
from diffparams._utils.numerics import wide_dtype, widen

NativeResults = tuple[Tensor, ...] | NotImplementedType
"""The output of a `native_` op, and then the statistics that it also returns."""


class CumulativeMomentum:
    """Replaces `momentum=None`, for which BatchNorm reads its counter as a Python number."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer


class _CentredInput(NamedTuple):
    """An input less its mean, that mean, and the variance. The last two keep their axes."""

    centred: Tensor
    mean: Tensor
    variance: Tensor


class _ChannelVectors(NamedTuple):
    """The tensors of batch and instance norm that have an entry for each channel."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None

    @property
    def running(self) -> tuple[Tensor | None, Tensor | None]:
        return self.running_mean, self.running_var

    def running_needs_grad(self) -> bool:
        """Return whether the kernels would refuse the statistics, as those of a replayed step."""
        return any(buffer is not None and functorch.needs_grad(buffer) for buffer in self.running)


def _kernel_fails(mode: Rewrites, x: Tensor) -> bool:
    # The batching rules also refuse what autocast gives them: half inputs with float32 weights.
    return mode.beyond_one_backward or (x.dtype.itemsize == 2 and mode.batched)


def _moments(x: Tensor, dims: list[int]) -> _CentredInput:
    # The backward passes of `mean` and of a difference would divide and negate at the size of `x`.
    x = widen(x)
    share = 1 / max(1, math.prod(x.shape[dim] for dim in dims))
    mean = x.sum(dims, keepdim=True) * share
    centred = x + -mean
    variance = (centred * centred).sum(dims, keepdim=True) * share
    return _CentredInput(centred=centred, mean=mean, variance=variance)


def _standardised(x: Tensor, dims: list[int], eps: float) -> Tensor:
    moments = _moments(x, dims)
    return moments.centred * (moments.variance + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if weight is not None:
        x = x * weight
    if bias is not None:
        x = x + bias
    return x.to(dtype)


def _along_channels(vector: Tensor | None, x: Tensor) -> Any:
    """Reshape a vector so that it is broadcast along axis 1 of `x`. None passes."""
    if vector is None:
        return None
    return vector.reshape(x.shape[1], *[1] * (x.ndim - 2))


def _output_dtype(x: Tensor) -> torch.dtype:
    # On CUDA, autocast runs layer and group norms in float32.
    if x.is_cuda and torch.is_autocast_enabled("cuda"):
        return wide_dtype(x.dtype)
    return x.dtype


def _trailing_dims(x: Tensor, shape: Sequence[int] | int) -> list[int]:
    """Return the last axes of `x` if they have this `shape`, and otherwise none."""
    sizes = [shape] if isinstance(shape, int) else list(shape)
    if list(x.shape[-len(sizes) :]) != sizes:
        return []
    return list(range(-len(sizes), 0))


@rewrites(F.layer_norm, torch.layer_norm)
def _layer_norm(
    mode: Rewrites,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor | NotImplementedType:
    if not _kernel_fails(mode, input):
        return NotImplemented
    dims = _trailing_dims(input, normalized_shape)
    if not dims:
        return NotImplemented
    if not mode.batched:
        # The kernel's result is contiguous.
        input = input.contiguous()
    return _affine(_standardised(input, dims, eps), weight, bias, _output_dtype(input))


@rewrites(F.rms_norm, torch.rms_norm)
def _rms_norm(
    mode: Rewrites,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor | NotImplementedType:
    if mode.ordinary or input.is_complex():
        return NotImplemented
    dims = _trailing_dims(input, normalized_shape)
    if not dims:
        return NotImplemented
    x = widen(input)
    if eps is None:
        eps = torch.finfo(x.dtype).eps
    mean_square = (x * x).mean(dims, keepdim=True)
    return _affine(x * (mean_square + eps).rsqrt(), weight, None, input.dtype)


@rewrites(F.group_norm, torch.group_norm)
def _group_norm(
    mode: Rewrites,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor | NotImplementedType:
    # On any other layout the kernel asks for the memory format, which `vmap` cannot tell.
    is_needed = _kernel_fails(mode, input) or (mode.batched and not input.is_contiguous())
    if not is_needed or input.ndim < 2 or input.shape[1] % num_groups:
        return NotImplemented
    groups = input.reshape(len(input), num_groups, -1)
    standardised = _standardised(groups, [-1], eps).reshape(input.shape)
    weight = _along_channels(weight, input)
    bias = _along_channels(bias, input)
    return _affine(standardised, weight, bias, _output_dtype(input))


@rewrites(F.batch_norm)
def _batch_norm(
    mode: Rewrites,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | CumulativeMomentum = 0.1,
    eps: float = 1e-5,
) -> Tensor | NotImplementedType:
    vectors = _ChannelVectors(
        running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    if training and running_mean is not None:
        mode.protection.check(F.batch_norm, vectors.running)
    is_needed = (
        _kernel_fails(mode, input)
        or mode.traced
        or isinstance(momentum, CumulativeMomentum)
        # On the way to cuDNN, torch asks for the memory format, which `vmap` cannot tell.
        or (mode.batched and not (input.is_cpu or input.is_contiguous()))
        or vectors.running_needs_grad()
    )
    if not is_needed:
        return NotImplemented
    if not training:
        return _by_running_statistics(input, vectors, eps)
    return _by_input_statistics(input, [0, *range(2, input.ndim)], vectors, momentum, eps)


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
) -> Tensor | NotImplementedType:
    vectors = _ChannelVectors(
        running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    if use_input_stats and running_mean is not None:
        mode.protection.check(F.instance_norm, vectors.running)
    if mode.ordinary and not vectors.running_needs_grad():
        return NotImplemented
    if not use_input_stats:
        return _by_running_statistics(input, vectors, eps)
    return _by_input_statistics(input, list(range(2, input.ndim)), vectors, momentum, eps)


def _fit_channels(vectors: _ChannelVectors, x: Tensor) -> bool:
    if x.ndim < 2 or x.numel() == 0:
        return False
    return all(vector is None or vector.shape == x.shape[1:2] for vector in vectors)


def _by_running_statistics(
    x: Tensor, vectors: _ChannelVectors, eps: float
) -> Tensor | NotImplementedType:
    if vectors.running_mean is None or vectors.running_var is None or not _fit_channels(vectors, x):
        return NotImplemented
    centred = x - _along_channels(vectors.running_mean, x)
    variance = _along_channels(vectors.running_var, x)
    return _scaled_per_channel(centred, variance, vectors, eps, x.dtype)


def _by_input_statistics(
    x: Tensor,
    dims: list[int],
    vectors: _ChannelVectors,
    momentum: float | CumulativeMomentum,
    eps: float,
) -> Tensor | NotImplementedType:
    """Normalise over `dims`, and update the running statistics."""
    if not _fit_channels(vectors, x) or all(x.shape[dim] == 1 for dim in dims):
        return NotImplemented
    centred, mean, variance = _moments(x, dims)
    count = x.numel() // mean.numel()
    if vectors.running_mean is not None:
        _update_running(vectors.running_mean, mean, momentum)
    if vectors.running_var is not None:
        _update_running(vectors.running_var, variance * (count / (count - 1)), momentum)
    return _scaled_per_channel(centred, variance, vectors, eps, x.dtype)


def _update_running(
    buffer: Tensor, statistic: Tensor, momentum: float | CumulativeMomentum
) -> None:
    share: float | Tensor
    if isinstance(momentum, CumulativeMomentum):
        share = 1 / momentum.layer.get_buffer("num_batches_tracked").to(statistic.dtype)
    else:
        share = momentum
    per_channel = statistic.detach().mean(0).reshape(-1)
    buffer.copy_((1 - share) * buffer + share * per_channel)


def _scaled_per_channel(
    centred: Tensor, variance: Tensor, vectors: _ChannelVectors, eps: float, dtype: torch.dtype
) -> Tensor:
    # The weight joins the deviation while that is small, which saves a product of the input's size.
    scale = (variance + eps).rsqrt()
    if vectors.weight is not None:
        scale = scale * _along_channels(vectors.weight, centred)
    return _affine(centred, scale, _along_channels(vectors.bias, centred), dtype)


def _with_native_order(rule: Rewrite, training_name: str) -> Rewrite:
    """Adapt a rule to `torch.batch_norm` or `torch.instance_norm`, which take the weight first."""
    names = (
        *("input", "weight", "bias", "running_mean", "running_var"),
        *(training_name, "momentum", "eps", "cudnn_enabled"),
    )

    def reordered(mode: Rewrites, *args: object, **kwargs: object) -> object:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        arguments.pop("cudnn_enabled", None)
        return rule(mode, **arguments)

    return reordered


rewrites(torch.batch_norm)(_with_native_order(_batch_norm, "training"))
rewrites(torch.instance_norm)(_with_native_order(_instance_norm, "use_input_stats"))


def _native_statistics(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor]:
    """Return the mean and the inverse deviation as constants, as a native kernel does."""
    moments = _moments(x.detach(), dims)
    return moments.mean, (moments.variance + eps).rsqrt()


@rewrites(torch.native_layer_norm)
def _native_layer_norm(
    mode: Rewrites,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> NativeResults:
    output = _layer_norm(mode, input, normalized_shape, weight, bias, eps)
    if output is NotImplemented:
        return NotImplemented
    return output, *_native_statistics(input, _trailing_dims(input, normalized_shape), eps)


@rewrites(torch.native_group_norm)
def _native_group_norm(
    mode: Rewrites,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> NativeResults:
    output = _group_norm(mode, input, group, weight, bias, eps)
    if output is NotImplemented:
        return NotImplemented
    mean, inverse_deviation = _native_statistics(input.reshape(len(input), group, -1), [-1], eps)
    return output, mean[..., 0], inverse_deviation[..., 0]


@rewrites(torch.native_batch_norm)
def _native_batch_norm(
    mode: Rewrites,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> NativeResults:
    output = _batch_norm(
        mode, input, running_mean, running_var, weight, bias, training, momentum, eps
    )
    if output is NotImplemented:
        return NotImplemented
    mean, inverse_deviation = _native_statistics(input, [0, *range(2, input.ndim)], eps)
    if not training:
        return output, mean.new_empty(0), mean.new_empty(0)
    return output, mean.flatten(), inverse_deviation.flatten()


def _exported_batch_norm(mode: Rewrites, *args: Any) -> NativeResults:
    """Serve both overloads of the op, of which one has no running statistics."""
    input, weight, bias, *running, training, momentum, eps = args
    mean, variance = running or (None, None)
    return _native_batch_norm(mode, input, weight, bias, mean, variance, training, momentum, eps)


def _exported_frozen_batch_norm(mode: Rewrites, *args: Any) -> NativeResults:
    input, weight, bias, mean, variance, momentum, eps = args
    return _native_batch_norm(
        mode, input, weight, bias, mean, variance, training=False, momentum=momentum, eps=eps
    )


def _exported_functional_batch_norm(mode: Rewrites, *args: Any) -> NativeResults:
    """Return the new running statistics too, and leave the given ones as they are."""
    input, weight, bias, mean, variance, *options = args
    mean = mean.clone()
    variance = variance.clone()
    results = _native_batch_norm(mode, input, weight, bias, mean, variance, *options)
    if results is NotImplemented:
        return NotImplemented
    return *results, mean, variance


EXPORTED_BATCH_NORMS: dict[str, Rewrite] = {
    "_native_batch_norm_legit": _exported_batch_norm,
    "_native_batch_norm_legit_no_training": _exported_frozen_batch_norm,
    "_native_batch_norm_legit_functional": _exported_functional_batch_norm,
}
"""By name, the rules for the ops that an exported graph has in place of BatchNorm."""


@rewrites(internals.WEIGHT_NORM)
def _weight_norm(mode: Rewrites, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """Avoid the kernel, whose second derivative is wrong even in plain autograd."""
    squares = widen(v).square()
    if dim == -1:
        # As in torch, -1 means one norm for the whole tensor.
        squares = squares.sum()
    elif v.ndim > 1:
        other_dims = [other for other in range(v.ndim) if other != dim % v.ndim]
        squares = squares.sum(other_dims, keepdim=True)
    return (v * (g / squares.sqrt())).to(v.dtype)
