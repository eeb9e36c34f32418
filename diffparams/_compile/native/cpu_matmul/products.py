"""Decompositions that put the kernel of `matmul.h` in place of the products that it suits."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from diffparams._torch import faking, inductor

aten = torch.ops.aten

C_TYPES = {torch.float32: "float", torch.float64: "double"}
_SKINNY = 96
"""With every side longer than this, BLAS is at its best."""
_CACHED_BYTES = 2**18
"""Our kernel does not block its right operand, which must stay in the second-level cache."""
_WORK_PER_THREAD = 2**19


def integers(*shape: int) -> Tensor:
    """From a generator of their own, which leaves the user's random numbers alone."""
    return torch.from_numpy(np.random.default_rng(shape).integers(-3, 4, shape, np.int8)).float()


@functools.cache
def _header() -> str:
    return resources.files(__package__).joinpath("matmul.h").read_text()


def _source(operands: Sequence[inductor.Operand], threads: int, revision: int) -> str:
    a, b = operands
    (batch, m, k), n = a.shape, b.shape[2]
    numbers = ", ".join(map(str, (threads, batch, m, n, k, *a.strides, *b.strides)))
    pointers = f"in0 + {a.offset}, in1 + {b.offset}, out"
    return f"diffparams::matmul<{C_TYPES[a.dtype]}, {numbers}>({pointers});"


@functools.cache
def _native() -> Any:
    """The op that stands for the kernel. `revision` ties Inductor's cache to the C++ source."""

    def product(a: Tensor, b: Tensor, threads: int, revision: int) -> Tensor:
        return a @ b

    op = torch.library.custom_op("diffparams::matmul", product, mutates_args=())
    op.register_fake(lambda a, b, *_: a.new_empty(len(a), a.shape[1], b.shape[2]))
    inductor.lower_to_cpp(torch.ops.diffparams.matmul.default, _header(), _source)
    return torch.ops.diffparams.matmul.default


def _bmm(a: Tensor, b: Tensor) -> Any:
    (batch, m, k), n = a.shape, b.shape[2]
    if a.dtype not in C_TYPES or not a.is_cpu or 0 in (batch, m, k, n):
        return NotImplemented
    # These need no kernel of their own, and fuse with their neighbours.
    if k == 1:
        return a * b
    if n == 1 and (a.stride(2) == 1 or m == 1):
        return (a * b.mT).sum(2, keepdim=True)
    if n < min(m, 8) and a.stride(1) == 1:
        flipped = _bmm(b.mT, a.mT)
        return flipped if flipped is NotImplemented else flipped.mT
    if min(m, n, k) > _SKINNY or k * n * a.itemsize > _CACHED_BYTES:
        return NotImplemented
    threads = min(torch.get_num_threads(), batch * m * n * k // _WORK_PER_THREAD + 1)
    return _native()(a, b, threads, zlib.crc32(_header().encode()))


def _mm(a: Tensor, b: Tensor) -> Any:
    product = _bmm(a[None], b[None])
    return product if product is NotImplemented else product[0]


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _mm(a, b) if beta == alpha == 1 else NotImplemented
    return product if product is NotImplemented else product + bias


DECOMPOSITIONS: dict[Any, Any]
DECOMPOSITIONS = {aten.mm.default: _mm, aten.bmm.default: _bmm, aten.addmm.default: _addmm}
"""Each returns `NotImplemented` for the products that are best left to BLAS."""


def orient(module: fx.GraphModule) -> None:
    """Compute `(b.mT @ a.mT).mT` wherever `a @ b` is only ever read transposed.

    Autograd gives a linear layer's gradient that way round, and the copy costs more than the
    product.
    """
    graph = module.graph
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, aten.bmm.default) and _read_transposed(node):
            with graph.inserting_before(node):
                a, b = (graph.call_function(aten.transpose.int, (x, -2, -1)) for x in node.args)
                flipped = graph.call_function(node.target, (b, a))
                node.replace_all_uses_with(
                    graph.call_function(aten.transpose.int, (flipped, -2, -1))
                )
            graph.erase_node(node)
    module.recompile()


def _read_transposed(product: fx.Node) -> bool:
    """Whether the ops that read the product, but for other products, all step across its rows."""
    votes, pending, seen = [], [product], set[fx.Node]()
    while pending:
        node = pending.pop()
        value = faking.fake_value(node)
        for user in node.users:
            if _keeps_layout(user):
                pending += [user] * (user not in seen)
                seen.add(user)
            elif user.op != "output" and user.target not in DECOMPOSITIONS:
                steps = [s for s, size in zip(value.stride(), value.shape, strict=True) if size > 1]
                votes.append(len(steps) > 1 and steps[-1] != 1 and steps[-2] == 1)
    return bool(votes) and all(votes)


def _keeps_layout(node: fx.Node) -> bool:
    """Whether it is a view, or a pointwise op whose operands and result all lie alike."""
    if not isinstance(faking.fake_value(node), Tensor):
        return False
    if faking.is_view(node.target):
        return True
    values = [faking.fake_value(n) for n in (node, *node.all_input_nodes)]
    layouts = {(value.shape, value.stride()) for value in values if value.numel() > 1}
    return faking.has_tag(node.target, torch.Tag.pointwise) and len(layouts) == 1
