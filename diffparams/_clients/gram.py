"""The inner products of all clients' gradients, from the terms that their chunks have kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model.batches.rows import Positions, ordering
from diffparams._ops import terms
from diffparams._ops.terms import Compact, Dense
from diffparams._torch import engine, functorch
from diffparams._utils.numerics import is_readable


class ChunkTerms(NamedTuple):
    """The gradients of one chunk.

    Attributes:
        positions: The places of its clients among those of its process.
        terms: For each parameter its term, or None if the loss does not use it.
    """

    positions: Positions
    terms: Sequence[Compact | None]


def gram_matrix(
    processes: Sequence[Sequence[ChunkTerms]], templates: Sequence[Tensor], norms: Tensor
) -> Tensor:
    """Return the inner products, of shape `[clients, clients]`.

    Args:
        processes: The chunks of each process.
        templates: A tensor like each parameter.
        norms: The clients' norms, whose dtype and device the result has.
    """
    chunks: list[ChunkTerms] = []
    order: list[int] = []
    for process in processes:
        offset = len(order)
        for chunk in process:
            chunks.append(chunk)
            order += [offset + position for position in chunk.positions]

    # A later backward pass would multiply a failed client's NaNs into the others' gradients.
    failed = ~norms.isfinite()
    sets_aside = functorch.needs_grad(norms) and is_readable(failed) and bool(failed.any())

    total = norms.new_zeros(len(norms), len(norms))
    with engine.without_autocast():
        for index, template in enumerate(templates):
            if any(chunk.terms[index] is not None for chunk in chunks):
                pieces = [_term_or_zeros(chunk, index, template) for chunk in chunks]
                if sets_aside:
                    pieces = [terms.map_tensors(_finite_part, piece) for piece in pieces]
                total = total + terms.gram(pieces, template)

    indices = ordering(order, total.device)
    if indices is not None:
        total = total[indices][:, indices]
    if sets_aside:
        total = total.masked_fill(failed[:, None] | failed, torch.nan)
    return total


def _finite_part(tensor: Tensor) -> Tensor:
    return tensor.masked_fill(~tensor.isfinite(), 0)


def _term_or_zeros(chunk: ChunkTerms, index: int, template: Tensor) -> Compact:
    term = chunk.terms[index]
    if term is None:
        term = Dense(template.new_zeros(len(chunk.positions), *template.shape))
    return terms.widen(term)
