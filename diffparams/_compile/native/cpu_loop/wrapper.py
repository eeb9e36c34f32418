"""Read the C++ that Inductor writes around a graph's kernels: what they get, and in which order."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch


class Extent(NamedTuple):
    """How a CPU tensor lies in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def nbytes(self) -> int:
        """The bytes from its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        axes = zip(self.shape, self.strides, strict=True)
        last = sum((size - 1) * stride for size, stride in axes)
        return (last + 1) * self.dtype.itemsize

    def is_contiguous(self) -> bool:
        """Return whether such a tensor is contiguous."""
        return torch.empty_strided(self.shape, self.strides, device="meta").is_contiguous()


class View(NamedTuple):
    """A tensor that starts `offset` bytes into the buffer with the index `buffer`."""

    buffer: int
    offset: int
    extent: Extent


class KernelCall(NamedTuple):
    """One call of the kernel with this name."""

    kernel: str
    arguments: list[View]


class KernelSchedule(NamedTuple):
    """A graph as calls of kernels on buffers.

    Attributes:
        sizes: The bytes of each buffer. The first buffers are the graph's inputs.
    """

    sizes: list[int]
    calls: list[KernelCall]
    outputs: list[View]


_ENTRY = re.compile(r"^void inductor_entry_impl\(.*?^\) \{$(.*?)^\}", re.MULTILINE | re.DOTALL)
_POINTER = r"\([\w: ]+\*\)\((\w+)\.data_ptr\(\)\)"


def read(source: str, inputs: Sequence[Extent]) -> KernelSchedule | None:
    """Return the wrapper's schedule, or None if it does anything else, such as call a torch op."""
    entry = _ENTRY.search(source)
    if entry is None:
        return None
    body = re.sub(r"//.*", "", entry[1])
    reader = _WrapperReader(inputs)
    try:
        for statement in body.split(";"):
            reader.read(" ".join(statement.split()))
    except LookupError:
        return None
    return reader.schedule


class _WrapperReader:
    """Follows the wrapper's statements. Each method takes the named groups of its `_STATEMENTS`."""

    def __init__(self, inputs: Sequence[Extent]) -> None:
        sizes = [extent.nbytes for extent in inputs]
        self.schedule = KernelSchedule(sizes=sizes, calls=[], outputs=[])
        self._arrays: dict[str, tuple[int, ...]] = {}
        self._views = {
            f"inputs[{index}]": View(buffer=index, offset=0, extent=extent)
            for index, extent in enumerate(inputs)
        }

    def read(self, statement: str) -> None:
        """Raise a LookupError unless `statement` has a known form, and uses known names."""
        for form, method in _STATEMENTS.items():
            match = re.fullmatch(form, statement)
            if match is not None:
                method(self, **match.groupdict())
                return
        raise LookupError(statement)

    def ignore(self) -> None:
        pass

    def define_array(self, name: str, items: str = "") -> None:
        self._arrays[name] = tuple(map(int, re.findall(r"\d+", items)))

    def allocate(self, name: str, shape: str, strides: str, dtype: str) -> None:
        extent = self._extent(shape, strides, vars(torch)[dtype])
        self._views[name] = View(buffer=len(self.schedule.sizes), offset=0, extent=extent)
        self.schedule.sizes.append(extent.nbytes)

    def alias(self, name: str, base: str) -> None:
        self._views[name] = self._views[base]

    def reinterpret(self, name: str, base: str, shape: str, strides: str, shift: str) -> None:
        view = self._views[base]
        dtype = view.extent.dtype
        self._views[name] = View(
            buffer=view.buffer,
            offset=view.offset + int(shift) * dtype.itemsize,
            extent=self._extent(shape, strides, dtype),
        )

    def call(self, kernel: str, arguments: str) -> None:
        views = [self._views[name] for name in re.findall(_POINTER, arguments)]
        self.schedule.calls.append(KernelCall(kernel=kernel, arguments=views))

    def output(self, index: str, name: str) -> None:
        if int(index) != len(self.schedule.outputs):
            raise IndexError(index)
        self.alias(f"output_handles[{index}]", name)
        self.schedule.outputs.append(self._views[name])

    def _extent(self, shape: str, strides: str, dtype: torch.dtype) -> Extent:
        return Extent(shape=self._arrays[shape], strides=self._arrays[strides], dtype=dtype)


_NAME = r"(?P<name>\w+)"
_LAYOUT = r"\d+, (?P<shape>\w+), (?P<strides>\w+)"
_ALLOCATION = (
    rf"AOTI_TORCH_ERROR_CODE_CHECK\(aoti_torch_empty_strided\({_LAYOUT}, "
    rf"cached_torch_dtype_(?P<dtype>\w+), cached_torch_device_type_cpu, 0, &{_NAME}\)\)"
)
_NEW_HANDLE = (
    rf"AOTI_TORCH_ERROR_CODE_CHECK\(aoti_torch_new_tensor_handle\((?P<base>\w+), &{_NAME}\)\)"
)
_REINTERPRETATION = (
    rf"auto {_NAME} = wrap_with_raii_handle_if_needed\("
    rf"reinterpret_tensor_wrapper\((?P<base>\w+), {_LAYOUT}, (?P<shift>\d+)L*\)\)"
)
_MOVE = rf"auto {_NAME} = (?:std::move|RAIIAtenTensorHandle)\((?P<base>[\w\[\]]+)\)"
_ARRAY = rf"static constexpr int64_t {_NAME}\[\] = \{{(?P<items>(?:\d+L*,? ?)+)\}}"
_CALL = rf"(?P<kernel>(?:cpp_fused|inline)\w+)\((?P<arguments>(?:{_POINTER}(?:, )?)+)\)"
_OUTPUT = r"output_handles\[(?P<index>\d+)\] = (?P<name>[\w\[\]]+)(?:\.release\(\))?"

_STATEMENTS: dict[str, Callable[..., None]] = {
    r"|AtenTensorHandle \w+|\w+\.reset\(\)": _WrapperReader.ignore,
    r"py::gil_scoped_release\w* release": _WrapperReader.ignore,
    r"auto inputs = steal_from_raw_handles_to_raii_handles\(.*\)": _WrapperReader.ignore,
    _ARRAY: _WrapperReader.define_array,
    rf"static constexpr int64_t \*{_NAME} ?= ?nullptr": _WrapperReader.define_array,
    _ALLOCATION: _WrapperReader.allocate,
    _NEW_HANDLE: _WrapperReader.alias,
    rf"RAIIAtenTensorHandle {_NAME}\((?P<base>\w+)\)": _WrapperReader.alias,
    _MOVE: _WrapperReader.alias,
    _REINTERPRETATION: _WrapperReader.reinterpret,
    _CALL: _WrapperReader.call,
    _OUTPUT: _WrapperReader.output,
}
