"""Call a compiled CPU graph's kernels on bare addresses.

Inductor's own wrapper makes a tensor of every buffer and view, which for a small model takes longer
than the kernels do. Here they share one scratch area, and a whole loop can run in one native call.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, fx

from diffparams._compile.backends import Runner
from diffparams._compile.native.cpu_loop.wrapper import Extent
from diffparams._torch import inductor
from diffparams._utils.accelerators import CPU_LOOP
from diffparams._utils.numerics import differs

_BYTES_PER_THREAD = 2**20


class Kernels:
    """A runner that can also be given addresses: of the graph's inputs, then of its outputs.

    Its first call is compared with the `graph`'s own ops. Those round otherwise, so if they differ,
    Inductor's wrapper of the same kernels decides. `plain()` builds that, which also words the
    errors that a kernel throws.

    Attributes:
        outputs: How each output lies in memory. None shares memory with another, or with an input.
        repeated: Whether a block of its calls has been compared with the same calls one by one.
    """

    def __init__(
        self,
        driver: ctypes.CDLL,
        kernels: list[int],
        scratch: int,
        outputs: list[Extent],
        graph: fx.GraphModule,
        plain: Callable[[], Runner],
    ) -> None:
        self.outputs, self.repeated = outputs, False
        self.graph, self._plain, self._checked = graph, plain, False
        self._kernels, self._scratch = struct.pack(f"{len(kernels)}P", *kernels), scratch
        self._driver, pointer = driver.run, ctypes.c_void_p
        self._driver.argtypes = pointer, pointer, ctypes.c_int64, pointer
        self._each, number = driver.each, ctypes.c_int64
        self._each.argtypes = pointer, pointer, pointer, number, pointer, number, number
        self._driver.restype = self._each.restype = number
        self._sizes = [extent.nbytes for extent in outputs]

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return CPU_LOOP.attempt(lambda: self._once(inputs), lambda: self._plain()(inputs))

    def _once(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        outputs = empty(self.outputs)
        row = inputs + outputs
        self._run(struct.pack(f"{len(row)}P", *map(Tensor.data_ptr, row)), 1)
        if not self._checked:
            if not all(map(_is_near, outputs, self.graph.forward(*inputs))):
                check_equal(outputs, self._plain()(list(inputs)))
            self._checked = True
        return outputs

    def repeat(self, table: np.ndarray) -> None:
        """Run once for each row of addresses. The caller keeps that memory alive."""
        table = np.ascontiguousarray(table, np.intp)
        while len(table):
            table = table[self._run(table.ctypes.data, len(table)) :]

    def each(self, tensors: list[Tensor], steps: list[int], count: int) -> None:
        """Run `count` independent times, on the inputs and outputs in `tensors`.

        Each time, the inputs lie `steps` bytes further, and each output follows the one before.
        """
        steps, size = steps + self._sizes, self._scratch + -self._scratch % 64
        work = count * (size + sum(steps))
        threads = min(torch.get_num_threads(), count, 1 + work // _BYTES_PER_THREAD)
        scratch = inductor.cpu_allocator()((threads * size,), (1,), torch.uint8)
        first = struct.pack(f"{len(steps)}P", *map(Tensor.data_ptr, tensors))
        table = struct.pack(f"{len(steps)}q", *steps)
        if self._each(self._kernels, first, table, count, scratch.data_ptr(), size, threads) < 0:
            raise RuntimeError("a kernel threw an exception")

    def _run(self, table: bytes | int, rows: int) -> int:
        scratch = inductor.cpu_allocator()((self._scratch,), (1,), torch.uint8)
        if (done := self._driver(self._kernels, table, rows, scratch.data_ptr())) < 0:
            raise RuntimeError("a kernel threw an exception")
        return done


def _is_near(found: Tensor, expected: Tensor) -> bool:
    """Rounding may flip a few ReLUs or maxima, and leaves only noise in a gradient that is zero."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    wide = torch.promote_types(found.dtype, torch.float64)
    found, expected = (tensor.to(wide).nan_to_num(1, 1, -1) for tensor in (found, expected))
    return bool((found - expected).norm() <= 0.02 * expected.norm() + 1e-5)


def check_equal(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Both come from the same kernels, so no ReLU flips; and these draw no random numbers."""
    for new, old in zip(found, expected, strict=True):
        if (new.shape, new.dtype) != (old.shape, old.dtype) or differs(new, old).any():
            raise RuntimeError("its result is not that of the plain path")


def empty(extents: Sequence[Extent]) -> list[Tensor]:
    return list(itertools.starmap(inductor.cpu_allocator(), extents))
