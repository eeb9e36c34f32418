"""The ranks of a process group: the one place that touches `torch.distributed`."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from diffparams._utils.numerics import as_real

ProcessGroup = Any
"""A `torch.distributed.ProcessGroup`, which some builds of torch lack."""

_MESSAGE, _LENGTH = 1024, 8
"""The bytes that each rank sends first, and those among them that say how many it has."""


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class Ranks:
    """This process's view of `group`, in a call that errors name `verb`.

    Attributes:
        index: This rank's place in the group.
        names: Each member's global rank, which is what logs and `torchrun` call it.
        device: Where the tensors travel from: `wanted`, if the group's back end takes that.
    """

    def __init__(self, group: ProcessGroup, verb: str, wanted: torch.device | None) -> None:
        if dist.is_available() and group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(
                f"This process is no member of group, so it must not call {verb} with it."
            )
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "group must be a torch.distributed process group, such as "
                f"torch.distributed.group.WORLD, not {type(group).__name__}."
            )
        self._group, self.verb = group, verb
        self.index, self.names = dist.get_rank(group), dist.get_process_group_ranks(group)
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        # NCCL has one communicator per device, so a rank with a bad argument must not pick another.
        wanted = group.bound_device_id or wanted
        usable = wanted is not None and wanted.type in kinds
        self.device = wanted if wanted is not None and usable else torch.device(kinds[0])

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's `message`, as JSON.

        Its size is the same in every call, so ranks that are out of step still understand each
        other. Collectives of unequal sizes would hang, or abort the process.
        """
        text = json.dumps(message, separators=(",", ":")).encode()
        data = len(text).to_bytes(_LENGTH, "little") + text
        rows = self._gather(data, _MESSAGE)
        ends = [_LENGTH + int.from_bytes(row[:_LENGTH], "little") for row in rows]
        if max(ends) > _MESSAGE:
            rows = self._gather(data, max(ends))
        return [json.loads(row[_LENGTH:end]) for row, end in zip(rows, ends, strict=True)]

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
        rows = torch.empty(len(self.names), size, dtype=torch.uint8, device=self.device)
        self._run(dist.all_gather, list(rows), own.to(self.device))
        return [row.tobytes() for row in rows.cpu().numpy()]

    def add_up(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The sums over the ranks, from one flat all-reduce, with no graph.

        The ranks must have agreed on the shapes and dtypes, through `exchange`.
        """
        reals = [as_real(tensor.detach()) for tensor in tensors]
        dtypes = (t.dtype if t.is_floating_point() else torch.float64 for t in reals)
        dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
        sizes = [real.numel() for real in reals]
        flat = torch.empty(sum(sizes), dtype=dtype, device=self.device)
        pieces = [
            part.view(real.shape) for part, real in zip(flat.split(sizes), reals, strict=False)
        ]
        for piece, real in zip(pieces, reals, strict=True):
            piece.copy_(real)
        if len(flat):
            self._run(dist.all_reduce, flat)
        # Copies, so that a small result neither keeps nor saves the whole buffer.
        sums = [p.to(r.device, r.dtype, copy=True) for p, r in zip(pieces, reals, strict=True)]
        pairs = zip(sums, tensors, strict=True)
        return [torch.view_as_complex(own) if like.is_complex() else own for own, like in pairs]

    def _run(self, collective: Callable[..., Any], *tensors: Any) -> None:
        try:
            collective(*tensors, group=self._group)
        except RuntimeError as error:
            others = [str(name) for at, name in enumerate(self.names) if at != self.index]
            who = f"rank {' or '.join(others)}" if 0 < len(others) < 4 else "another rank"
            raise RuntimeError(
                f"{self.verb} lost contact with {who}, which has died, or did not make this call "
                f"within the group's timeout. Restart all ranks. The back end says: {error}"
            ) from error
