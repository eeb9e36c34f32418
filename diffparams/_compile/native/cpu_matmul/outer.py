"""A native kernel that writes each client's product of factors into a large result."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffparams._compile import backends
from diffparams._compile.native.cpu_matmul.products import C_TYPES, integers
from diffparams._compile.program import laid_out
from diffparams._torch import inductor

_MOST_ROWS, _CACHED_BYTES = 96, 3 * 2**17
"""With longer factors the arithmetic outweighs the memory, and BLAS is as quick. The kernel does
not block its right factor, which must stay in the second-level cache."""
_LEAST_BYTES = 128
"""A row of the result must hold two of the widest vectors."""


def write_outer(left: Tensor, right: Tensor, out: Tensor, positions: Sequence[int]) -> bool:
    """Set `out[positions] = left.mT @ right`, if the kernel suits them. Return whether it does."""
    (count, rows, m), n = left.shape, right.shape[2]
    suits = (
        all(type(t) is Tensor and t.is_cpu and t.dtype == out.dtype for t in (left, right, out))
        and out.dtype in C_TYPES
        and (out.shape[1:], out.stride()[1:], len(positions)) == ((m, n), (n, 1), count)
        and 0 <= min(positions) <= max(positions) < len(out)
        and 0 < rows <= _MOST_ROWS
        and _LEAST_BYTES <= n * out.itemsize <= _CACHED_BYTES // rows
        and backends.is_native(on_cpu=True)
    )
    if suits:
        _run(_kernel(out.dtype), left, right, out, positions)
    return suits


def _run(kernel: Any, left: Tensor, right: Tensor, out: Tensor, positions: Sequence[int]) -> None:
    (count, rows, m), n = left.shape, right.shape[2]
    tensors, starts = (*laid_out([left, right]), out), np.arange(count, dtype=np.int64) * rows
    spans = np.stack([positions, starts, starts + rows], 1)
    threads = min(torch.get_num_threads(), left.numel() * n // 2**19 + 1)
    kernel(*map(Tensor.data_ptr, tensors), spans.ctypes.data, count, m, n, out.stride(0), threads)
    torch.autograd.graph.increment_version(out)


@functools.cache
def _kernel(dtype: torch.dtype) -> Any:
    source = (
        f"using T = {C_TYPES[dtype]};\n" + (resources.files(__package__) / "outer.h").read_text()
    )
    with backends.lock:
        kernel = inductor.load_cpp(source, "-ffp-contract=fast").kernel
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 5, None
    left, right = integers(2, 3, 11).to(dtype), integers(2, 3, 47).to(dtype)
    _run(kernel, left, right, out := left.new_zeros(2, 11, 47), range(2))
    if not torch.equal(out, left.mT @ right):
        raise RuntimeError("its product of factors is not torch's")
    return kernel
