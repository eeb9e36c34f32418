"""Decompositions that put the kernel of `matmul.h` in place of the products that it suits."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Sequence
from importlib import resources
from types import NotImplementedType

import torch
from torch import Tensor

from diffparams._torch import faking, inductor

aten = torch.ops.aten

C_TYPES = {torch.float32: "float", torch.float64: "double"}
_MAX_SHORT_SIDE = 256
"""With every side longer than this, BLAS is at its best."""
_MAX_RIGHT_BYTES = 2**20
"""Our kernel does not block its right operand, which must stay in the second-level cache."""
_MULTIPLICATIONS_PER_THREAD = 2**19


def _bmm(left: Tensor, right: Tensor) -> Tensor | NotImplementedType:
    batch, m, k = left.shape
    n = right.shape[2]
    if left.dtype not in C_TYPES or not left.is_cpu or 0 in (batch, m, k, n):
        return NotImplemented

    # These two need no kernel, and fuse with their neighbours.
    if k == 1:
        return left * right
    if n == 1 and (left.stride(2) == 1 or m == 1):
        return (left * right.mT).sum(2, keepdim=True)

    # The kernel's vectors lie along the result's rows, which must not be too short for them.
    if n < min(m, 8) and left.stride(1) == 1:
        flipped = _bmm(right.mT, left.mT)
        if not isinstance(flipped, Tensor):
            return NotImplemented
        return flipped.mT

    if min(m, n, k) > _MAX_SHORT_SIDE or k * n * left.itemsize > _MAX_RIGHT_BYTES:
        return NotImplemented
    useful_threads = 1 + batch * m * n * k // _MULTIPLICATIONS_PER_THREAD
    threads = min(torch.get_num_threads(), useful_threads)
    revision = zlib.crc32(_header().encode())
    return _matmul_op()(left, right, threads, revision)


def _mm(left: Tensor, right: Tensor) -> Tensor | NotImplementedType:
    product = _bmm(left[None], right[None])
    if not isinstance(product, Tensor):
        return NotImplemented
    return product[0]


def _addmm(
    bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor | NotImplementedType:
    if beta != 1 or alpha != 1:
        return NotImplemented
    product = _mm(left, right)
    if not isinstance(product, Tensor):
        return NotImplemented
    return product + bias


DECOMPOSITIONS: dict[faking.Op, Callable[..., object]] = {
    aten.mm.default: _mm,
    aten.bmm.default: _bmm,
    aten.addmm.default: _addmm,
}
"""Each returns `NotImplemented` for the products that are best left to BLAS."""


@functools.cache
def _matmul_op() -> faking.Op:
    """Return the op that stands for the kernel. Its `revision` ties Inductor's cache to the C++."""

    def matmul(left: Tensor, right: Tensor, threads: int, revision: int) -> Tensor:
        return left @ right

    def empty_product(left: Tensor, right: Tensor, threads: int, revision: int) -> Tensor:
        return left.new_empty(left.shape[0], left.shape[1], right.shape[2])

    definition = torch.library.custom_op("diffparams::matmul", matmul, mutates_args=())
    definition.register_fake(empty_product)
    op = torch.ops.diffparams.matmul.default
    inductor.lower_to_cpp(op, _header(), _matmul_cpp)
    return op


def _matmul_cpp(operands: Sequence[inductor.Operand], threads: int, revision: int) -> str:
    left, right = operands
    batch, m, k = left.shape
    n = right.shape[2]
    numbers = ", ".join(map(str, (threads, batch, m, n, k, *left.strides, *right.strides)))
    pointers = f"in0 + {left.offset}, in1 + {right.offset}, out"
    return f"diffparams::matmul<{C_TYPES[left.dtype]}, {numbers}>({pointers});"


@functools.cache
def _header() -> str:
    return resources.files(__package__).joinpath("matmul.h").read_text()
