"""Models and losses that several workloads use."""

from __future__ import annotations

import itertools

import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Linear layers with `activation` between them."""
    pairs = [(nn.Linear(a, b), activation()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


def cross_entropy(net: nn.Module, batch: Batch) -> Tensor:
    x, y = batch
    return F.cross_entropy(net(x), y)


def squared_error(net: nn.Module, batch: Batch) -> Tensor:
    x, y = batch
    return F.mse_loss(net(x), y)
