"""Turn a graph into something to call: Inductor's native code, or the graph's own ops."""

from __future__ import annotations

import collections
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

from diffparams._compile import bounds, inlining
from diffparams._compile.partition import reshaping
from diffparams._torch import engine, faking, functorch, inductor
from diffparams._utils import accelerators
from diffparams._utils.accelerators import CPU_LOOP, CPU_MATMUL

Runner = Callable[[list[Tensor]], Sequence[Tensor]]
"""Takes over the list that it is given. Grad mode and autocast must be off."""

_QUIET_SECONDS = 2.0
_MAX_SHARED = 512
_OPTIONS = {
    # Our guards have checked the inputs.
    "size_asserts": False,
    "comprehensive_padding": False,
    # Inductor's own `rand` needs a pass that runs only under AOTAutograd.
    "fallback_random": True,
    # On a GPU it warns of every softmax over a few classes.
    "online_softmax": False,
    # As in eager ops. With the default, tiny loops wait for threads that a busy machine lacks.
    "cpp.min_chunk_size": 2**15,
}
_logger = logging.getLogger("diffparams")
_compiled: dict[Any, Runner] = {}
lock = threading.RLock()
"""Held while tracing or compiling: torch's compiler stack is not thread-safe."""


def build(graph: fx.GraphModule, inputs: Sequence[Tensor], results: int, name: str) -> Runner:
    """A runner for inputs with the shapes, strides and dtypes of these.

    Its first `results` outputs are contiguous and share no memory; the rest are residuals.
    """
    on_cpu = all(tensor.is_cpu for tensor in inputs)
    has_results = bool(graph.graph.output_node().all_input_nodes)
    if not (is_native(on_cpu) and has_results) or any(t.is_meta for t in inputs):
        return interpreter(graph)
    # A new trace often gives an old graph, as when a number changed that the function ignores.
    key = facts(graph, inputs, results)
    with lock:
        if key not in _compiled:
            if len(_compiled) >= _MAX_SHARED:
                del _compiled[next(iter(_compiled))]
            _compiled[key] = _inductor(graph, inputs, results, name)
        return _compiled[key]


def is_at_hand(graph: fx.GraphModule, inputs: Sequence[Tensor], results: int) -> bool:
    """Whether `build` is known to need no compiler."""
    on_cpu, key = all(tensor.is_cpu for tensor in inputs), facts(graph, inputs, results)
    if key in _compiled or not is_native(on_cpu):
        return True
    return bool(on_cpu and (loop := CPU_LOOP.get()) and loop.is_stored(key))


def facts(graph: fx.GraphModule, inputs: Sequence[Tensor], results: int) -> tuple[Any, ...]:
    """All that a graph's native code depends on, within one process."""
    shapes = tuple((t.shape, t.stride(), t.dtype, t.device) for t in inputs)
    settings = torch.get_num_threads(), torch.get_default_dtype(), accelerators.state()
    modes = graph.meta.get("is_backward"), torch.are_deterministic_algorithms_enabled()
    return graph.meta.get("code", graph.code), shapes, results, settings, modes


def is_native(on_cpu: bool) -> bool:
    """Whether compiled code runs as native code, and not as traced ops."""
    backend = os.environ.get("DIFFPARAMS_BACKEND", "inductor")
    if backend not in ("inductor", "trace"):
        raise ValueError(f"DIFFPARAMS_BACKEND must be 'inductor' or 'trace', not {backend!r}.")
    return backend == "inductor" and (not on_cpu or _can_compile())


class Separated:
    """Inductor drops the graph's final copies, at times one too many; the first run shows which."""

    def __init__(self, runner: Runner, results: int) -> None:
        self._runner, self._results = runner, results
        self._copied: list[int] | None = None

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        if self._copied is None:
            outputs = self._runner(list(inputs))
            owners = collections.Counter(map(functorch.storage_id, [*inputs, *outputs]))
            self._copied = [
                index
                for index, tensor in enumerate(outputs[: self._results])
                if owners[functorch.storage_id(tensor)] > 1 or not tensor.is_contiguous()
            ]
        else:
            outputs = self._runner(inputs)
        if self._copied:
            outputs = list(outputs)
            for index in self._copied:
                outputs[index] = outputs[index].clone(memory_format=torch.contiguous_format)
        return outputs


@functools.cache
def _can_compile() -> bool:
    if not (found := inductor.has_cpp_compiler()):
        warnings.warn(
            "diffparams: no C++ compiler was found, so compile runs the traced ops uncompiled, "
            "with the same results. Install g++ or clang++, or name one in the CXX variable.",
            stacklevel=1,
        )
    return found


def interpreter(graph: fx.GraphModule) -> Runner:
    return lambda inputs: graph.forward(*inputs)


def _inductor(graph: fx.GraphModule, inputs: Sequence[Tensor], results: int, name: str) -> Runner:
    job = graph, inputs, results, name
    try:
        if all(tensor.is_cpu for tensor in inputs) and (loop := CPU_LOOP.get()):
            return CPU_LOOP.attempt(lambda: loop.runner(*job), lambda: wrapped(*job))
        return wrapped(*job)
    except Exception as error:
        warnings.warn(
            f"diffparams: Inductor failed on {name}, which runs uncompiled, with the same results: "
            f"{accelerators.first_line(error)}",
            stacklevel=1,
        )
        return interpreter(graph)


def wrapped(graph: fx.GraphModule, inputs: Sequence[Tensor], results: int, name: str) -> Runner:
    """The graph's native code, in Inductor's own wrapper."""
    with compiling(name):
        call = native(graph, inputs).call
    assert call is not None
    return Separated(call, results)


def native(
    graph: fx.GraphModule, inputs: Sequence[Tensor], builder: inductor.Builder | None = None
) -> inductor.Compiled:
    """The caller is `compiling`."""
    plain = functools.partial(compiled, graph, inputs, {}, builder)
    if all(tensor.is_cpu for tensor in inputs) and (matmul := CPU_MATMUL.get()):
        return CPU_MATMUL.attempt(lambda: matmul.compiled(graph, inputs, builder), plain)
    return plain()


def compiled(
    graph: fx.GraphModule,
    inputs: Sequence[Tensor],
    decompositions: dict[Any, Callable[..., Any]],
    builder: inductor.Builder | None,
) -> inductor.Compiled:
    """Native code for the graph, in which `decompositions` go before Inductor's own."""
    fakes = faking.stand_ins(inputs, keep_strides=True)
    rules = inductor.inductor_decompositions() | decompositions
    on_cpu = all(tensor.is_cpu for tensor in inputs)
    loop, is_backward = CPU_LOOP.get() if on_cpu else None, graph.meta.get("is_backward")
    if on_cpu and not is_backward:
        if any(faking.fake_value(n) is None for n in graph.graph.find_nodes(op="placeholder")):
            graph = reshaping(faking.record_graph(graph, fakes))
        graph = bounds.guarded(graph, _OPTIONS["cpp.min_chunk_size"])
    elif loop:
        rules |= loop.BACKWARD_DECOMPOSITIONS
    graph = reshaping(faking.record_graph(graph, fakes, rules))
    if loop:
        CPU_LOOP.attempt(lambda: loop.store_scalars(graph), lambda: None)
    inlining.cut_chains(graph)
    return inductor.inductor_compile(graph, inputs, _OPTIONS | {"cpp_wrapper": on_cpu}, builder)


@contextlib.contextmanager
def compiling(name: str) -> Iterator[None]:
    """Encloses Inductor's work, and says so if that takes long."""
    message = f"diffparams: compiling {name}; the result is cached on disk."
    timer = threading.Timer(_QUIET_SECONDS, _logger.warning, (message,))
    timer.start()
    try:
        with lock, torch.no_grad(), engine.without_autocast():
            yield
    finally:
        timer.cancel()
