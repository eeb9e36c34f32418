"""Autocast under `vmap`, whose batching rules split an op before autocast has seen it whole."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import CASTS
from diffparams._torch import engine


def lowered(value: Any) -> Any:
    """An argument as autocast hands it to a matrix product or a convolution."""
    if (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and engine.any_autocast()
        and torch.is_autocast_enabled(value.device.type)
    ):
        return value.to(torch.get_autocast_dtype(value.device.type))
    return value


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for use inside other rules, where the mode is off."""
    return F.linear(lowered(x), lowered(weight), lowered(bias))


def _in_float32(kinds: tuple[str, ...], value: Any) -> Any:
    narrow = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4
    if narrow and value.device.type in kinds and torch.is_autocast_enabled(value.device.type):
        return value.float()
    return value


def _named(names: str, *owners: Any) -> list[Any]:
    return [getattr(o, name) for name in names.split() for o in owners if hasattr(o, name)]


_PRODUCTS = _named("mm bmm matmul addmm baddbmm addbmm", torch, Tensor) + [F.linear, F.prelu]
_LOSSES = _named(
    "binary_cross_entropy_with_logits cdist cosine_embedding_loss cross_entropy "
    "hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss "
    "multilabel_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss "
    "triplet_margin_loss",
    F,
    torch,
)
_ON_CUDA = _named("cosine_similarity dist log_softmax pdist softmax softplus", F, torch, Tensor)

CASTS |= dict.fromkeys(_PRODUCTS, lowered)
CASTS |= dict.fromkeys(_LOSSES, functools.partial(_in_float32, engine.AUTOCAST_DEVICES))
CASTS |= dict.fromkeys(_ON_CUDA, functools.partial(_in_float32, ("cuda",)))
