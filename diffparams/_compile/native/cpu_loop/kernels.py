"""Call a compiled CPU graph's kernels on bare addresses.

Inductor's wrapper makes a tensor of every buffer and view, which for a small model takes longer
than the kernels do. Here they share one scratch area, and a whole loop can run in one native call.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from ctypes import c_int64, c_void_p

import numpy as np
import torch
from torch import Tensor

from diffparams._compile import backends
from diffparams._compile.accelerator import CPU_LOOP
from diffparams._compile.build_request import BuildRequest
from diffparams._compile.native.cpu_loop import driver
from diffparams._compile.native.cpu_loop.wrapper import Extent
from diffparams._torch import inductor
from diffparams._utils import numerics

_BYTES_PER_THREAD = 2**20
_KERNEL_ERROR = "a kernel threw an exception"


class Kernels:
    """A runner that can also be given addresses: of the graph's inputs, then of its outputs.

    Its first call is compared with the graph's ops. Those round otherwise, so if the two differ,
    Inductor's wrapper of the same kernels decides. That wrapper also words a kernel's errors.

    Args:
        library: The compiled driver, which has this `interface`.
        kernels: The functions that the interface names.
        request: The graph that they were built from.

    Attributes:
        outputs: How each output lies in memory. None shares memory with another, or with an input.
        output_bytes: The size of each output.
        is_loop_checked: Whether `repeat` or `each` has been compared with calls one by one.
    """

    def __init__(
        self,
        library: ctypes.CDLL,
        kernels: list[inductor.CFunction],
        interface: driver.Interface,
        request: BuildRequest,
    ) -> None:
        self.graph = request.graph
        self.outputs = interface.outputs
        self.is_loop_checked = False
        self._request = request
        self._is_checked = False
        self.output_bytes = [extent.nbytes for extent in interface.outputs]
        self._scratch_bytes = driver.aligned(interface.scratch_bytes)

        addresses = [ctypes.cast(kernel, c_void_p).value for kernel in kernels]
        self._kernel_table = struct.pack(f"{len(addresses)}P", *addresses)
        self._native_run = library.run
        self._native_run.argtypes = (c_void_p, c_void_p, c_int64, c_void_p)
        self._native_run.restype = c_int64
        self._native_each = library.each
        self._native_each.argtypes = (*[c_void_p] * 3, c_int64, c_void_p, c_int64, c_int64)
        self._native_each.restype = c_int64

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return CPU_LOOP.attempt(lambda: self._run_once(inputs), lambda: self._wrapped(inputs))

    def repeat(self, table: np.ndarray) -> None:
        """Run once for each row of addresses, in order. The caller keeps that memory alive."""
        table = np.ascontiguousarray(table, np.intp)
        while len(table) > 0:
            done = self._run(table.ctypes.data, len(table))
            table = table[done:]

    def each(self, tensors: list[Tensor], strides: list[int], count: int) -> None:
        """Run `count` independent times, on the inputs and outputs in `tensors`.

        Each time, the inputs lie `strides` bytes further, and each output follows the one before.
        """
        strides = strides + self.output_bytes
        total_bytes = count * (self._scratch_bytes + sum(strides))
        threads = min(torch.get_num_threads(), count, 1 + total_bytes // _BYTES_PER_THREAD)
        scratch = inductor.cpu_allocator()((threads * self._scratch_bytes,), (1,), torch.uint8)
        status = self._native_each(
            self._kernel_table,
            _addresses(tensors),
            struct.pack(f"{len(strides)}q", *strides),
            count,
            scratch.data_ptr(),
            self._scratch_bytes,
            threads,
        )
        if status < 0:
            raise RuntimeError(_KERNEL_ERROR)

    @functools.cached_property
    def _wrapped(self) -> backends.Runner:
        return backends.build_wrapped(self._request)

    def _run_once(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        outputs = empty(self.outputs)
        self.run_into(inputs, outputs)
        return outputs

    def run_into(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Run once, and write to `outputs`, which `empty` has made. It has no fallback."""
        self._run(_addresses(inputs + outputs), 1)
        if not self._is_checked:
            if not all(map(_is_near, outputs, self.graph.forward(*inputs))):
                check_equal(outputs, self._wrapped(list(inputs)))
            self._is_checked = True

    def _run(self, table: bytes | int, rows: int) -> int:
        """Run the first of the `rows` in `table`, or more, and return how many were done."""
        scratch = inductor.cpu_allocator()((self._scratch_bytes,), (1,), torch.uint8)
        done = self._native_run(self._kernel_table, table, rows, scratch.data_ptr())
        if done < 0:
            raise RuntimeError(_KERNEL_ERROR)
        return done


def empty(extents: Sequence[Extent]) -> list[Tensor]:
    """Return an uninitialised tensor for each of `extents`."""
    return list(itertools.starmap(inductor.cpu_allocator(), extents))


def check_equal(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Raise unless two runs of the same kernels agree. These draw no random numbers."""
    for new, old in zip(actual, expected, strict=True):
        if not _has_same_type(new, old) or not numerics.close(new, old, same_kernels=True):
            raise RuntimeError("its result is not that of the plain path")


def _addresses(tensors: list[Tensor]) -> bytes:
    return struct.pack(f"{len(tensors)}P", *map(Tensor.data_ptr, tensors))


def _has_same_type(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and actual.dtype == expected.dtype


def _is_near(actual: Tensor, expected: Tensor) -> bool:
    """Return whether a kernel's result is that of torch's ops, but for rounding."""
    if not _has_same_type(actual, expected):
        return False
    if not numerics.is_differentiable(expected):
        # Rounding may flip a few entries of a mask, or move a few maxima.
        return _is_near(actual.float(), expected.float())
    # The scale allows for a gradient that is zero, of which rounding leaves only noise.
    return bool(numerics.close(actual, expected, same_kernels=False, scale=1))
