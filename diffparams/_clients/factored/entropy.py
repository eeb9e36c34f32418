"""A quicker cross-entropy on a CPU, for a pass that nothing else differentiates or traces."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._torch import functorch

_FEW_CLASSES = 16


def cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Any:
    """The plain mean over class indices. `vmap`'s own form takes some thirty ops, in Python."""
    plain = (
        options.get("reduction") == "mean"
        and all(options.get(name) is None for name in ("weight", "size_average", "reduce"))
        and not options.get("label_smoothing")
        and input.is_cpu
        and input.dtype in (torch.float32, torch.float64)
        and input.ndim == 2
        and target.dtype == torch.int64
        and target.shape == input.shape[:1]
        and input.numel()
        and input.shape[1] <= _FEW_CLASSES
    )
    ignored = options.get("ignore_index", -100)
    if not plain or ignored >= 0 or functorch.unwrapped(target).min().item() < 0:
        return NotImplemented
    # Along a short last axis, the softmax cannot use the CPU's vectors.
    return input.t().log_softmax(0).gather(0, target.unsqueeze(0)).mean().neg()
