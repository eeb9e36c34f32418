"""Write the C++ that calls a graph's kernels in turn, with their buffers in one scratch area.

One run of the graph is a *row* of addresses: those of its inputs, and then those of its outputs.
"""

from __future__ import annotations

import json
import re
import string
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from diffparams._compile.build_request import dtype_name
from diffparams._compile.native.cpu_loop import wrapper
from diffparams._compile.native.cpu_loop.wrapper import Extent, KernelSchedule, View

ALIGNMENT = 64
_MAX_SCRATCH_BYTES = 2**24
"""Past this, tensors cost little beside their data, and malloc would map new pages at each call."""
_DECLARATION = re.compile(r'extern "C"\s+void\s+(\w+)\(((?:\s*(?:const )?(?:at::)?\w+\* \w+,?)+)\)')
"""Matches a kernel that takes only pointers, and gives its name and its parameters."""
_DRIVER = """
#include <cstdint>
#include <cstring>
#include <ctime>
$types
constexpr int64_t WIDTH = $width;
struct At {
  char* address;
  template <typename T> operator T*() const { return reinterpret_cast<T*>(address); }
};
// Returns how many rows were done, which is fewer when it is time to look for Ctrl-C; or -1.
extern "C" int64_t run(void (*const* kernels)(), char* const* row, int64_t rows, char* scratch) {
  const auto second = std::time(nullptr);
  int64_t done = 0;
  try {
    do {
      $body
      row += WIDTH;
    } while (++done < rows && std::time(nullptr) == second);
  } catch (...) {
    return -1;
  }
  return done;
}
// Row `i` has the addresses `first + i * steps`. Each thread has `size` bytes of `scratch`.
extern "C" int64_t each(void (*const* kernels)(), char* const* first, const int64_t* steps,
                        int64_t rows, char* scratch, int64_t size, int64_t threads) {
  const auto share = [&](int64_t thread) {
    char* row[WIDTH];
    for (int64_t i = rows * thread / threads; i < rows * (thread + 1) / threads; ++i) {
      for (int64_t column = 0; column < WIDTH; ++column)
        row[column] = first[column] + i * steps[column];
      if (run(kernels, row, 1, scratch + thread * size) < 0) return true;
    }
    return false;
  };
  if (threads == 1) return -int64_t(share(0));
  int64_t failed = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : failed)
  for (int64_t thread = 0; thread < threads; ++thread) failed += share(thread);
  return -failed;
}
"""
"""Each graph gets a copy, which calls each kernel through the type that Inductor declared."""


class Interface(NamedTuple):
    """What a driver needs from its caller.

    Attributes:
        kernels: The names of the kernels whose addresses it takes as a table.
        outputs: How each output lies in memory.
    """

    kernels: list[str]
    scratch_bytes: int
    outputs: list[Extent]

    def to_json(self) -> str:
        """Return the text from which `from_json` makes an equal interface."""
        outputs = [(shape, strides, dtype_name(dtype)) for shape, strides, dtype in self.outputs]
        return json.dumps({**self._asdict(), "outputs": outputs})

    @classmethod
    def from_json(cls, text: str) -> Interface:
        """Make an interface from the result of `to_json`."""
        fields = json.loads(text)
        outputs = [
            Extent(shape=tuple(shape), strides=tuple(strides), dtype=getattr(torch, dtype))
            for shape, strides, dtype in fields["outputs"]
        ]
        return cls(
            kernels=fields["kernels"], scratch_bytes=fields["scratch_bytes"], outputs=outputs
        )


class Driver(NamedTuple):
    """The C++ source of a graph's driver, and how to call it."""

    source: str
    interface: Interface


def aligned(nbytes: int) -> int:
    """Round `nbytes` up to a multiple of the `ALIGNMENT`."""
    return nbytes + -nbytes % ALIGNMENT


def write(source: str, inputs: Sequence[Extent], result_count: int) -> Driver | None:
    """Return a driver that does what the wrapper in Inductor's `source` does.

    The result is None unless the wrapper only calls kernels, its first `result_count` outputs are
    contiguous, and the graph is small enough to gain by a driver.
    """
    schedule = wrapper.read(source, inputs)
    if schedule is None:
        return None
    kernels = [call.kernel for call in schedule.calls]
    signatures = dict(_DECLARATION.findall(source))
    outputs = [view.extent for view in schedule.outputs]
    if not signatures.keys() >= set(kernels) or len(outputs) < result_count:
        return None
    if not all(extent.is_contiguous() for extent in outputs[:result_count]):
        return None
    memory = _MemoryPlan(schedule, input_count=len(inputs))
    if memory.scratch_bytes > _MAX_SCRATCH_BYTES:
        return None

    body = _body(schedule, signatures, memory)
    code = string.Template(_DRIVER).substitute(
        types=_type_declarations(body), width=len(inputs) + len(outputs), body=body
    )
    interface = Interface(kernels=kernels, scratch_bytes=memory.scratch_bytes, outputs=outputs)
    return Driver(source=code, interface=interface)


class _MemoryPlan:
    """Where each buffer lies: at an address in the row, or in the scratch area.

    Attributes:
        copied_outputs: By their column in the row, the outputs that cannot be computed in place,
            because they are part of a buffer or share one with an input or an earlier output.
    """

    def __init__(self, schedule: KernelSchedule, *, input_count: int) -> None:
        self._columns = {buffer: buffer for buffer in range(input_count)}
        self.copied_outputs: dict[int, View] = {}
        for column, view in enumerate(schedule.outputs, start=input_count):
            is_whole = view.offset == 0 and view.extent.nbytes >= schedule.sizes[view.buffer]
            if is_whole and view.buffer not in self._columns:
                self._columns[view.buffer] = column
            else:
                self.copied_outputs[column] = view

        self._starts = _share_scratch(schedule, placed=self._columns)
        ends = [start + schedule.sizes[buffer] for buffer, start in self._starts.items()]
        self.scratch_bytes = max(ends, default=0)

    def address(self, view: View) -> str:
        """Return the C++ for the address of `view`."""
        if view.buffer in self._columns:
            return f"row[{self._columns[view.buffer]}] + {view.offset}"
        return f"scratch + {self._starts[view.buffer] + view.offset}"


def _body(schedule: KernelSchedule, signatures: dict[str, str], memory: _MemoryPlan) -> str:
    lines = []
    for index, call in enumerate(schedule.calls):
        kernel = f"reinterpret_cast<void (*)({signatures[call.kernel]})>(kernels[{index}])"
        arguments = ", ".join(f"At{{{memory.address(view)}}}" for view in call.arguments)
        lines.append(f"{kernel}({arguments});")
    for column, view in memory.copied_outputs.items():
        nbytes = view.extent.nbytes
        if nbytes > 0:
            lines.append(f"std::memmove(row[{column}], {memory.address(view)}, {nbytes});")
    return "\n".join(lines)


def _type_declarations(body: str) -> str:
    """Declare the types of torch's that `body` points to, which saves reading torch's headers."""
    names = sorted(set(re.findall(r"at::(\w+)", body)))
    return "".join(
        f"namespace c10 {{ struct {name}; }} namespace at {{ using c10::{name}; }}\n"
        for name in names
    )


def _share_scratch(schedule: KernelSchedule, placed: Collection[int]) -> dict[int, int]:
    """Return where each buffer that is not `placed` starts. Those in use at once do not overlap."""
    uses = [call.arguments for call in schedule.calls] + [schedule.outputs]
    last_use = {view.buffer: time for time, views in enumerate(uses) for view in views}
    sizes = [aligned(size) for size in schedule.sizes]

    starts: dict[int, int] = {}
    in_use: list[int] = []
    for time, views in enumerate(uses):
        in_use = [buffer for buffer in in_use if last_use[buffer] >= time]
        for view in views:
            if view.buffer in placed or view.buffer in starts:
                continue
            taken = [range(starts[buffer], starts[buffer] + sizes[buffer]) for buffer in in_use]
            starts[view.buffer] = _first_gap(taken, sizes[view.buffer])
            in_use.append(view.buffer)
    return starts


def _first_gap(taken: list[range], size: int) -> int:
    """Return the lowest offset from which `size` bytes are not `taken`."""
    start = 0
    for span in sorted(taken, key=lambda span: span.start):
        if start + size <= span.start:
            break
        start = max(start, span.stop)
    return start
