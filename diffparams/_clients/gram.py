"""The inner products of all clients' gradients, from the terms that their chunks have kept."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffparams._clients import terms
from diffparams._clients.terms import Dense
from diffparams._map.distributed.joint import Joined
from diffparams._model.batches.rows import Part, ordering
from diffparams._torch import engine
from diffparams._utils.accelerators import FACTORED


def gram(kept: Sequence[Part], templates: Sequence[Tensor], norms: Tensor) -> Tensor:
    """`[clients, clients]`. Each chunk has at most one term for each parameter."""
    total = norms.new_zeros(len(norms), len(norms))
    for slot, like in enumerate(templates):
        if not any(own[slot] for _, own in kept):
            continue
        pieces = [
            terms.widened(
                own[slot][0] if own[slot] else Dense(terms.dense([], like, len(positions)))
            )
            for positions, own in kept
        ]
        with engine.without_autocast():
            plain = partial(_of_gradients, pieces, like)
            if any(type(piece) is not Dense for piece in pieces) and (factored := FACTORED.get()):
                total = total + FACTORED.attempt(partial(factored.gram, pieces, like), plain)
            else:
                total = total + plain()
    back = ordering([position for positions, _ in kept for position in positions], total.device)
    return total if back is None else total[back][:, back]


def _of_gradients(pieces: Sequence[terms.Term], like: Tensor) -> Tensor:
    rows = torch.cat([piece.dense().reshape(-1, like.numel()) for piece in pieces])
    return (rows @ rows.mH).real


def packed(kept: Sequence[Part]) -> tuple[list[Tensor], list[Any]]:
    """For the other ranks: the terms' tensors, and in JSON the rest."""

    def outline(term: Any) -> list[Any]:
        return [type(term).__name__, *(None if isinstance(x, Tensor) else x for x in term)]

    every = (term for _, own in kept for slot in own for term in slot)
    chunks = [(list(at), [list(map(outline, slot)) for slot in own]) for at, own in kept]
    return [field for term in every for field in term if isinstance(field, Tensor)], chunks


def unpacked(found: Joined, start: int) -> list[Part]:
    """All ranks' chunks. Each rank has gathered the `packed` tensors from this `start` on."""
    rest = iter([tensor for tensors in found.gathered for tensor in tensors[start:]])

    def term(kind: str, *fields: Any) -> Any:
        if kind != "Dense" and FACTORED.get() is None:
            raise RuntimeError(
                f"Another rank has factored gradients, but here {FACTORED.obstacle()}. Give every "
                "rank the same torch and the same DIFFPARAMS_ACCELERATORS."
            )
        cls = Dense if kind == "Dense" else getattr(FACTORED.get(), kind)
        return cls(*(next(rest) if x is None else x for x in fields))

    kept: list[Part] = []
    for chunks in found.notes:
        start = sum(len(positions) for positions, _ in kept)
        kept += [
            ([start + position for position in at], [[term(*x) for x in slot] for slot in own])
            for at, own in chunks
        ]
    return kept
