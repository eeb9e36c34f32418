"""Read a leaf: its shape, the norm of each client's part, and the range of its entries."""

from __future__ import annotations

import contextlib
import functools
import math
import reprlib
from typing import NamedTuple, TypeAlias, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parameter import is_lazy

from diffparams._torch import functorch
from diffparams._utils import call_context, wording
from diffparams._utils.numerics import is_differentiable, is_readable, widen

Array: TypeAlias = NDArray[np.float64]

BLOCK = 2**22
"""How many numbers are read at a time, so that no copy of a large tensor is made."""
_WIDTH = 60
_EXOTIC = (RuntimeError, TypeError, ValueError)
"""What a sparse, nested or quantised tensor raises for an op that it lacks."""


class Measure(NamedTuple):
    """What is known of a leaf.

    Attributes:
        shape: Empty for a value that is no tensor.
        size: The number of entries.
        traits: Its dtype, its device if that is not the CPU, and its place in autograd's graph.
        norms: Shape `[clients]`, or `[]` without a client axis. None if it has no norm.
    """

    shape: str = ""
    size: int = 0
    traits: tuple[str, ...] = ()
    norms: Array | None = None


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Return whether `value` is a tensor that has a shape."""
    return isinstance(value, Tensor) and not is_lazy(value)


def can_read(tensor: Tensor) -> bool:
    """Return whether the entries can be read, and without adding ops to a trace."""
    return is_readable(tensor) and not call_context.is_tracing()


@functools.singledispatch
def measure(value: object, *, stacked: bool) -> Measure:
    """Read a leaf, which has the clients along axis 0 if it is `stacked`."""
    if not is_tensor(value):
        return Measure()
    norms = None
    if is_differentiable(value) and can_read(value):
        with contextlib.suppress(*_EXOTIC):
            norms = functorch.on_plain(functools.partial(_norms, stacked=stacked), value)
    return Measure(shape=shape_of(value), size=value.numel(), traits=traits_of(value), norms=norms)


def _norms(tensor: Tensor, *, stacked: bool) -> Array:
    if stacked and tensor.ndim > 0:
        return row_norms(tensor).numpy()
    return row_norms(tensor[None])[0].numpy()


def shape_of(tensor: Tensor) -> str:
    """Return the shape as a list."""
    if tensor.is_nested:
        return "[nested]"
    return str(list(tensor.shape))


def traits_of(tensor: Tensor) -> tuple[str, ...]:
    """Return the words for `Measure.traits`. The dtype comes first."""
    traits = [str(tensor.dtype).removeprefix("torch.")]
    if not tensor.is_cpu:
        traits.append(str(tensor.device))
    if functorch.needs_grad(tensor):
        traits.append("leaf" if tensor.is_leaf else "not a leaf")
    return tuple(traits)


def values_of(value: object) -> str:
    """Return the range of a tensor's finite entries, or any other value's short `repr`."""
    if not is_tensor(value):
        return wording.shortened(reprlib.repr(value), _WIDTH)
    if can_read(value):
        with contextlib.suppress(*_EXOTIC):
            return str(functorch.on_plain(_range, value))
    return ""


def _range(tensor: Tensor) -> str:
    if tensor.numel() == 1:
        return wording.number(tensor.item())
    low, high = (end.item() for end in torch.aminmax(tensor))
    if not (math.isfinite(low) and math.isfinite(high)):
        return _range(tensor[tensor.isfinite()])
    return wording.span(low, high)


def as_array(value: object) -> Array | None:
    """Return the entries of a real tensor in float64, or None if they cannot be read."""
    if not is_tensor(value) or not can_read(value) or value.is_complex():
        return None
    entries: Array = functorch.on_plain(lambda plain: plain.detach().cpu().double().numpy(), value)
    return entries


def row_norms(tensor: Tensor) -> Tensor:
    """Return the norm of each `tensor[i]` in float64 on the CPU, even if its square overflows."""
    tensor = tensor.detach()
    if len(tensor) > 1 and tensor.stride(0) == 0:
        return row_norms(tensor[:1]).repeat(len(tensor))
    width = math.prod(tensor.shape[1:])
    blocks = tensor.split(max(1, BLOCK // max(1, width)))
    return torch.cat([_block_norms(widen(block.reshape(len(block), width))) for block in blocks])


def _block_norms(rows: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(rows, dim=1).cpu().double()
    doubtful = (norms.isinf() | (norms < 1e-15)).nonzero()[:, 0]
    if len(doubtful) and rows.any():
        sizes = rows[doubtful].abs().cpu().double()
        scale = sizes.amax(1).nan_to_num(posinf=1.0).clamp(min=1e-300)
        norms[doubtful] = scale * torch.linalg.vector_norm(sizes / scale[:, None], dim=1)
    return norms
