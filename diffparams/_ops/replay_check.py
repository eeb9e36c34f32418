"""Compare a replay with the first run, without a second copy of any large tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from diffparams._torch import faking, functorch
from diffparams._utils import call_context
from diffparams._utils.numerics import close, is_differentiable, is_large, wide_dtype

_ENTRIES_PER_SUM = 64


def digest(tensor: Tensor) -> Tensor:
    """Return what to keep for a comparison: a small tensor itself, or sums of a large one."""
    if not (is_large(tensor) and is_differentiable(tensor)):
        return tensor
    flat = tensor.detach().reshape(-1)
    dtype = wide_dtype(flat.dtype)
    summed_count = len(flat) - len(flat) % _ENTRIES_PER_SUM
    sums = flat[:summed_count].view(-1, _ENTRIES_PER_SUM).sum(1, dtype=dtype)
    return torch.cat([sums, flat[summed_count:].to(dtype)])


class ReplayCheck:
    """Gathers comparisons on their device, so that one look at the end serves them all.

    Args:
        message: The text of the error that `verify` raises.
    """

    def __init__(self, message: str) -> None:
        self._message = message
        self._all_agree: Tensor | None = None

    def compare(self, replayed: Sequence[Tensor], first: Sequence[Tensor]) -> None:
        """Note whether the `replayed` tensors are the `first` ones up to rounding.

        If one list is longer, its further tensors are ignored.
        """
        pairs = zip(replayed, first, strict=False)
        suspects = [(new, old) for new, old in pairs if not _is_plainly_equal(new, old)]
        if not suspects:
            return
        _, first_suspect = suspects[0]
        scale = _typical_size(first, first_suspect.device)
        for new, old in suspects:
            agrees = close(new, old, same_kernels=True, scale=scale)
            earlier = [] if self._all_agree is None else [self._all_agree]
            self._all_agree = functorch.on_plain(_all_true, agrees, *earlier)

    def verify(self, *, wait: bool) -> None:
        """Raise if any comparison has failed.

        Args:
            wait: Whether to wait for an accelerator. If not, the failure is an assertion there.
        """
        if self._all_agree is None:
            return
        if not wait or faking.is_fake(self._all_agree):
            functorch.assert_all(self._all_agree, self._message)
        elif not functorch.on_plain(bool, self._all_agree):
            raise RuntimeError(self._message)


def _is_plainly_equal(new: Tensor, old: Tensor) -> bool:
    """Recognise the usual case, wherever that takes no wait for a device."""
    if old.numel() == 0 or old.is_meta:
        return True
    return old.is_cpu and call_context.is_eager() and torch.equal(new, old)


def _typical_size(tensors: Sequence[Tensor], device: torch.device) -> Tensor | float:
    """Return the median of the largest entries of those `tensors` that are on `device`.

    A tensor that should be zero, as the gradient of a bias before a norm is, holds only rounding
    errors, whose size is set by the other tensors.
    """
    sizes = [
        tensor.abs().nan_to_num(nan=0, posinf=0).max().float()
        for tensor in tensors
        if is_differentiable(tensor) and tensor.numel() > 0 and tensor.device == device
    ]
    if not sizes:
        return 0
    return torch.stack(sizes).sort().values[len(sizes) // 2]


def _all_true(flags: Tensor, earlier: Tensor | None = None) -> Tensor:
    if earlier is None:
        return flags.all()
    return flags.all() & earlier
