"""Gradients of linear maps, convolutions and lookups as products of thin factors."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffparams._clients import gradients, hashing, terms
from diffparams._clients.factored.factors import Outer, Rows, Tied
from diffparams._clients.factored.packing import packed
from diffparams._clients.factored.products import gram
from diffparams._clients.factored.recorder import gradient, sharing
from diffparams._clients.factored.rotation import rotated_squares
from diffparams._clients.factored.sgd import train
from diffparams._map.executor import Chunk
from diffparams._model.gradient import Objective
from diffparams._model.model import functional
from diffparams._model.vectorise import vmapped
from diffparams._torch import functorch
from diffparams._utils import scope

__all__ = [
    "Outer",
    "Rows",
    "Tied",
    "agrees",
    "available",
    "gradient",
    "gram",
    "packed",
    "rotated_squares",
    "sharing",
    "train",
]


def available() -> bool:
    return functorch.has_grad_levels()


def agrees() -> bool:
    """Whether each kind of term gives the plain path's gradients, sums and features."""

    def numbers(*shape: int) -> Tensor:
        count = torch.Size(shape).numel()
        return torch.arange(count, dtype=torch.float64, device="cpu").square().sin().view(shape)

    def loss(net: nn.ParameterList, ids: Tensor) -> Tensor:
        image = F.conv2d(net[0][ids].view(2, 2, 2, 2), net[1], padding=1).tanh()
        hidden = F.linear(image.flatten(1), net[2]) + net[3][ids[:, 1]]
        return F.cross_entropy(F.linear(hidden.tanh(), net[3]), ids[:, 0])

    net = nn.ParameterList([numbers(5, 4), numbers(2, 2, 3, 3), numbers(3, 8), numbers(5, 3)])
    ids, weights = torch.arange(12, device="cpu").view(3, 2, 2) % 5, numbers(3)
    chunk, objective = Chunk(functional(net), ids, (), None), Objective(loss)
    with scope.Scope(), torch.no_grad():
        ours, plain = (vmapped(fn, chunk, objective).terms for fn in (gradient, gradients.dense))

    def results(term: Any, like: Tensor, compact: bool) -> list[Tensor]:
        terms.write([term], written := torch.ones_like(like), range(3))
        term.add_sum_to(total := torch.ones_like(like[0]), weights)
        found = [written, total, term.squared_norms(), term.weighted_sum(weights)]
        if compact:
            hashes = hashing.hashes(2, 0, "", like.shape[1:], like.device)
            found += [term.dots(like), term.combined(numbers(3, 2)), term.sketched(hashes)]
            found.append(term.weighted_squares(weights))
        return found

    for (term,), (expected,) in zip(ours, plain, strict=True):
        compact, like = isinstance(term, (Outer, Rows, Tied)), expected.dense()
        if not all(map(torch.allclose, *(results(t, like, compact) for t in (term, expected)))):
            return False
    return True
