"""Compare our products with torch's on small integers, whose sums are the same in any order."""

from __future__ import annotations

import ctypes
import re

import numpy as np
import torch
from torch import Tensor

from diffparams._compile.native.cpu_matmul.orientation import orient
from diffparams._compile.native.cpu_matmul.products import C_TYPES, DECOMPOSITIONS
from diffparams._torch import faking
from diffparams._torch.inductor import NativeCode

_KERNEL = re.compile(
    r"void (?P<name>\w+)\([^)]*\) \{ diffparams::matmul<(?P<c_type>\w+), (?P<numbers>[\d, ]+)>"
    r"\(in0 \+ (?P<left_offset>\d+), in1 \+ (?P<right_offset>\d+),"
)
_DTYPES = {c_type: dtype for dtype, c_type in C_TYPES.items()}


def agrees() -> bool:
    """Return whether our rewrites of a graph keep its value."""
    bias = _integers(3)
    left = _integers(4, 5)
    right = _integers(5, 3)
    addmm = DECOMPOSITIONS[torch.ops.aten.addmm.default]
    for operands in [
        (bias, left, right),
        (bias, left[:, :1], right[:1]),
        (bias[:1], left, right[:, :1]),
        (bias, left.T, right[:4]),
    ]:
        result = addmm(*operands)
        if not isinstance(result, Tensor) or not result.equal(torch.addmm(*operands)):
            return False

    def read_transposed(left: Tensor, right: Tensor) -> Tensor:
        return -(left @ right).T

    graph = faking.record_graph(read_transposed, faking.stand_ins([left, right]))
    orient(graph)
    return torch.equal(graph(left, right), read_transposed(left, right))


def check_kernels(code: NativeCode) -> None:
    """Run each of our kernels in `code` once, and raise unless it gives torch's product."""
    matches = list(_KERNEL.finditer(code.source))
    if len(matches) != code.source.count("diffparams::matmul<"):
        raise RuntimeError("a product's kernel cannot be found in Inductor's code")
    for match in matches:
        _check_kernel(code, match)


def _check_kernel(code: NativeCode, match: re.Match[str]) -> None:
    _threads, batch, m, n, k, *strides = map(int, match["numbers"].split(","))
    dtype = _DTYPES[match["c_type"]]
    left = _operand((batch, m, k), strides[:3], int(match["left_offset"]), dtype)
    right = _operand((batch, k, n), strides[3:], int(match["right_offset"]), dtype)
    out = left.new_full((batch, m, n), torch.nan)

    kernel = code.kernel(match["name"])
    kernel.restype = None
    storages = [tensor.untyped_storage() for tensor in (left, right, out)]
    kernel(*[ctypes.c_void_p(storage.data_ptr()) for storage in storages])
    for index in range(batch):
        if not torch.equal(out[index], torch.mm(left[index], right[index])):
            raise RuntimeError(f"its product of {m}x{k} by {k}x{n} is not torch's")


def _operand(shape: tuple[int, ...], strides: list[int], offset: int, dtype: torch.dtype) -> Tensor:
    axes = zip(shape, strides, strict=True)
    last = offset + sum((size - 1) * stride for size, stride in axes)
    return _integers(last + 1).to(dtype).as_strided(shape, strides, offset)


def _integers(*shape: int) -> Tensor:
    """Draw from a new generator, which leaves the user's random numbers as they are."""
    values = np.random.default_rng(shape).integers(-3, 4, shape, np.int8)
    return torch.from_numpy(values).float()
