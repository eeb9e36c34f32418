"""In-place arithmetic on lists of tensors, for which an accelerator launches one kernel."""

from __future__ import annotations

import torch
from torch import Tensor


def add_(targets: list[Tensor], addends: list[Tensor], alpha: float = 1) -> None:
    """Add `alpha` times each of the `addends` to its target. The lists may be empty."""
    if targets:
        torch._foreach_add_(targets, addends, alpha=alpha)


def mul_(targets: list[Tensor], factor: float) -> None:
    """Multiply each of the `targets` by `factor`."""
    torch._foreach_mul_(targets, factor)
