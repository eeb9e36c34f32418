"""Cores, clocks and memory. Pinning and memory use Linux's and glibc's interfaces."""

from __future__ import annotations

import ctypes
import gc
import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_M_ARENA_MAX, _M_MMAP_THRESHOLD = -8, -3


def confine(threads: int, device: torch.device, *, tf32: bool = False) -> None:
    """Hold the process to `threads` cores: JAX has no setting that limits all of its threads."""
    cores = sorted(os.sched_getaffinity(0))
    if not 1 <= threads <= len(cores):
        raise ValueError(f"--threads must be between 1 and {len(cores)}, not {threads}.")
    # Affinity is per thread, and importing torch has already started some.
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores[-threads:])
    torch.set_num_threads(threads)
    os.environ["JAX_PLATFORMS"] = device.type
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # On a GPU, JAX's products and cuDNN's convolutions would otherwise round to TF32.
    if device.type != "cpu" and not tf32:
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
        torch.backends.cudnn.allow_tf32 = False
    if threads == 1:
        # On one core, handing work to another thread would only cost JAX time.
        os.environ["JAX_CPU_ENABLE_ASYNC_DISPATCH"] = "false"
        # malloc_trim does not shrink other threads' arenas, which would hide JAX's memory.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def free_at_once() -> None:
    """Have every tensor's pages go back to the system with it, so that a peak counts no gaps."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)


def uses_cpu_time(device: torch.device) -> bool:
    """CPU time leaves other processes out, but it is the time waited only on a single core."""
    return device.type == "cpu" and len(os.sched_getaffinity(0)) == 1


def wall_clock(device: torch.device) -> float:
    """Seconds, once the device has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def clock(device: torch.device) -> float:
    """The seconds that calls are timed in."""
    return time.process_time() if uses_cpu_time(device) else wall_clock(device)


def with_peak_bytes(run: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """The result of a call, and how far the call raised the memory in use.

    On the CPU that is the resident set; on an accelerator, what torch's allocator hands out.
    """
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        return run(), torch.accelerator.max_memory_allocated(device) - before
    # Pages that earlier calls freed are still resident, and would be reused without being counted.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _high_water_mark()
    return run(), max(_high_water_mark() - before, 0)


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def name() -> str:
    """The processor and torch's release, in words."""
    vectors = torch.backends.cpu.get_cpu_capability().replace("AVX512", "AVX-512")
    return f"{_processor()} with {vectors}, and torch {torch.__version__.partition('+')[0]}"


def _processor() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


def describe(device: torch.device) -> dict[str, Any]:
    """What the figures depend on."""
    return {
        "cpu": _processor(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "threads": torch.get_num_threads(),
        "clock": "CPU time" if uses_cpu_time(device) else "wall time",
        "torch": torch.__version__,
        "backend": os.environ.get("DIFFPARAMS_BACKEND", "inductor"),
    }
