"""Read the C++ that Inductor writes around a graph's kernels: what they get, and in which order."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Extent(NamedTuple):
    """How a tensor lies in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def nbytes(self) -> int:
        """From the first element to the end of the last."""
        steps = zip(self.shape, self.strides, strict=True)
        span = 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)
        return span * self.dtype.itemsize

    def is_contiguous(self) -> bool:
        return torch.empty_strided(self.shape, self.strides, device="meta").is_contiguous()


class View(NamedTuple):
    """A tensor that starts `offset` bytes into a buffer."""

    buffer: int
    offset: int
    extent: Extent


class Call(NamedTuple):
    kernel: str
    arguments: list[View]


class Schedule(NamedTuple):
    """A graph as calls of kernels on buffers. The first buffers are its inputs."""

    sizes: list[int]
    calls: list[Call]
    outputs: list[View]


def read(source: str, inputs: Sequence[Tensor]) -> Schedule | None:
    """The wrapper's schedule, or None if it does anything else, such as call an op of torch's."""
    body = re.search(r"^void inductor_entry_impl\(.*?^\) \{$(.*?)^\}", source, re.M | re.S)
    if body is None:
        return None
    reader = _Reader(inputs)
    statements = re.sub(r"//.*", "", body[1]).split(";")
    if not all(reader.take(" ".join(statement.split())) for statement in statements):
        return None
    return reader.schedule


_POINTER = r"\([\w: ]+\*\)\((\w+)\.data_ptr\(\)\)"
_CHECKED = r"AOTI_TORCH_ERROR_CODE_CHECK\(%s\)"


class _Reader:
    """Each method takes the groups of the statement that `_FORMS` lists it under."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        extents = [Extent(tuple(t.shape), t.stride(), t.dtype) for t in inputs]
        self.schedule = Schedule([extent.nbytes for extent in extents], [], [])
        self._views = {f"inputs[{i}]": View(i, 0, extent) for i, extent in enumerate(extents)}
        self._arrays: dict[str, tuple[int, ...]] = {}

    def take(self, statement: str) -> bool:
        """Whether the statement is of a known form, and uses known names."""
        for form, action in _FORMS:
            if match := form.fullmatch(statement):
                try:
                    if action:
                        action(self, *match.groups())
                except LookupError:
                    return False
                return True
        return False

    def array(self, name: str, items: str = "") -> None:
        self._arrays[name] = tuple(map(int, re.findall(r"\d+", items)))

    def allocate(self, shape: str, strides: str, dtype: str, name: str) -> None:
        extent = Extent(self._arrays[shape], self._arrays[strides], vars(torch)[dtype])
        self._views[name] = View(len(self.schedule.sizes), 0, extent)
        self.schedule.sizes.append(extent.nbytes)

    def rename(self, new: str, old: str) -> None:
        self._views[new] = self._views[old]

    def copy_handle(self, old: str, new: str) -> None:
        self.rename(new, old)

    def reinterpret(self, name: str, base: str, shape: str, strides: str, shift: str) -> None:
        buffer, offset, (*_, dtype) = self._views[base]
        extent = Extent(self._arrays[shape], self._arrays[strides], dtype)
        self._views[name] = View(buffer, offset + int(shift) * dtype.itemsize, extent)

    def call(self, kernel: str, arguments: str, *_: str) -> None:
        views = [self._views[name] for name in re.findall(_POINTER, arguments)]
        self.schedule.calls.append(Call(kernel, views))

    def output(self, index: str, name: str) -> None:
        if int(index) != len(self.schedule.outputs):
            raise IndexError(index)
        self.rename(f"output_handles[{index}]", name)
        self.schedule.outputs.append(self._views[name])


_FORMS = [
    (re.compile(form), action)
    for form, action in {
        r"|AtenTensorHandle \w+|\w+\.reset\(\)": None,
        r"py::gil_scoped_release\w* release": None,
        r"auto inputs = steal_from_raw_handles_to_raii_handles\(input_handles, \d+\)": None,
        r"static constexpr int64_t (\w+)\[\] = \{((?:\d+L*,? ?)+)\}": _Reader.array,
        r"static constexpr int64_t \*(\w+) ?= ?nullptr": _Reader.array,
        _CHECKED
        % (
            r"aoti_torch_empty_strided\(\d+, (\w+), (\w+), cached_torch_dtype_(\w+), "
            r"cached_torch_device_type_cpu, 0, &(\w+)\)"
        ): _Reader.allocate,
        _CHECKED % r"aoti_torch_new_tensor_handle\((\w+), &(\w+)\)": _Reader.copy_handle,
        r"RAIIAtenTensorHandle (\w+)\((\w+)\)": _Reader.rename,
        r"auto (\w+) = (?:std::move|RAIIAtenTensorHandle)\(([\w\[\]]+)\)": _Reader.rename,
        r"auto (\w+) = wrap_with_raii_handle_if_needed\("
        r"reinterpret_tensor_wrapper\((\w+), \d+, (\w+), (\w+), (\d+)L*\)\)": _Reader.reinterpret,
        rf"((?:cpp_fused|inline)\w+)\(((?:{_POINTER}(?:, )?)+)\)": _Reader.call,
        r"output_handles\[(\d+)\] = ([\w\[\]]+)(?:\.release\(\))?": _Reader.output,
    }.items()
]
