"""Turn a graph into something to call: Inductor's native code, or else the graph's ops."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor, fx

from diffparams._compile import accelerator, bounds, cache_folder, inlining, nodes
from diffparams._compile.accelerator import CPU_LOOP, CPU_MATMUL, Accelerator
from diffparams._compile.build_request import BuildRequest
from diffparams._torch import engine, faking, functorch, inductor
from diffparams._torch.inductor import KernelBuilder, NativeCode
from diffparams._utils.cache import Cache

Runner = Callable[[list[Tensor]], Sequence[Tensor]]
"""Runs a graph, and may empty the list that it is given. Grad mode and autocast must be off."""

_QUIET_SECONDS = 2.0
"""A build that takes longer is announced."""
_MIN_PARALLEL_NUMEL = 2**15
_INDUCTOR_OPTIONS = {
    # The cache of traces has checked the inputs.
    "size_asserts": False,
    "comprehensive_padding": False,
    # Inductor's `rand` needs a pass that runs only under AOTAutograd.
    "fallback_random": True,
    # On a GPU it warns of every softmax over a few classes.
    "online_softmax": False,
    # As in eager ops. With the default, tiny loops wait for threads that a busy machine lacks.
    "cpp.min_chunk_size": _MIN_PARALLEL_NUMEL,
}
_TORCH_DEPRECATIONS = [
    ("ignore", None, category, re.compile(r"torch(\.|$)"), 0)
    for category in (DeprecationWarning, FutureWarning)
]
"""Warnings filters. torch's compiler uses deprecated parts of torch, which a user cannot mend."""

_logger = logging.getLogger("diffparams")
_compiler_lock = threading.RLock()
_compiled: Cache[Runner] = Cache(maxsize=512)
"""A new trace often gives a known graph, as when a number changed that the function ignores."""


def build(request: BuildRequest) -> Runner:
    """Return a runner for the graph, which is native code if that can be had."""
    has_results = bool(request.graph.graph.output_node().all_input_nodes)
    is_meta = any(layout.device.type == "meta" for layout in request.inputs)
    if not is_native(on_cpu=request.is_on_cpu) or not has_results or is_meta:
        return interpreter(request.graph)

    key = request.key()
    with using_compiler():
        runner = _compiled.get(key)
        if runner is None:
            runner = _build_natively(request)
            _compiled[key] = runner
    return runner


def is_at_hand(request: BuildRequest) -> bool:
    """Return whether `build` is known to need no compiler for the graph."""
    if _compiled.get(request.key()) is not None or not is_native(on_cpu=request.is_on_cpu):
        return True
    cpu_loop = _package_for(request, CPU_LOOP)
    return cpu_loop is not None and cpu_loop.is_stored(request)


def is_native(*, on_cpu: bool) -> bool:
    """Return whether compiled code runs as native code, and not as traced ops."""
    backend = os.environ.get("DIFFPARAMS_BACKEND", "inductor")
    if backend == "trace":
        return False
    if backend != "inductor":
        raise ValueError(f"DIFFPARAMS_BACKEND must be 'inductor' or 'trace', not {backend!r}.")
    return not on_cpu or _has_cpp_compiler()


@functools.cache
def _has_cpp_compiler() -> bool:
    with using_compiler():
        if inductor.has_cpp_compiler():
            return True
    warnings.warn(
        "diffparams: no C++ compiler was found, so compile runs the traced ops uncompiled. "
        "Install g++ or clang++, or name one in the CXX variable.",
        stacklevel=1,
    )
    return False


def interpreter(graph: fx.GraphModule) -> Runner:
    """Return a runner that calls the graph's ops one by one."""
    return lambda inputs: graph.forward(*inputs)


def _package_for(request: BuildRequest, cpu_accelerator: Accelerator) -> ModuleType | None:
    """Return the accelerator's package, or None if it is off or the graph is not on the CPU."""
    if not request.is_on_cpu:
        return None
    return cpu_accelerator.get()


def _build_natively(request: BuildRequest) -> Runner:
    try:
        cpu_loop = _package_for(request, CPU_LOOP)
        if cpu_loop is None:
            return build_wrapped(request)
        return CPU_LOOP.attempt(lambda: cpu_loop.build(request), lambda: build_wrapped(request))
    except Exception as error:
        warnings.warn(
            f"diffparams: Inductor failed on {request.name}, which runs uncompiled: "
            f"{accelerator.first_line(error)}",
            stacklevel=1,
        )
        return interpreter(request.graph)


def build_wrapped(request: BuildRequest) -> Runner:
    """Return the graph's native code in the wrapper that Inductor writes for it."""
    return WrapperRunner(native_code(request), request.result_count)


def native_code(request: BuildRequest, builder: KernelBuilder | None = None) -> NativeCode:
    """Compile the graph, with our matrix products if they are available."""
    with _compiling(request.name):
        cpu_matmul = _package_for(request, CPU_MATMUL)
        if cpu_matmul is None:
            return run_inductor(request, builder)
        return CPU_MATMUL.attempt(
            lambda: cpu_matmul.native_code(request, builder),
            lambda: run_inductor(request, builder),
        )


def run_inductor(
    request: BuildRequest,
    builder: KernelBuilder | None,
    decompositions: faking.Decompositions | None = None,
) -> NativeCode:
    """Prepare the graph and hand it to Inductor. `decompositions` override Inductor's."""
    cpu_loop = _package_for(request, CPU_LOOP)
    all_decompositions = inductor.inductor_decompositions()
    all_decompositions.update(decompositions or {})

    graph = request.graph
    if request.is_on_cpu and not request.is_backward:
        graph = bounds.with_checked_indices(_with_fake_values(request), _MIN_PARALLEL_NUMEL)
    elif cpu_loop is not None:
        all_decompositions.update(cpu_loop.BACKWARD_DECOMPOSITIONS)

    graph = faking.record_graph(graph, request.fake_inputs(), all_decompositions)
    nodes.views_to_reshapes(graph)
    if cpu_loop is not None:
        cpu_loop.store_scalars(graph)
    inlining.cut_chains(graph)

    options = {**_INDUCTOR_OPTIONS, "cpp_wrapper": request.is_on_cpu}
    return inductor.inductor_compile(graph, request.inputs, options, builder)


def _with_fake_values(request: BuildRequest) -> fx.GraphModule:
    """Return the graph, recorded again if it comes straight from the partition."""
    for node in request.graph.graph.find_nodes(op="placeholder"):
        if faking.fake_value(node) is None:
            return request.record_again().graph
    return request.graph


class WrapperRunner:
    """Runs Inductor's wrapper, and copies those of the first `result_count` outputs that need it.

    Inductor drops the graph's final copies, and at times one too many. The first run shows which.
    """

    def __init__(self, code: NativeCode, result_count: int) -> None:
        assert code.call is not None
        self._call = code.call
        self._result_count = result_count
        self._needs_copy: list[int] | None = None

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        if self._needs_copy is None:
            outputs = self._call(list(inputs))
            self._needs_copy = self._shared_or_strided(inputs, outputs)
        else:
            outputs = self._call(inputs)
        if not self._needs_copy:
            return outputs

        outputs = list(outputs)
        for index in self._needs_copy:
            outputs[index] = outputs[index].clone(memory_format=torch.contiguous_format)
        return outputs

    def _shared_or_strided(self, inputs: list[Tensor], outputs: Sequence[Tensor]) -> list[int]:
        users = collections.Counter(map(functorch.storage_id, [*inputs, *outputs]))
        return [
            index
            for index, result in enumerate(outputs[: self._result_count])
            if users[functorch.storage_id(result)] > 1 or not result.is_contiguous()
        ]


@contextlib.contextmanager
def using_compiler() -> Iterator[None]:
    """Enclose any use of torch's tracer or compiler, which are not thread-safe."""
    with _compiler_lock:
        # `warnings.catch_warnings` would undo what other threads do to the filters meanwhile.
        filters = warnings.filters
        assert isinstance(filters, list)
        filters[:0] = _TORCH_DEPRECATIONS
        try:
            yield
        finally:
            for entry in _TORCH_DEPRECATIONS:
                with contextlib.suppress(ValueError):
                    filters.remove(entry)


@contextlib.contextmanager
def _compiling(name: str) -> Iterator[None]:
    """Enclose Inductor's work on the graph called `name`, and say so if that takes long."""
    message = f"diffparams: compiling {name}; the result is cached on disk."
    notice = threading.Timer(_QUIET_SECONDS, _logger.warning, (message,))
    notice.start()
    try:
        with using_compiler(), cache_folder.in_use(), torch.no_grad(), engine.without_autocast():
            yield
    finally:
        notice.cancel()
