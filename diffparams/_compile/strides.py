"""Write `as_strided` in terms of values, because compiled code chooses its memory layouts.

Autograd uses it for every in-place op on a view, such as a ReLU after a 3-D linear layer.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, fx

from diffparams._torch import faking
from diffparams._utils.fallbacks import Unsupported

aten = torch.ops.aten


def replace_strided(module: fx.GraphModule) -> bool:
    """Point the strided ops at Python functions, and return whether there were any.

    The graph must then be recorded again, which turns those functions into ops.
    """
    strided = [node for node in module.graph.nodes if "as_strided" in str(node.target)]
    for node in strided:
        base = faking.fake_tensor(node.all_input_nodes[0])
        order = sorted(range(base.ndim), key=base.stride, reverse=True)
        fills_storage = base.untyped_storage().nbytes() == base.nbytes
        is_dense = fills_storage and base.permute(order).is_contiguous()
        if node.target not in _REPLACEMENTS or not is_dense:
            raise Unsupported("it uses as_strided on part of a tensor's memory.")
        node.target = _REPLACEMENTS[node.target]
        node.args = (order, *node.args)
    module.recompile()
    return bool(strided)


def _read(
    order: list[int], base: Tensor, size: list[int], stride: list[int], offset: int | None = None
) -> Tensor:
    """Compute `as_strided` for a `base` whose axes lie in memory in this `order`."""
    memory = base.permute(order).reshape(-1)
    if not _is_whole_memory(base, size, stride):
        memory = memory[_addresses(size, stride, offset, base.device)]
    return memory.reshape(size)


def _write(
    order: list[int],
    base: Tensor,
    values: Tensor,
    size: list[int],
    stride: list[int],
    offset: int | None = None,
) -> Tensor:
    """Compute `as_strided_scatter` for a `base` whose axes lie in memory in this `order`."""
    memory = values.reshape(-1)
    in_order = base.permute(order)
    if not _is_whole_memory(base, size, stride):
        addresses = _addresses(size, stride, offset, base.device)
        memory = in_order.reshape(-1).index_put((addresses,), memory)
    inverse_order = [order.index(axis) for axis in range(base.ndim)]
    return memory.reshape(in_order.shape).permute(inverse_order)


def _is_whole_memory(base: Tensor, size: list[int], stride: list[int]) -> bool:
    """Return whether a view with this size and stride is all of `base`'s memory, in order."""
    for axis, length in enumerate(size):
        if length > 1 and stride[axis] != math.prod(size[axis + 1 :]):
            return False
    return math.prod(size) == base.numel()


def _addresses(
    size: list[int], stride: list[int], offset: int | None, device: torch.device
) -> Tensor:
    """Return where in memory each entry of the view lies, as one vector."""
    addresses = torch.full((), offset or 0, dtype=torch.int64, device=device)
    for length, step in zip(size, stride, strict=True):
        addresses = addresses[..., None] + step * torch.arange(length, device=device)
    return addresses.reshape(-1)


_REPLACEMENTS = {aten.as_strided.default: _read, aten.as_strided_scatter.default: _write}
