"""The inner products of all clients' gradients, from the terms that their chunks have kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from diffparams._map.distributed.joint import Joined
from diffparams._model.batches.rows import Part, ordering
from diffparams._ops import terms
from diffparams._ops.terms import Dense
from diffparams._torch import engine


def gram(kept: Sequence[Part], templates: Sequence[Tensor], norms: Tensor) -> Tensor:
    """`[clients, clients]`. Each chunk has at most one term for each parameter."""
    total = norms.new_zeros(len(norms), len(norms))
    for slot, like in enumerate(templates):
        if not any(own[slot] for _, own in kept):
            continue
        pieces = [
            terms.widen(own[slot][0] if own[slot] else Dense(terms.dense([], like, len(positions))))
            for positions, own in kept
        ]
        with engine.without_autocast():
            total = total + terms.gram(pieces, like)
    back = ordering([position for positions, _ in kept for position in positions], total.device)
    return total if back is None else total[back][:, back]


def packed(kept: Sequence[Part]) -> tuple[list[Tensor], list[Any]]:
    """For the other ranks: the terms' tensors, and in JSON the rest."""

    def outline(term: Any) -> list[Any]:
        return [type(term).__name__, getattr(term, "height", None)]

    every = (term for _, own in kept for slot in own for term in slot)
    chunks = [(list(at), [list(map(outline, slot)) for slot in own]) for at, own in kept]
    return [field for term in every for field in terms.tensors(term)], chunks


def unpacked(found: Joined, start: int) -> list[Part]:
    """All ranks' chunks. Each rank has gathered the `packed` tensors from this `start` on."""
    rest = iter([tensor for tensors in found.gathered for tensor in tensors[start:]])

    def term(kind: str, height: int) -> Any:
        if kind == "Dense":
            return Dense(next(rest))
        if kind == "Rows":
            return terms.Rows(next(rest), next(rest), height)
        linear = terms.LowRank(next(rest), next(rest))
        if kind == "LowRank":
            return linear
        return terms.Tied(linear, term("Rows", linear.left.shape[1]))

    kept: list[Part] = []
    for chunks in found.notes:
        start = sum(len(positions) for positions, _ in kept)
        kept += [
            ([start + position for position in at], [[term(*x) for x in slot] for slot in own])
            for at, own in chunks
        ]
    return kept
