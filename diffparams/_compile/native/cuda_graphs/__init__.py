"""Launch all the kernels of a compiled graph at once, as a CUDA graph."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from diffparams._compile.backends import Runner
from diffparams._compile.native.cuda_graphs import host_part, replays


def available() -> bool:
    return torch.accelerator.is_available()


def is_wanted() -> bool:
    """They are off by default, because they have never run on a GPU."""
    switch = os.environ.get("DIFFPARAMS_CUDA_GRAPHS", "0")
    if switch not in ("0", "1"):
        raise ValueError(f"DIFFPARAMS_CUDA_GRAPHS must be '0' or '1', not {switch!r}.")
    return switch == "1"


def build(
    plain: Callable[[fx.GraphModule, Sequence[Tensor], int], Runner],
    graph: fx.GraphModule,
    inputs: Sequence[Tensor],
    results: int,
) -> Runner:
    """`plain(graph, inputs, results)`, replayed as a CUDA graph where that is safe and pays."""
    devices = {tensor.device for tensor in inputs if not (tensor.is_cpu or tensor.is_meta)}
    if len(devices) != 1 or not hasattr(torch.get_device_module(*devices), "CUDAGraph"):
        return plain(graph, inputs, results)
    (device,), values = devices, host_part.values_of(graph, inputs)
    if not host_part.separable(values):
        return plain(graph, inputs, results)
    if any(tensor.is_cpu for own in values.values() for tensor in own):
        split = host_part.Split(graph, values, device)
        with torch.random.fork_rng(devices=[]):
            own = split.prepare(inputs)[0]
        return split.joined(build(plain, split.graph, own, sum(split.placed[:results])))
    return replays.replayed(plain(graph, inputs, results), values, device)
