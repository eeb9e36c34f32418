"""How much memory a device has."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

HUGE = 2**22
"""From so many bytes NumPy asks for huge pages. Torch does not, and faults once per 4 kB."""

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def total(device: torch.device) -> int:
    """The device's bytes, used or not; `sys.maxsize` where they cannot be found out."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if properties := getattr(getattr(torch, device.type, None), "get_device_properties", None):
        return properties(device).total_memory
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return sys.maxsize
    limits = [Path(path).read_text().strip() for path in _CONTAINER_LIMITS if Path(path).exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def on_huge_pages(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An empty CPU tensor of at least `HUGE` bytes, whose axis 0 has the largest stride."""
    count = shape[0] * strides[0]
    raw = np.empty(count * dtype.itemsize + 64, np.uint8)
    flat = torch.frombuffer(raw, dtype=dtype, count=count, offset=-raw.ctypes.data % 64)
    # A view could not be an output of an autograd Function that is later written to.
    return flat.set_(flat.untyped_storage(), 0, shape, strides)
