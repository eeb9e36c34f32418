"""Write the C++ that calls a graph's kernels in turn, with their buffers in one scratch area."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from diffparams._compile.native.cpu_loop import wrapper
from diffparams._compile.native.cpu_loop.wrapper import Extent, Schedule

ALIGNMENT = 64
_MOST_SCRATCH = 2**24
"""Past this, tensors cost little beside their data, and malloc would map new pages at each call."""
_DECLARATION = re.compile(r'extern "C"\s+void\s+(\w+)\(((?:\s*(?:const )?(?:at::)?\w+\* \w+,?)+)\)')
_DRIVER = """
#include <cstdint>
#include <cstring>
#include <ctime>
%s
constexpr int64_t WIDTH = %d;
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
      %s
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
"""Each graph gets its own, which calls each kernel through the type that Inductor declared."""


class Driver(NamedTuple):
    """Its `source` takes a table of these `kernels`, and so many bytes of `scratch`."""

    source: str
    kernels: list[str]
    scratch: int
    outputs: list[Extent]


def write(source: str, inputs: Sequence[Tensor], results: int) -> Driver | None:
    """For a wrapper that only calls kernels, of a graph that is small enough to gain by it."""
    schedule = wrapper.read(source, inputs)
    signatures = dict(_DECLARATION.findall(source))
    if schedule is None or any(call.kernel not in signatures for call in schedule.calls):
        return None
    extents = [view.extent for view in schedule.outputs]
    if len(extents) < results or not all(map(Extent.is_contiguous, extents[:results])):
        return None
    columns = {buffer: buffer for buffer in range(len(inputs))}
    copied = {}
    for column, view in enumerate(schedule.outputs, len(inputs)):
        partial = view.offset or view.extent.nbytes < schedule.sizes[view.buffer]
        if partial or columns.setdefault(view.buffer, column) != column:
            copied[column] = view
    starts = _share_scratch(schedule, columns)
    scratch = max((start + schedule.sizes[buffer] for buffer, start in starts.items()), default=0)
    if scratch > _MOST_SCRATCH:
        return None

    def address(view: wrapper.View) -> str:
        if view.buffer in columns:
            return f"row[{columns[view.buffer]}] + {view.offset}"
        return f"scratch + {starts[view.buffer] + view.offset}"

    lines = [
        f"reinterpret_cast<void (*)({signatures[kernel]})>(kernels[{index}])"
        f"({', '.join(f'At{{{address(view)}}}' for view in arguments)});"
        for index, (kernel, arguments) in enumerate(schedule.calls)
    ]
    lines += [
        f"std::memmove(row[{column}], {address(view)}, {view.extent.nbytes});"
        for column, view in copied.items()
        if view.extent.nbytes
    ]
    body = "\n".join(lines)
    types = "".join(
        f"namespace c10 {{ struct {name}; }} namespace at {{ using c10::{name}; }}\n"
        for name in sorted(set(re.findall(r"at::(\w+)", body)))
    )
    kernels = [call.kernel for call in schedule.calls]
    return Driver(_DRIVER % (types, len(inputs) + len(extents), body), kernels, scratch, extents)


def _share_scratch(schedule: Schedule, placed: Collection[int]) -> dict[int, int]:
    """Where each buffer that is not `placed` starts: in the first gap that is free meanwhile."""
    uses = [call.arguments for call in schedule.calls] + [schedule.outputs]
    last_use = {view.buffer: time for time, views in enumerate(uses) for view in views}
    sizes = [size + -size % ALIGNMENT for size in schedule.sizes]
    starts: dict[int, int] = {}
    live: list[int] = []
    for time, views in enumerate(uses):
        live = [buffer for buffer in live if last_use[buffer] >= time]
        for buffer in (v.buffer for v in views if not (v.buffer in placed or v.buffer in starts)):
            start = 0
            for other in sorted(live, key=starts.__getitem__):
                if start + sizes[buffer] <= starts[other]:
                    break
                start = max(start, starts[other] + sizes[other])
            starts[buffer] = start
            live.append(buffer)
    return starts
