"""The norm of each client's gradient, from its factors."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from diffparams._ops.low_rank import LowRank
from diffparams._ops.terms import structure
from diffparams._ops.terms.kinds import Dense, Patches, Rows, Term, Tied
from diffparams._torch import functorch
from diffparams._utils import call_context
from diffparams._utils.numerics import without_repeats

Key = TypeVar("Key", bound=Hashable)

_ROUNDING_IN_EPS = 16
"""A sum of products is taken to be off by so many `eps` of the size of its addends."""
_TRUSTED_ROUNDINGS = 256
"""A squared norm is trusted if it is at least so many times that error."""


def squared_norms(term: Term) -> Tensor:
    """Return the squared norm of each client's gradient, of shape `[clients]`."""
    match term:
        case Dense() | Patches():
            return _of_tensor(term.dense())
        case LowRank():
            return _of_low_rank(term)
        case Rows():
            _, rows = without_repeats(term.ids, term.rows)
            return _of_tensor(rows)
        case Tied():
            return _of_tied(term)


class SquaredNorms(Generic[Key]):
    """Gathers the `squared_norms` of several terms, with one kernel for each dense one."""

    def __init__(self) -> None:
        self._roots: dict[Key, Tensor] = {}
        self._squares: dict[Key, Tensor] = {}

    def add(self, key: Key, term: Term) -> None:
        """Measure a term, and keep nothing else of it."""
        if isinstance(term, Dense) and not _has_graph(term.grad):
            self._roots[key] = torch.linalg.vector_norm(_as_vectors(term.grad), dim=1)
        else:
            self.add_known(key, squared_norms(term))

    def add_known(self, key: Key, squares: Tensor) -> None:
        """Add squared norms that have been computed elsewhere."""
        self._squares[key] = squares

    @property
    def keys(self) -> list[Key]:
        """The keys of the terms, in the order of the rows of `matrix`."""
        return [*self._roots, *self._squares]

    def matrix(self) -> Tensor:
        """Return the squared norms of at least one term, of shape `[terms, clients]`."""
        rows = [squares[None] for squares in self._squares.values()]
        if self._roots:
            rows.insert(0, torch.stack(list(self._roots.values())).square())
        return rows[0] if len(rows) == 1 else torch.cat(rows)


def _as_vectors(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], tensor.shape[1:].numel())


def _has_graph(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and functorch.needs_grad(tensor)


def _of_tensor(tensor: Tensor) -> Tensor:
    vectors = _as_vectors(tensor)
    if _has_graph(vectors):
        # The second derivative of a norm is NaN at zero, though that of its square is not.
        return (vectors * vectors.conj()).real.sum(1)
    return torch.linalg.vector_norm(vectors, dim=1).square()


def _of_low_rank(term: LowRank) -> Tensor:
    if term.right.shape[1] == 1:
        return _of_tensor(term.left) * _of_tensor(term.right)
    # |L R|^2 = <L'L, R R'>.
    products = (term.left.mT @ term.left) * (term.right @ term.right.mT)
    size = products.diagonal(dim1=1, dim2=2).sum(1)
    return _correct_cancellation(term, products.sum((1, 2)), size)


def _of_tied(term: Tied) -> Tensor:
    left_rows = term.linear.left.mT
    ids = term.lookup.ids[:, None].expand(-1, left_rows.shape[1], -1)
    # The two parts meet only in the rows of the table that were looked up.
    products = left_rows.gather(2, ids) * (term.linear.right @ term.lookup.rows.mT)
    size = squared_norms(term.linear) + squared_norms(term.lookup)
    return _correct_cancellation(term, size + 2 * products.sum((1, 2)), size)


def _correct_cancellation(term: Term, squares: Tensor, size: Tensor) -> Tensor:
    """Repair the `squares` of which only rounding is left, because the rows nearly cancel.

    Args:
        size: For each client, the size of the numbers that were added up to its square.
    """
    squares = squares.clamp(min=0)
    rounding = _ROUNDING_IN_EPS * torch.finfo(size.dtype).eps * size.detach()
    is_doubtful = squares < _TRUSTED_ROUNDINGS * rounding
    # A trial must give what the trace after it will give.
    is_plain_call = call_context.is_eager() and not call_context.is_trying()
    if not (size.is_cpu and is_plain_call):
        # Reading the flags would wait for the device. With a bound from above, clipping holds.
        return squares + rounding * is_doubtful

    for client in is_doubtful.nonzero()[:, 0].tolist():
        exact = _of_tensor(structure.select(term, client, client + 1).dense())
        squares = squares.slice_scatter(exact, dim=0, start=client, end=client + 1)
    return squares
