"""From a graph to its runner: read from disk, or built from the C++ that Inductor writes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from diffparams._compile import backends
from diffparams._compile.backends import Runner
from diffparams._compile.native.cpu_loop import driver, libraries, store
from diffparams._compile.native.cpu_loop.kernels import Kernels
from diffparams._compile.native.cpu_loop.wrapper import Extent
from diffparams._torch import faking, inductor


def runner(graph: fx.GraphModule, inputs: Sequence[Tensor], results: int, name: str) -> Runner:
    """Inductor builds a graph itself only if its code is not understood, or ours is in doubt."""
    key = store.key(backends.facts(graph, inputs, results))
    templates = faking.stand_ins(inputs, keep_strides=True)
    wrapped = functools.cache(functools.partial(backends.wrapped, graph, templates, results, name))
    if (entry := store.load(key)) is None:
        made: list[Any] = []
        builder = functools.partial(_built, graph, inputs, results, made)
        with backends.compiling(name):
            code = backends.native(graph, inputs, builder)
        if code.call is not None:
            return backends.Separated(code.call, results)
        store.save(key, *(entry := made[-1]))
    (first, *others), (names, *bare) = entry
    addresses = [
        ctypes.cast(libraries.kernel(others, n), ctypes.c_void_p).value or 0 for n in names
    ]
    scratch, outputs = bare
    extents = [Extent(tuple(size), tuple(steps), getattr(torch, t)) for size, steps, t in outputs]
    return Kernels(first, addresses, scratch, extents, graph, wrapped)


def _built(
    graph: fx.GraphModule, inputs: Sequence[Tensor], results: int, made: list[Any], source: str
) -> Callable[[str], Any] | None:
    """The kernels by name, if the code is understood. `made` gets an entry to store."""
    if (caller := driver.write(source, inputs, results)) is None:
        return None
    if (parts := libraries.sources(source, set(caller.kernels))) is None:
        return None
    loaded = inductor.load_kernels(caller.source, parts)
    outputs = [[e.shape, e.strides, str(e.dtype).removeprefix("torch.")] for e in caller.outputs]
    description = [caller.kernels, caller.scratch, outputs]
    made.append((loaded, description))
    return functools.partial(libraries.kernel, loaded[1:])


def is_stored(facts: Any) -> bool:
    """Whether there is an entry for a graph with these `backends.facts`."""
    root = store.folder()
    return root is not None and (root / store.key(facts)).exists()
