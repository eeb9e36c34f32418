"""A quicker cross-entropy on a CPU, for a pass that nothing else differentiates or traces."""

from __future__ import annotations

import torch
from torch import Tensor

from diffparams._torch import functorch

_MOST_CLASSES = 16
"""With more classes, torch's own softmax along the last axis fills the CPU's vectors."""


def mean_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Return `F.cross_entropy` of a few classes with default options, or None for other calls.

    Under `vmap`, torch's own form takes some thirty ops, in Python.
    """
    if reduction != "mean" or label_smoothing or ignore_index >= 0:
        return None
    if weight is not None or size_average is not None or reduce is not None:
        return None
    if not input.is_cpu or input.dtype not in (torch.float32, torch.float64):
        return None
    if input.ndim != 2 or input.numel() == 0 or input.shape[1] > _MOST_CLASSES:
        return None
    if target.dtype != torch.int64 or target.shape != input.shape[:1]:
        return None
    # A negative target is either ignored or an error.
    if functorch.unwrapped(target).min().item() < 0:
        return None

    log_probs = input.t().log_softmax(0)
    return log_probs.gather(0, target.unsqueeze(0)).mean().neg()
