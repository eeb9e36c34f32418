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
    local_count = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    # NCCL needs a GPU for each rank.
    on_gpu = torch.cuda.device_count() >= max(1, local_count)
    if on_gpu:
        device = torch.device("cuda", local_rank)
        backend = "nccl"
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        backend = "gloo"
    with contextlib.ExitStack() as stack:
        if local_count > 0:
            dist.init_process_group(backend)
            stack.callback(dist.destroy_process_group)
        if index() > 0:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield device
