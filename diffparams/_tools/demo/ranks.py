"""Under `torchrun`, the demo's processes share its work, and the first one prints."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def group() -> Any:
    """All the processes, for `group=`; None if there is just this one."""
    return dist.group.WORLD if dist.is_available() else None


def index() -> int:
    return 0 if group() is None else dist.get_rank()


def count() -> int:
    return 1 if group() is None else dist.get_world_size()


def own(items: list[T]) -> list[T]:
    """This rank's stretch of a list that every rank has."""
    return items[len(items) * index() // count() : len(items) * (index() + 1) // count()]


@contextlib.contextmanager
def joined() -> Iterator[torch.device]:
    """Gives this process's device."""
    local_rank, neighbours = (int(os.environ.get(f"LOCAL_{x}", 0)) for x in ("RANK", "WORLD_SIZE"))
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
