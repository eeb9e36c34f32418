"""Capture a runner's kernels, and replay them.

A replay reads and writes fixed addresses. So each call copies its inputs there, replays, and copies
the outputs to new tensors, under one lock and on one stream. Nothing that a caller holds is ever
overwritten, and all the graphs of a device can share their scratch memory.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._compile.backends import Runner
from diffparams._compile.native.cuda_graphs import host_part
from diffparams._compile.partition import is_random
from diffparams._torch import faking, internals
from diffparams._utils import memory
from diffparams._utils.accelerators import CUDA_GRAPHS
from diffparams._utils.numerics import differs

WARM_UP = 3
"""The calls before a capture. Kernels are tuned in the first, and many graphs run only once."""
_BYTES_PER_LAUNCH = 2**22
"""A kernel that writes more takes longer than its launch, and a capture would only add copies."""
_SHARE = 32
"""The scratch memory, and all the fixed inputs and outputs, each get this fraction of a device."""
_MAY_WAIT = re.compile(
    "linalg_(?!vector_norm|cross)|cholesky|triangular_solve|^lu_|geqrf|ormqr|ctc_loss|rnn|histc"
    "|embedding_bag|embedding_renorm|multinomial|median|_assert_scalar|fused_moving_avg"
)
"""Ops that wait for the device or keep state on the host, and have no tag that says so."""
_UNSAFE = {torch.Tag.cudagraph_unsafe, torch.Tag.data_dependent_output}

_lock = threading.RLock()
_captures: weakref.WeakSet[_Capture] = weakref.WeakSet()
_broken: list[Any] = []
"""The graphs whose capture failed: torch's allocator may still point at them."""


def replayed(runner: Runner, values: host_part.Values, device: torch.device) -> Runner:
    if not (_is_safe(values) and _pays(values, device)):
        return runner
    return _Replayed(runner, device, random=any(map(is_random, values)))


def _is_safe(values: host_part.Values) -> bool:
    """A replay repeats the kernels, but nothing that an op does on the host."""
    for node in values:
        if node.op == "placeholder" or node.target is operator.getitem:
            continue
        namespace, _, name = str(node.target).partition(".")
        unsafe = any(faking.has_tag(node.target, tag) for tag in _UNSAFE)
        if namespace != "aten" or unsafe or _MAY_WAIT.search(name):
            return False
        if "index" in name or "scatter" in name:
            masked = any(t.dtype == torch.bool for n in node.all_input_nodes for t in values[n])
            if masked or torch.are_deterministic_algorithms_enabled():
                return False
    return True


def _pays(values: host_part.Values, device: torch.device) -> bool:
    written = {node: own for node, own in values.items() if not faking.is_view(node.target)}
    size = sum(tensor.nbytes for own in written.values() for tensor in own)
    launches = sum(faking.is_op(node.target) for node in written)
    return 0 < size <= min(launches * _BYTES_PER_LAUNCH, memory.total(device) / _SHARE)


def _settings() -> tuple[Any, ...]:
    """What chooses among the libraries' kernels, and so is fixed by a capture."""
    cudnn: Any = torch.backends.cudnn
    return torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.deterministic


class _Replayed:
    """A runner that warms up, captures, checks one replay on other inputs, and then replays."""

    def __init__(self, runner: Runner, device: torch.device, random: bool) -> None:
        self._runner, self._device, self._random = runner, device, random
        self._cuda = torch.get_device_module(device)
        self._stream = self._cuda.default_stream(device)
        self._capture: _Capture | None = None
        self._calls, self._checked = 0, False

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        # Only one stream keeps the replays in order. A capture of the user's is never on this one.
        if CUDA_GRAPHS.failure or self._cuda.current_stream(self._device) != self._stream:
            return self._runner(inputs)
        with _lock:
            if self._capture is not None and self._capture.settings != _settings():
                self._capture, self._calls, self._checked = None, 0, False
            if (capture := self._capture) is None:
                return self._warm_up(inputs)
            if not self._checked:
                return self._check(capture, inputs)
            return CUDA_GRAPHS.attempt(lambda: capture(inputs), lambda: self._runner(inputs))

    def _warm_up(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        self._calls += 1
        if self._calls < WARM_UP:
            return self._runner(inputs)
        # This thread's library handles must exist before the capture, so run first.
        outputs = self._runner(list(inputs))
        held = sum(capture.nbytes for capture in _captures if capture.device == self._device)
        if held + sum(t.nbytes for t in (*inputs, *outputs)) > memory.total(self._device) / _SHARE:
            self._calls = 0
            return outputs
        try:
            self._capture = _Capture(self._runner, inputs, self._device)
        except Exception as error:
            CUDA_GRAPHS.fail(error)
        return outputs

    def _check(self, capture: _Capture, inputs: list[Tensor]) -> Sequence[Tensor]:
        """The result without the graph, after a replay has drawn the same random numbers."""
        cuda, device = self._cuda, self._device
        before = cuda.get_rng_state(device)
        expected = self._runner(list(inputs))
        after = cuda.get_rng_state(device)
        if self._random:
            cuda.set_rng_state(before, device)
        self._checked = CUDA_GRAPHS.attempt(
            lambda: _agree(capture(inputs), expected), lambda: False
        )
        if self._random:
            self._checked &= torch.equal(cuda.get_rng_state(device), after)
            cuda.set_rng_state(after, device)
        if not self._checked:
            CUDA_GRAPHS.fail("the first replay of a graph gave other results")
        return expected


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Within what atomic additions in another order could explain."""
    flags = []
    for new, old in zip(found, expected, strict=True):
        if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
            return False
        flags.append(~differs(new, old).any())
    return not flags or bool(torch.stack(flags).all())


class _Capture:
    """A CUDA graph of one run, with the tensors that it reads and writes."""

    def __init__(self, runner: Runner, inputs: Sequence[Tensor], device: torch.device) -> None:
        cuda = torch.get_device_module(device)
        self.device, self.settings = device, _settings()
        # A pool cannot be used again once its last graph has gone, so `other` stays until the end.
        # Nor can one in which a capture has failed.
        other = next((c for c in _captures if c.device == device and not _broken), None)
        self._pool: Any = cuda.graph_pool_handle() if other is None else other._pool
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = _Slots(_Slots(inputs).copies())
            with _capturing(device, self._pool) as self._graph:
                outputs = runner(list(self._inputs.tensors))
            self._outputs = _Slots(outputs)
        self.nbytes = sum(tensor.nbytes for tensor in (*inputs, *outputs))
        _captures.add(self)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._inputs.fill(inputs)
        self._graph.replay()
        return self._outputs.copies()


class _Slots:
    """Tensors to copy to and from with a launch per dtype. Copies keep the strides."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._spans = {i: span for i, t in enumerate(tensors) if (span := _span(t)) is not None}
        self._blocks = self._as_blocks(tensors)
        groups: dict[torch.dtype, list[int]] = {}
        for index, tensor in enumerate(tensors):
            groups.setdefault(tensor.dtype, []).append(index)
        self._groups = [(group, [self._blocks[i] for i in group]) for group in groups.values()]

    def _as_blocks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        blocks = list(tensors)
        for index, span in self._spans.items():
            blocks[index] = blocks[index].as_strided((span,), (1,))
        return blocks

    def fill(self, sources: Sequence[Tensor]) -> None:
        blocks = self._as_blocks(sources)
        for group, own in self._groups:
            internals.copy_all(own, [blocks[index] for index in group])

    def copies(self) -> list[Tensor]:
        new = list(map(torch.empty_like, self._blocks))
        for group, own in self._groups:
            internals.copy_all([new[index] for index in group], own)
        for index in self._spans:
            like = self.tensors[index]
            new[index] = new[index].as_strided(like.shape, like.stride())
        return new


def _span(tensor: Tensor) -> int | None:
    """The length of the memory under a tensor that has gaps or overlaps; None for a dense one."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    if tensor.permute(axes).is_contiguous():
        return None
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


@functools.cache
def _capture_stream(device: torch.device) -> Any:
    """One for all captures: torch reuses memory only within a stream."""
    return torch.get_device_module(device).Stream(device)


@contextlib.contextmanager
def _capturing(device: torch.device, pool: Any) -> Iterator[Any]:
    """`torch.cuda.graph` empties the allocator's cache, and after an error stays on its stream."""
    cuda, side = torch.get_device_module(device), _capture_stream(device)
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            # Freeing another graph would invalidate the capture.
            gc.disable()
            stack.callback(gc.enable)
        # Beginning a capture writes to the generator's tensors, which replays read.
        main = cuda.current_stream(device)
        side.wait_stream(main)
        stack.callback(main.wait_stream, side)
        stack.enter_context(cuda.device(device))
        stack.enter_context(cuda.stream(side))
        graph = cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog or a data loader's, go on using the device.
        try:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            yield graph
        finally:
            _end(graph, device, pool)


def _end(graph: Any, device: torch.device, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # Torch has raised before telling its allocator and its generator, which would refuse every
        # later draw. A capture that succeeds tells the generator.
        _broken.append(graph)
        internals.stop_allocating_to(pool, device)
        trivial = torch.get_device_module(device).CUDAGraph()
        trivial.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        trivial.capture_end()
        _broken.append(trivial)
        raise
