"""Under `torchrun`, the demo's processes share its work, and the first one prints."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def group() -> dist.ProcessGroup | None:
    """Return the group of all processes, or None if there is just this one."""
    if not dist.is_available():
        return None
    return dist.group.WORLD


def index() -> int:
    if group() is None:
        return 0
    return dist.get_rank()


def count() -> int:
    if group() is None:
        return 1
    return dist.get_world_size()


def share(items: list[T]) -> list[T]:
    """Return this rank's part of a list that every rank has."""
    start = len(items) * index() // count()
    stop = len(items) * (index() + 1) // count()
    return items[start:stop]


@contextlib.contextmanager
def joined() -> Iterator[torch.device]:
    """Join the other ranks, if `torchrun` has started any, and yield this process's device."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    # NCCL needs a GPU for each rank.
    on_gpu = torch.cuda.device_count() >= max(1, neighbours)
    device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
    with contextlib.ExitStack() as stack:
        if on_gpu:
            torch.cuda.set_device(device)
        if neighbours:
            dist.init_process_group("nccl" if on_gpu else "gloo")
            stack.callback(dist.destroy_process_group)
        if index():
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield device
