"""The collectives of a process group. No other module sends through `torch.distributed`."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from diffparams._utils.numerics import as_real

if TYPE_CHECKING:
    ProcessGroup: TypeAlias = dist.ProcessGroup
else:
    # Some builds of torch lack the class.
    ProcessGroup = object

Json: TypeAlias = Any
"""Whatever `json.dumps` takes. A tuple arrives as a list."""

_MESSAGE_BYTES = 1024
_HEADER_BYTES = 8
"""A message starts with its length, in this many bytes."""
_MOST_RANKS_NAMED = 3


def world_size() -> int:
    """Return the number of processes, which is 1 if no process group has been set up."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return 1


class Ranks:
    """This process's view of a process group.

    Args:
        group: The process group.
        verb: What errors call the running function, such as "maml()".
        device: The device that tensors should travel from, if the back end supports it.

    Attributes:
        index: This rank's place in the group.
        names: Each member's global rank, which is what logs and `torchrun` call it.
        device: The device that tensors travel from.
    """

    def __init__(self, group: ProcessGroup, verb: str, device: torch.device | None) -> None:
        _check_group(group, verb)
        self.group = group
        self.verb = verb
        self.index = dist.get_rank(group)
        self.names = dist.get_process_group_ranks(group)
        self.device = _choose_device(group, device)

    def exchange(self, message: Json) -> list[Json]:
        """Send `message` to every rank, and return all ranks' messages in order.

        The first collective always has the same size, so ranks that are out of step still
        understand each other. Collectives of unequal sizes would hang, or abort the process.
        """
        text = json.dumps(message, separators=(",", ":")).encode()
        data = len(text).to_bytes(_HEADER_BYTES, "little") + text
        rows = self._gather_bytes(data, _MESSAGE_BYTES)
        ends = [_HEADER_BYTES + int.from_bytes(row[:_HEADER_BYTES], "little") for row in rows]
        if max(ends) > _MESSAGE_BYTES:
            rows = self._gather_bytes(data, max(ends))
        return [json.loads(row[_HEADER_BYTES:end]) for row, end in zip(rows, ends, strict=True)]

    def all_reduce(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the sums of `tensors` over the ranks, with no graph, by one flat collective.

        The ranks must have agreed on the shapes and dtypes, through `exchange`.
        """
        reals = [as_real(tensor.detach()) for tensor in tensors]
        sizes = [real.numel() for real in reals]
        flat = torch.empty(sum(sizes), dtype=_common_dtype(reals), device=self.device)
        pieces = flat.split(sizes)
        for piece, real in zip(pieces, reals, strict=True):
            piece.view(real.shape).copy_(real)
        if flat.numel() > 0:
            self._run(dist.all_reduce, flat)

        sums = []
        for piece, real, tensor in zip(pieces, reals, tensors, strict=True):
            # A small result must neither keep nor save the whole buffer, so it is a copy.
            total = piece.view(real.shape).to(real.device, real.dtype, copy=True)
            if tensor.is_complex():
                total = torch.view_as_complex(total)
            sums.append(total)
        return sums

    def _gather_bytes(self, data: bytes, size: int) -> list[bytes]:
        padded = bytearray(data[:size].ljust(size))
        sent = torch.frombuffer(padded, dtype=torch.uint8).to(self.device)
        rows = torch.empty(len(self.names), size, dtype=torch.uint8, device=self.device)
        self._run(dist.all_gather, list(rows), sent)
        return [row.tobytes() for row in rows.cpu().numpy()]

    def _run(self, collective: Callable[..., object], *tensors: Tensor | list[Tensor]) -> None:
        try:
            collective(*tensors, group=self.group)
        except RuntimeError as error:
            raise RuntimeError(
                f"{self.verb} lost contact with {self._name_others()}, which has died, or did not "
                "make this call within the group's timeout. Restart all ranks. The back end says: "
                f"{error}"
            ) from error

    def _name_others(self) -> str:
        others = [str(name) for index, name in enumerate(self.names) if index != self.index]
        if 0 < len(others) <= _MOST_RANKS_NAMED:
            return "rank " + " or ".join(others)
        return "another rank"


def _check_group(group: object, verb: str) -> None:
    if dist.is_available() and group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"This process is no member of group, so it must not call {verb} with it.")
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            "group must be a torch.distributed process group, such as "
            f"torch.distributed.group.WORLD, not {type(group).__name__}."
        )


def _choose_device(group: ProcessGroup, preferred: torch.device | None) -> torch.device:
    backends = dist.get_backend_config(group).split(",")
    device_types = [backend.partition(":")[0] for backend in backends]
    # NCCL has one communicator per device, so a rank with a bad argument must not pick another.
    device = group.bound_device_id or preferred
    if device is not None and device.type in device_types:
        return device
    return torch.device(device_types[0])


def _common_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """Return float32 if it holds all of the real `tensors` exactly, and else float64."""
    for tensor in tensors:
        if tensor.dtype == torch.float64 or not tensor.is_floating_point():
            return torch.float64
    return torch.float32
