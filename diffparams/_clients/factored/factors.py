"""The terms that stay factored. A use of a weight sees `T` rows of a client's data."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._clients import terms
from diffparams._clients.hashing import Hashes
from diffparams._clients.terms import Dense, T, Term
from diffparams._ops.uses import Convolution
from diffparams._utils import scope
from diffparams._utils.numerics import without_repeats

_WORTH_A_CALL = 2**21
"""From so many multiplications, a client's own call costs less than regrouping its activations."""
_FORMED = 2**20
"""Where a feature needs the gradients, about so many numbers exist at a time."""
_PASS, _TRANSFORM = 16, 3
"""To write and read an entry costs about as much as so many multiplications in a product; and to
transform one, as much as so many entries of a dense sketch."""


class Outer(NamedTuple):
    """`left.mT @ right`, from `[clients, T, a]` and `[clients, T, b]`: a linear map's term."""

    left: Tensor
    right: Tensor

    def dense(self) -> Tensor:
        if self.left.shape[1] == 1 and not self.left.is_cpu:
            # CUDA's `bmm` has 32-bit offsets for an inner size of 1.
            return self.left.mT * self.right
        return torch.bmm(self.left.mT, self.right)

    def add_to(self, out: Tensor, factor: float = 1, *, keep: bool = True) -> None:
        if out.is_mps and not keep:
            # Before torch 2.14, MPS reads `out` even where `beta` is 0.
            out.zero_()
        out.baddbmm_(self.left.mT, self.right, beta=int(keep), alpha=factor)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self._summed(weights).dense()[0]

    def add_sum_to(self, out: Tensor, weights: Tensor) -> None:
        self._summed(weights).add_to(out[None])

    def _summed(self, weights: Tensor) -> Term:
        return _summed(self, weights, int(self.left.shape[2] >= self.right.shape[2]))

    def squared_norms(self) -> Tensor:
        left, right = self
        if left.shape[1] == 1:
            return Dense(left).squared_norms() * Dense(right).squared_norms()
        # |L'R|^2 = <LL', RR'>, of which only rounding is left where the rows nearly cancel.
        products = (left @ left.mT) * (right @ right.mT)
        return _refined(self, products.sum((1, 2)), products.diagonal(0, 1, 2).sum(1))

    def is_small(self, like: Tensor) -> bool:
        return _bytes(*self) < like.nbytes

    @property
    def entries(self) -> int:
        """Of one client's gradient."""
        return self.left.shape[2] * self.right.shape[2]

    def _serves(self, queries: int) -> bool:
        """Whether a product of the factors for each query beats forming the gradients once."""
        rows = self.left.shape[1]
        return queries * rows <= queries + rows + _PASS

    def dots(self, queries: Tensor) -> Tensor:
        if not self._serves(len(queries)):
            return torch.cat([part.dots(queries) for _, part in formed(self)])
        narrow, wide = self
        if narrow.shape[2] > wide.shape[2]:
            narrow, wide, queries = wide, narrow, queries.mT
        found = []
        for some in queries.split(max(1, 4 * _FORMED // narrow.numel())):
            mapped = (wide @ some.flatten(0, 1).T).unflatten(2, some.shape[:2])
            found.append((mapped * narrow[:, :, None]).sum((1, 3)))
        return torch.cat(found, 1)

    def combined(self, weights: Tensor) -> Tensor:
        if not self._serves(weights.shape[1]):
            return _total(part.combined(weights[at]) for at, part in formed(self))
        narrow, wide = self
        if narrow.shape[2] > wide.shape[2]:
            return Outer(wide, narrow).combined(weights).mT
        found = []
        for some in weights.to(wide.dtype).split(max(1, 4 * _FORMED // narrow.numel()), 1):
            scaled = (some[:, None, :, None] * narrow[:, :, None]).flatten(0, 1)
            found.append((scaled.flatten(1).T @ wide.flatten(0, 1)).unflatten(0, scaled.shape[1:]))
        return torch.cat(found)

    def weighted_squares(self, weights: Tensor) -> Tensor:
        if self.left.shape[1] == 1:
            return Outer(self.left.square(), self.right.square()).weighted_sum(weights)
        return _total(part.weighted_squares(weights[at]) for at, part in formed(self))

    def sketched(self, hashes: Hashes) -> Tensor:
        rows, size = self.left.shape[1], hashes.size
        # Inductor takes no complex numbers.
        if _TRANSFORM * rows * size > self.entries or scope.tracing():
            signed = Outer(self.left * hashes.rows.signs, self.right * hashes.columns.signs)
            return torch.cat([_sketched(part, hashes) for _, part in _bands(signed, 8 * size)])
        found = []
        for _, part in _bands(self, rows * size):
            pairs = zip(hashes[:2], part, strict=True)
            left, right = (torch.fft.rfft(axis.hashed(side, size)) for axis, side in pairs)
            found.append(torch.fft.irfft((left * right).sum(1), size))
        return torch.cat(found)


class Rows(NamedTuple):
    """`right[c, t]` added to row `left[c, t]` of a table with `height` rows: a lookup's term."""

    left: Tensor
    right: Tensor
    height: int

    def dense(self) -> Tensor:
        count, _, width = self.right.shape
        starts = torch.arange(count, device=self.left.device)[:, None] * self.height
        places, rows = (self.left + starts).reshape(-1), self.right.reshape(-1, width)
        zeros = rows.new_zeros(count * self.height, width)
        return zeros.index_add(0, places, rows).view(count, self.height, width)

    def add_to(self, out: Tensor, factor: float = 1, *, keep: bool = True) -> None:
        places = self.left[..., None].expand_as(self.right)
        (out if keep else out.zero_()).scatter_add_(1, places, self.right * factor)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return _summed(self, weights, 1).dense()[0]

    def add_sum_to(self, out: Tensor, weights: Tensor) -> None:
        _summed(self, weights, 1).add_to(out[None])

    def squared_norms(self) -> Tensor:
        return Dense(without_repeats(self.left, self.right)[1]).squared_norms()

    def is_small(self, like: Tensor) -> bool:
        return _bytes(self.left, self.right) < like.nbytes

    def dots(self, queries: Tensor) -> Tensor:
        blocks = queries.split(max(1, 4 * _FORMED // self.right.numel()))
        return torch.cat([(some[:, self.left] * self.right).sum((2, 3)) for some in blocks]).T

    def combined(self, weights: Tensor) -> Tensor:
        return torch.stack([self.weighted_sum(column) for column in weights.unbind(1)])

    def weighted_squares(self, weights: Tensor) -> Tensor:
        ids, rows = without_repeats(self.left, self.right)
        return Rows(ids, rows.square(), self.height).weighted_sum(weights)

    def sketched(self, hashes: Hashes) -> Tensor:
        return hashes.of_rows(self.right, self.left)


class Tied(NamedTuple):
    """An `Outer` plus `Rows`: the term of a table that is also a linear map, as a tied head is."""

    left: Tensor
    right: Tensor
    ids: Tensor
    rows: Tensor

    @property
    def parts(self) -> tuple[Outer, Rows]:
        return Outer(self.left, self.right), Rows(self.ids, self.rows, self.left.shape[2])

    @property
    def entries(self) -> int:
        return self.parts[0].entries

    def dense(self) -> Tensor:
        places = self.ids[..., None].expand_as(self.rows)
        add = Tensor.scatter_add_ if scope.is_eager() else Tensor.scatter_add
        return add(self.parts[0].dense(), 1, places, self.rows)

    def add_to(self, out: Tensor, factor: float = 1, *, keep: bool = True) -> None:
        outer, rows = self.parts
        outer.add_to(out, factor, keep=keep)
        rows.add_to(out, factor)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        scale = weights.to(self.rows.dtype)[:, None, None]
        scaled = self._replace(right=self.right * scale, rows=self.rows * scale)
        return merged(scaled, 0, 1, len(weights)).dense()[0]

    def add_sum_to(self, out: Tensor, weights: Tensor) -> None:
        for part in self.parts:
            part.add_sum_to(out, weights)

    def squared_norms(self) -> Tensor:
        # The linear map's gradient, in the rows that were looked up.
        met = self.left.gather(2, self.ids[:, None].expand(-1, self.left.shape[1], -1))
        cross = (met * (self.right @ self.rows.mT)).sum((1, 2))
        apart = _total(part.squared_norms() for part in self.parts)
        return _refined(self, apart + 2 * cross, apart)

    def is_small(self, like: Tensor) -> bool:
        return _bytes(*self) < like.nbytes

    def dots(self, queries: Tensor) -> Tensor:
        return _total(part.dots(queries) for part in self.parts)

    def combined(self, weights: Tensor) -> Tensor:
        return _total(part.combined(weights) for part in self.parts)

    def weighted_squares(self, weights: Tensor) -> Tensor:
        return _total(part.weighted_squares(weights[at]) for at, part in formed(self))

    def sketched(self, hashes: Hashes) -> Tensor:
        return _total(part.sketched(hashes) for part in self.parts)


class Patches(NamedTuple):
    """A convolution's term, from its input and its output's gradient, both `[clients, T, ...]`."""

    input: Tensor
    grad: Tensor
    op: Convolution
    shape: tuple[int, ...]

    def dense(self) -> Tensor:
        count = len(self.input)
        work = math.prod(self.grad.shape[1:]) * math.prod(self.shape[1:])
        if self.input.is_cpu and scope.is_eager() and (count == 1 or work >= _WORTH_A_CALL):
            pairs = zip(self.input, self.grad, strict=True)
            return torch.stack([self._of_groups(input, grad, 1) for input, grad in pairs])
        # Each client becomes a group of channels.
        found = self._of_groups(_as_groups(self.input), _as_groups(self.grad), count)
        return found.unflatten(0, (count, -1))

    def _of_groups(self, input: Tensor, grad: Tensor, count: int) -> Tensor:
        like = grad.new_empty(count * self.shape[0], *self.shape[1:])
        if input.is_cpu and input.ndim == 4:
            # The weight's layout decides that of the others.
            like = like.view(len(like), *like.shape[2:], like.shape[1]).movedim(-1, 1)
        op, wanted = self.op._replace(groups=count * self.op.groups), (False, True, False)
        return torch.ops.aten.convolution_backward(grad, input, like, None, *op, wanted)[1]

    def add_to(self, out: Tensor, factor: float = 1, *, keep: bool = True) -> None:
        Dense(self.dense()).add_to(out, factor, keep=keep)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return _summed(self, weights, 1).dense()[0]

    def add_sum_to(self, out: Tensor, weights: Tensor) -> None:
        out.add_(self.weighted_sum(weights))

    def squared_norms(self) -> Tensor:
        return Dense(self.dense()).squared_norms()

    def is_small(self, like: Tensor) -> bool:
        return False


def _as_groups(tensor: Tensor) -> Tensor:
    """`[clients, T, channels, ...]` as `[T, clients * channels, ...]`, with the channels last."""
    return channels_last(tensor.movedim((0, 2), (-2, -1)).flatten(-2).movedim(-1, 1))


def channels_last(tensor: Tensor) -> Tensor:
    """With strides that say so even for one channel, and by ops that `vmap` takes."""
    moved = tensor.movedim(1, -1)
    return moved.contiguous().view(-1).view(moved.shape).movedim(-1, 1)


def _bytes(*tensors: Tensor) -> int:
    return sum(math.prod(t.shape[1:]) * t.element_size() for t in tensors)


def _refined(term: Term, squares: Tensor, size: Tensor) -> Tensor:
    """Squared norms that are sums of numbers of this `size`, and may be all rounding."""
    squares, rounding = squares.clamp(min=0), 16 * torch.finfo(size.dtype).eps * size.detach()
    doubtful = squares < 256 * rounding
    if not (size.is_cpu and scope.is_eager()):
        # Without waiting to see which: a bound from above, so that clipping still holds.
        return squares + rounding * doubtful
    for client in doubtful.nonzero()[:, 0].tolist():
        exact = Dense(terms.some(term, client, client + 1).dense()).squared_norms()
        squares = squares.slice_scatter(exact, 0, client, client + 1)
    return squares


def _bands(term: T, each: int) -> Iterator[tuple[slice, T]]:
    """A few clients at a time, for `each` of whom so many numbers are about to be made."""
    first = next(iter(term))
    step = max(1, _FORMED * (1 if first.is_cpu and not scope.tracing() else 64) // each)
    for start in range(0, len(first), step):
        yield slice(start, start + step), terms.some(term, start, start + step)


def formed(term: Outer | Tied) -> Iterator[tuple[slice, Dense]]:
    """The gradients of a few clients at a time."""
    return ((at, Dense(part.dense())) for at, part in _bands(term, term.entries))


def _sketched(signed: Outer, hashes: Hashes) -> Tensor:
    """By forming a few rows of the gradients at a time."""
    left, right = signed
    some = ((Outer(left[..., band], right), band) for band in hashes.bands(len(left)))
    return _total(hashes.of_rows(part.dense(), band, signed=True) for part, band in some)


def _total(tensors: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, tensors)


def _summed(term: Any, weights: Tensor, field: int) -> Term:
    """The weighted sum, as one client's term. The weights go into the tensor in that `field`."""
    old = term[field]
    scaled = old * weights.view(-1, *[1] * (old.ndim - 1)).to(old.dtype)
    return merged(term._replace(**{term._fields[field]: scaled}), 0, 1, len(weights))


def merged(term: Term, start: int, count: int, each: int) -> Term:
    """From client `start` on, `count` sums of `each` consecutive clients."""
    term = terms.some(term, start, start + count * each)
    if isinstance(term, Dense):
        return Dense(term.grad.unflatten(0, (count, each)).sum(1))
    return terms.apply(lambda tensor: tensor.reshape(count, -1, *tensor.shape[2:]), term)
