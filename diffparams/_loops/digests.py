"""Check a replay against the first run, without a second copy of any large tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from diffparams._torch import functorch
from diffparams._utils import handover, scope
from diffparams._utils.numerics import differs, is_differentiable, is_large

_FOLD = 64


def digest(tensor: Tensor) -> Tensor:
    """What is compared: a small tensor itself, and sums over short runs of a large one."""
    if not (is_large(tensor) and is_differentiable(tensor)):
        return tensor
    flat = tensor.detach().reshape(-1)
    whole = len(flat) - len(flat) % _FOLD
    wide = torch.promote_types(flat.dtype, torch.float32)
    return torch.cat([flat[:whole].view(-1, _FOLD).sum(1, dtype=wide), flat[whole:].to(wide)])


class Receipts:
    """The digests of a step's results, of which a backward pass needs no more."""

    def __init__(self) -> None:
        self._taken: dict[int, tuple[Tensor, Tensor]] = {}

    def take(self, tensor: Tensor) -> Tensor:
        """What the step is to return in place of a result that it will not read again."""
        if (summary := digest(tensor)) is tensor:
            return tensor
        stand_in = handover.hollow(tensor)
        self._taken[id(stand_in)] = stand_in, summary
        return stand_in

    def digest(self, tensor: Tensor) -> Tensor:
        return self._taken[id(tensor)][1] if id(tensor) in self._taken else digest(tensor.detach())


def differ(replayed: Sequence[Tensor], first: Sequence[Tensor]) -> list[Tensor]:
    """Where a replay's results are not those of the first run."""
    pairs = [pair for pair in zip(replayed, first, strict=False) if not _plainly_equal(*pair)]
    if not pairs:
        return []
    # A tensor that should be zero, as the gradient of a bias before a norm is, holds only rounding
    # errors, whose size is set by the other tensors.
    sizes = [_size(old) for old in first if is_differentiable(old) and old.numel()]
    sizes = [size for size in sizes if size.device == pairs[0][1].device]
    usual = torch.stack(sizes).sort().values[len(sizes) // 2] if sizes else 0
    return [differs(new, old, usual) for new, old in pairs]


def _size(tensor: Tensor) -> Tensor:
    return tensor.abs().nan_to_num(0, 0, 0).max().float()


def _plainly_equal(new: Tensor, old: Tensor) -> bool:
    """The usual case, wherever it can be seen without waiting for a device."""
    if not old.numel() or old.is_meta:
        return True
    return old.is_cpu and scope.is_eager() and torch.equal(new, old)


def check_replayed(method: object, differences: list[Tensor]) -> None:
    """The one host synchronisation of a backward sweep."""
    if differences and functorch.on_plain(lambda *flags: bool(any_of(*flags)), *differences):
        refuse_replay(method)


def refuse_replay(method: object) -> NoReturn:
    raise RuntimeError(
        f"{type(method).__name__} replayed the loop for backward() and got other results. "
        "Something that the step reads has changed, such as a loop variable or a module's "
        "mode, or it draws from a generator that is not torch's own. Pass such values in "
        "args, or call backward() before they change."
    )


def any_of(*flags: Tensor) -> Tensor:
    return torch.stack([flag.any() for flag in flags]).any()
