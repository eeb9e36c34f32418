"""From a graph to its runner: read from disk, or built from the C++ that Inductor writes."""

from __future__ import annotations

import functools

from diffparams._compile import backends
from diffparams._compile.backends import Runner
from diffparams._compile.build_request import BuildRequest
from diffparams._compile.native.cpu_loop import driver, libraries, store, wrapper
from diffparams._compile.native.cpu_loop.kernels import Kernels
from diffparams._torch import inductor


def build(request: BuildRequest) -> Runner:
    """Return `Kernels` for the graph, or Inductor's wrapper if that does more than call kernels."""
    key = store.key(request.key())
    entry = store.load(key)
    if entry is None:
        builder = _EntryBuilder(request)
        code = backends.native_code(request, builder)
        if code.call is not None:
            return backends.WrapperRunner(code, request.result_count)
        entry = builder.entry
        assert entry is not None
        store.save(key, entry)

    driver_library, *kernel_libraries = entry.libraries
    interface = driver.Interface.from_json(entry.description)
    kernels = [libraries.find_kernel(kernel_libraries, name) for name in interface.kernels]
    return Kernels(driver_library, kernels, interface, request)


def is_stored(request: BuildRequest) -> bool:
    """Return whether the graph's libraries are on disk."""
    return store.has(store.key(request.key()))


class _EntryBuilder:
    """A `KernelBuilder` that compiles a graph's kernels and a driver for them.

    Attributes:
        entry: What it built last. The driver's library comes first.
    """

    def __init__(self, request: BuildRequest) -> None:
        self._request = request
        self.entry: store.StoredBuild | None = None

    def __call__(self, source: str) -> inductor.KernelsByName | None:
        inputs = [
            wrapper.Extent(shape=layout.shape, strides=layout.strides, dtype=layout.dtype)
            for layout in self._request.inputs
        ]
        written = driver.write(source, inputs, self._request.result_count)
        if written is None:
            return None
        parts = libraries.split_kernels(source, set(written.interface.kernels))
        if parts is None:
            return None

        loaded = inductor.load_kernels(written.source, parts)
        self.entry = store.StoredBuild(libraries=loaded, description=written.interface.to_json())
        return functools.partial(libraries.find_kernel, loaded[1:])
