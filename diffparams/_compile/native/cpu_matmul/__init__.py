"""Matrix products for compiled CPU code: per-client ones are too small or too skinny for BLAS.

They are compared with torch's on small integers, whose sums are the same in any order.
"""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from diffparams._compile import backends
from diffparams._compile.native.cpu_matmul.products import DECOMPOSITIONS, integers, orient
from diffparams._compile.partition import reshaping
from diffparams._torch import faking, inductor

__all__ = ["agrees", "available", "compiled"]

_KERNEL = re.compile(
    r"void (\w+)\([^)]*\) \{ diffparams::matmul<(\w+), ([\d, ]+)>\(in0 \+ (\d+), in1 \+ (\d+),"
)


def available() -> bool:
    return sys.platform != "win32"


def agrees() -> bool:
    """Whether the rewrites of a graph keep its value. `compiled` tries the native kernels."""
    bias, a, b = integers(3), integers(4, 5), integers(5, 3)
    cases = [(bias, a, b), (bias, a[:, :1], b[:1]), (bias[:1], a, b[:, :1]), (bias, a.T, b[:4])]
    addmm = DECOMPOSITIONS[torch.ops.aten.addmm.default]
    flipped = _oriented(
        faking.record_graph(lambda a, b: -(a @ b).T, faking.stand_ins([a, b])), [a, b]
    )
    pairs = [(addmm(*case), torch.addmm(*case)) for case in cases] + [(flipped(a, b), -(a @ b).T)]
    return all(torch.equal(*pair) for pair in pairs)


def compiled(
    graph: fx.GraphModule, inputs: Sequence[Tensor], builder: inductor.Builder | None
) -> inductor.Compiled:
    """The graph's native code, with our products. It raises if one of them is not torch's."""
    code = backends.compiled(_oriented(graph, inputs), inputs, DECOMPOSITIONS, builder)
    kernels = _KERNEL.findall(code.source)
    if len(kernels) != code.source.count("diffparams::matmul<"):
        raise RuntimeError("a product's kernel cannot be found in Inductor's code")
    for name, kind, numbers, *offsets in kernels:
        _, batch, m, n, k, *strides = map(int, numbers.split(","))
        dtype = torch.float32 if kind == "float" else torch.float64
        a = _operand((batch, m, k), strides[:3], int(offsets[0]), dtype)
        b = _operand((batch, k, n), strides[3:], int(offsets[1]), dtype)
        out, kernel = a.new_full((batch, m, n), torch.nan), code.kernel(name)
        kernel.restype = None
        kernel(*(ctypes.c_void_p(t.untyped_storage().data_ptr()) for t in (a, b, out)))
        if not all(map(torch.equal, out, map(torch.mm, a, b))):
            raise RuntimeError(f"its product of {m}x{k} by {k}x{n} is not torch's")
    return code


def _oriented(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
    new = reshaping(faking.record_graph(graph, faking.stand_ins(inputs, keep_strides=True)))
    new.meta = new.meta | graph.meta
    orient(new)
    return new


def _operand(shape: Sequence[int], strides: list[int], offset: int, dtype: torch.dtype) -> Tensor:
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return integers(last + 1).to(dtype).as_strided(shape, strides, offset)
