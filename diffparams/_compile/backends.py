"""Turn a graph into something to call: Inductor's native code, or the graph's own ops."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from diffparams._compile.decompositions import decompositions
from diffparams._core import private

Runner = Callable[[list[Tensor]], Sequence[Tensor]]
"""Takes over the list that it is given. Grad mode and autocast must be off."""

_QUIET_SECONDS = 2.0
_MAX_SHARED = 512
_logger = logging.getLogger("diffparams")
_compiled: dict[Any, Runner] = {}
lock = threading.RLock()
"""Held while tracing or compiling: torch's compiler stack is not thread-safe."""


def setting() -> str:
    return os.environ.get("DIFFPARAMS_BACKEND", "inductor")


def build(graph: fx.GraphModule, inputs: Sequence[Tensor], name: str) -> Runner:
    """A runner for inputs with the shapes, strides and dtypes of these."""
    backend = setting()
    if backend not in ("inductor", "trace"):
        raise ValueError(f"DIFFPARAMS_BACKEND must be 'inductor' or 'trace', not {backend!r}.")
    on_cpu = all(tensor.is_cpu for tensor in inputs)
    if backend == "trace" or any(t.is_meta for t in inputs) or (on_cpu and not _can_compile()):
        return _interpreter(graph)
    # A new trace often gives an old graph, as when a number changed that the function ignores.
    layout = tuple((t.shape, t.stride(), t.dtype, t.device) for t in inputs)
    key = (graph.code, layout, torch.get_num_threads(), torch.get_default_dtype())
    with lock:
        if key not in _compiled:
            if len(_compiled) >= _MAX_SHARED:
                del _compiled[next(iter(_compiled))]
            _compiled[key] = _inductor(graph, inputs, name, on_cpu)
        return _compiled[key]


@functools.cache
def _can_compile() -> bool:
    if not (found := private.has_cpp_compiler()):
        warnings.warn(
            "diffparams: no C++ compiler was found, so compile runs the traced ops uncompiled, "
            "with the same results. Install g++ or clang++, or name one in the CXX variable.",
            stacklevel=1,
        )
    return found


def _interpreter(graph: fx.GraphModule) -> Runner:
    def run(inputs: list[Tensor]) -> Sequence[Tensor]:
        # `as_strided` counts from the start of the storage.
        return graph.forward(*(t.clone() if t.storage_offset() else t for t in inputs))

    return run


def _inductor(graph: fx.GraphModule, inputs: Sequence[Tensor], name: str, on_cpu: bool) -> Runner:
    options = {
        "cpp_wrapper": on_cpu and os.environ.get("DP_CPP", "1") == "1",
        # Our guards have checked the inputs.
        "size_asserts": False,
        "comprehensive_padding": False,
    }
    try:
        with _announced(name), torch.no_grad(), private.without_autocast():
            fakes = private.stand_ins(inputs, keep_strides=True)
            decomposed = private.record_graph(graph, fakes, decompositions())
            return private.inductor_compile(decomposed, inputs, options)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"diffparams: Inductor failed on {name}, which runs uncompiled, with the same results: "
            f"{type(error).__name__}: {reason}",
            stacklevel=1,
        )
        return _interpreter(graph)


@contextlib.contextmanager
def _announced(name: str) -> Iterator[None]:
    message = f"diffparams: compiling {name}; the result is cached on disk."
    timer = threading.Timer(_QUIET_SECONDS, _logger.warning, (message,))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
