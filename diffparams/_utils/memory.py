"""How much memory a device has."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from diffparams._utils import call_context

HUGE = 2**22
"""From so many bytes NumPy asks for huge pages. Torch does not, and faults once per 4 kB."""

_MEMBERSHIPS = Path("/proc/self/cgroup")
_LIMIT_FILES = (
    (Path("/sys/fs/cgroup"), "memory.max"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes"),
)
"""Where each version of control groups has its root, and what it calls the file of a limit."""


@functools.cache
def total(device: torch.device) -> int:
    """Return the device's bytes, used or not, or `sys.maxsize` if they cannot be found out."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    backend = getattr(torch, device.type, None)
    if backend is not None and hasattr(backend, "get_device_properties"):
        return backend.get_device_properties(device).total_memory
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return sys.maxsize
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_container_limits()])


def _container_limits() -> Iterator[int]:
    """Yield the memory limits of this process's control group and of those around it.

    A scheduler such as Slurm puts the limit on a group that is nested below the root.
    """
    groups = {Path("/")}
    if _MEMBERSHIPS.exists():
        for line in _MEMBERSHIPS.read_text().splitlines():
            group = Path(line.split(":", 2)[2])
            groups.update([group, *group.parents])
    for group in groups:
        for root, name in _LIMIT_FILES:
            path = root / group.relative_to("/") / name
            if os.access(path, os.R_OK) and path.read_text().strip().isdigit():
                yield int(path.read_text())


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a small CPU tensor on `device`, without waiting until that is idle."""
    if device.type == "cuda" and call_context.is_eager():
        # A transform has no rule for pinning, and a trace no memory to pin.
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def on_huge_pages(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return an empty CPU tensor of at least `HUGE` bytes, whose axis 0 has the largest stride."""
    count = shape[0] * strides[0]
    raw = np.empty(count * dtype.itemsize + 64, np.uint8)
    flat = torch.frombuffer(raw, dtype=dtype, count=count, offset=-raw.ctypes.data % 64)
    # A view could not be an output of an autograd Function that is later written to.
    return flat.set_(flat.untyped_storage(), 0, shape, strides)
