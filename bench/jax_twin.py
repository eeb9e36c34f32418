"""The JAX counterpart of a torch model, in JAX's usual layouts: NHWC, HWIO and `[in, out]`.

Importing this module imports JAX, so do it in a contender's `build` or `read`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor, nn

from bench import models

Params = dict[str, Array]

# From torch's layout of a weight to JAX's.
_AXES = {nn.Linear: (1, 0), nn.Conv2d: (2, 3, 1, 0)}


def array(tensor: Tensor) -> Array:
    return jnp.array(tensor.detach().cpu().numpy())


def batch(net: nn.Module, tensors: models.Batch) -> tuple[Array, Array]:
    """`(x, y)` with any leading axes; images for a convolution get their channels last."""
    x, y = tensors
    convolves = any(isinstance(layer, nn.Conv2d) for layer in net.modules())
    return array(x.movedim(-3, -1) if convolves else x), array(y)


def _axes(net: nn.Module) -> dict[str, tuple[int, ...]]:
    return {
        f"{name}.weight".lstrip("."): _AXES[type(layer)]
        for name, layer in net.named_modules()
        if type(layer) in _AXES
    }


def params(net: nn.Module) -> Params:
    axes = _axes(net)
    return {k: array(p.permute(axes[k]) if k in axes else p) for k, p in net.named_parameters()}


def to_torch(net: nn.Module, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    """The inverse of `params`, for arrays with any leading axes. Other names pass through."""
    tensors = {name: torch.from_numpy(np.array(value)) for name, value in arrays.items()}
    for name, axes in _axes(net).items():
        last = range(-len(axes), 0)
        tensors[name] = tensors[name].movedim(tuple(last), tuple(last[axis] for axis in axes))
    return tensors


def forward(layer: nn.Module, p: Params, x: Array, prefix: str = "") -> Array:
    """`layer(x)`. A module of a workload's own takes part by defining `jax_forward(p, x)`."""
    weight, bias = p.get(f"{prefix}weight"), p.get(f"{prefix}bias", 0.0)
    match layer:
        case _ if hasattr(layer, "jax_forward"):
            own = {k.removeprefix(prefix): v for k, v in p.items() if k.startswith(prefix)}
            return layer.jax_forward(own, x)
        case nn.Sequential():
            for name, child in layer.named_children():
                x = forward(child, p, x, f"{prefix}{name}.")
            return x
        case nn.Linear():
            return x @ weight + bias
        case nn.Embedding():
            return weight[x]
        case nn.Conv2d():
            padding, layout = [(n, n) for n in layer.padding], ("NHWC", "HWIO", "NHWC")
            return bias + lax.conv_general_dilated(
                x, weight, layer.stride, padding, dimension_numbers=layout
            )
        case nn.BatchNorm2d():
            centred = x - x.mean((0, 1, 2))
            return centred * lax.rsqrt((centred**2).mean((0, 1, 2)) + layer.eps) * weight + bias
        case nn.MaxPool2d(kernel_size=int(size), stride=int(stride)):
            window, strides = (1, size, size, 1), (1, stride, stride, 1)
            return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, "VALID")
        case nn.Flatten():
            return (jnp.moveaxis(x, -1, 1) if x.ndim == 4 else x).reshape(len(x), -1)
        case nn.ReLU():
            return jax.nn.relu(x)
        case nn.Tanh():
            return jnp.tanh(x)
    raise TypeError(f"{type(layer).__name__} has no JAX counterpart: give it a jax_forward(p, x).")


def _cross_entropy(logits: Array, y: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], axis=1).mean()


def _squared_error(out: Array, y: Array) -> Array:
    return ((out - y) ** 2).mean()


def loss(torch_loss: Callable[..., Tensor], net: nn.Module) -> Callable[[Params, Any], Array]:
    """`(params, batch) -> scalar`, for one of the losses in `bench.models`."""
    known = {models.cross_entropy: _cross_entropy, models.squared_error: _squared_error}
    criterion = known[torch_loss]
    return lambda p, batch: criterion(forward(net, p, batch[0]), batch[1])


def out_in(net: nn.Module, arrays: Mapping[str, Array]) -> Params:
    """Switch the weights of Linear layers between `[in, out]` and `[out, in]`."""
    linear = {name for name, axes in _axes(net).items() if len(axes) == 2}
    return {name: value.mT if name in linear else value for name, value in arrays.items()}


def problem(
    torch_loss: Callable[..., Tensor], net: nn.Module, *, transposed: bool
) -> tuple[Callable[[Params, Any], Array], Params]:
    """The loss and its parameters; if `transposed`, Linear layers compute `x @ weight.T`."""
    usual = loss(torch_loss, net)
    if not transposed:
        return usual, params(net)
    return lambda p, batch: usual(out_in(net, p), batch), out_in(net, params(net))


def jitted(fn: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """The call to time. Its arguments are on the device already, and are not constants to XLA."""
    compiled = jax.jit(fn)
    return lambda: jax.block_until_ready(compiled(*args))
