"""One parameter's gradients for some clients, as a sum of terms.

The plain path has one `Dense` term. The accelerator `factored` adds kinds that are never formed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from diffparams._clients.hashing import Hashes
from diffparams._map import thresholds
from diffparams._model.batches.rows import Positions, as_index, as_slice
from diffparams._utils import scope
from diffparams._utils.numerics import as_real


class Term(Protocol):
    """A named tuple, all of whose tensors have the clients along axis 0."""

    def __iter__(self) -> Iterator[Any]: ...

    def dense(self) -> Tensor:
        """The gradients, `[clients, *shape]`."""

    def add_to(self, out: Tensor, factor: float = 1, *, keep: bool = True) -> None:
        """Add a multiple of `dense()` in place: to `out`, or without `keep` to zeros there."""

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """The weighted sum over the clients."""

    def add_sum_to(self, out: Tensor, weights: Tensor) -> None:
        """Add the `weighted_sum` in place."""

    def squared_norms(self) -> Tensor:
        """Each client's squared norm."""

    def is_small(self, like: Tensor) -> bool:
        """Whether it is smaller than the gradients, and gives their inner products."""


class Compact(Term, Protocol):
    """A term that can be the whole of a parameter's gradients, and so has their features."""

    def dots(self, queries: Tensor) -> Tensor:
        """`[clients, queries]`: the inner products with `[queries, *shape]`."""

    def combined(self, weights: Tensor) -> Tensor:
        """`[queries, *shape]`: a weighted sum for each column of `[clients, queries]`."""

    def weighted_squares(self, weights: Tensor) -> Tensor:
        """The weighted sum of the gradients' squares, entry by entry."""

    def sketched(self, hashes: Hashes) -> Tensor:
        """`[clients, size]`."""


class Dense(NamedTuple):
    """The gradients themselves."""

    grad: Tensor

    def dense(self) -> Tensor:
        return self.grad

    def add_to(self, out: Tensor, factor: float = 1, *, keep: bool = True) -> None:
        if keep:
            out.add_(self.grad, alpha=factor)
        else:
            out.copy_(self.grad if factor == 1 else factor * self.grad)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        grad = self.grad
        return (weights.to(grad.dtype) @ grad.reshape(weights.shape[0], -1)).view(grad.shape[1:])

    def add_sum_to(self, out: Tensor, weights: Tensor) -> None:
        if weights.shape == (1,):
            out.addcmul_(self.grad[0], weights[0])
        else:
            out.add_(self.weighted_sum(weights))

    def squared_norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.grad.reshape(len(self.grad), -1), dim=1).square()

    def is_small(self, like: Tensor) -> bool:
        return False

    def dots(self, queries: Tensor) -> Tensor:
        ours, theirs = (as_real(t).reshape(len(t), -1) for t in (self.grad, queries))
        return ours @ theirs.T

    def combined(self, weights: Tensor) -> Tensor:
        return torch.tensordot(weights.to(self.grad.dtype), self.grad, ([0], [0]))

    def weighted_squares(self, weights: Tensor) -> Tensor:
        return Dense((self.grad * self.grad.conj()).real).weighted_sum(weights)

    def sketched(self, hashes: Hashes) -> Tensor:
        return hashes.of_whole(as_real(self.grad))


Terms = Sequence[Term]
"""The addends of one parameter's gradients; none if the loss does not use it."""
T = TypeVar("T", bound=Term)


def apply(fn: Callable[[Tensor], Tensor], term: T) -> T:
    """`term` with `fn` applied to each of its tensors."""
    return type(term)(*[fn(field) if isinstance(field, Tensor) else field for field in term])


def some(term: T, start: int, stop: int) -> T:
    """The term of some consecutive clients."""
    return apply(lambda tensor: tensor[start:stop], term)


def widened(term: T) -> T:
    """Half precision is too short for squares and for long sums."""
    return apply(lambda t: t.float() if t.dtype in (torch.float16, torch.bfloat16) else t, term)


def dense(terms: Terms, like: Tensor, count: int) -> Tensor:
    """The gradients, `[count, *like.shape]`."""
    if not terms:
        return like.new_zeros(count, *like.shape)
    return functools.reduce(torch.add, (term.dense() for term in terms))


def compact(terms: Terms, like: Tensor, count: int) -> list[Compact]:
    """At most one term: the factors or the gradients, whichever is smaller."""
    if not terms or (len(terms) == 1 and terms[0].is_small(like)):
        return list(terms)  # type: ignore[arg-type]
    return [Dense(dense(terms, like, count))]


def accumulated(total: Tensor | None, term: Term, weights: Tensor) -> Tensor:
    """`total` plus the term's weighted sum. Where no graph is kept, `total` is written to."""
    if total is None:
        return term.weighted_sum(weights)
    if torch.is_grad_enabled() or not scope.is_eager():
        return total + term.weighted_sum(weights)
    term.add_sum_to(total, weights)
    return total


def write(terms: Terms, out: Tensor, positions: Positions) -> None:
    """Overwrite the rows `positions` of `out`, with no large temporary for a factored term."""
    if rows := as_slice(positions):
        own = out[rows]
        for index, term in enumerate(terms):
            term.add_to(own, keep=index > 0)
        if not terms:
            own.zero_()
    elif out.shape[1:].numel() < thresholds.WRITTEN_ALONE:
        out[as_index(positions, out.device)] = dense(terms, out[0], len(positions))
    else:
        # A launch costs an accelerator more than a copy does, so it takes many clients at a time.
        size = 1 if out.is_cpu else max(1, thresholds.SCATTERED_BYTES // out[0].nbytes)
        for start in range(0, len(positions), size):
            part = positions[start : start + size]
            found = [some(term, start, start + len(part)) for term in terms]
            if len(part) == 1:
                write(found, out, part)
            else:
                out[as_index(part, out.device)] = dense(found, out[0], len(part))
