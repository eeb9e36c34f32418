"""Take terms apart, and regroup their clients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from torch import Tensor

from diffparams._ops.low_rank import LowRank
from diffparams._ops.terms.kinds import Dense, Patches, Rows, Term, Tied
from diffparams._utils import call_context, numerics

AnyTerm = TypeVar("AnyTerm", bound=Term)

BLOCK_ENTRIES = 2**20
"""Where a result needs large temporaries, a CPU makes about so many numbers at a time."""
_CPU_BLOCKS_PER_LAUNCH = 64
"""A block is so many times as large on an accelerator or in a trace, where each op costs more."""


def tensors(term: Term) -> list[Tensor]:
    """Return the tensors of `term`, in the order in which `map_tensors` visits them."""
    match term:
        case Dense():
            return [term.grad]
        case LowRank():
            return [term.left, term.right]
        case Rows():
            return [term.ids, term.rows]
        case Tied():
            return tensors(term.linear) + tensors(term.lookup)
        case Patches():
            return [term.input, term.grad]


def map_tensors(fn: Callable[[Tensor], Tensor], term: AnyTerm) -> AnyTerm:
    """Return a term of the same kind, with `fn` applied to each of its tensors."""
    return cast(AnyTerm, _map_tensors(fn, term))


def _map_tensors(fn: Callable[[Tensor], Tensor], term: Term) -> Term:
    match term:
        case Dense():
            return Dense(fn(term.grad))
        case LowRank():
            return LowRank(left=fn(term.left), right=fn(term.right))
        case Rows():
            return Rows(ids=fn(term.ids), rows=fn(term.rows), height=term.height)
        case Tied():
            return Tied(linear=map_tensors(fn, term.linear), lookup=map_tensors(fn, term.lookup))
        case Patches():
            return term._replace(input=fn(term.input), grad=fn(term.grad))


def client_count(term: Term) -> int:
    """Return the number of clients whose gradients `term` holds."""
    return tensors(term)[0].shape[0]


def select(term: AnyTerm, start: int, stop: int) -> AnyTerm:
    """Return the term of the clients from `start` up to `stop`."""
    return map_tensors(lambda tensor: tensor[start:stop], term)


def widen(term: AnyTerm) -> AnyTerm:
    """Return `term` in at least single precision, which squares and long sums need."""
    return map_tensors(numerics.widen_if_floating, term)


def merge_clients(term: Term, *, count: int, size: int) -> Term:
    """Turn a term of `count * size` clients into one of `count`, by adding `size` at a time.

    Factors need no arithmetic for it: the rows of several clients become the rows of one.
    """

    def join_rows(tensor: Tensor) -> Tensor:
        return tensor.reshape(count, -1, *tensor.shape[2:])

    def join_factors(factors: LowRank) -> LowRank:
        return LowRank(left=join_rows(factors.left.mT).mT, right=join_rows(factors.right))

    match term:
        case Dense():
            return Dense(term.grad.unflatten(0, (count, size)).sum(1))
        case LowRank():
            return join_factors(term)
        case Tied():
            return Tied(
                linear=join_factors(term.linear), lookup=map_tensors(join_rows, term.lookup)
            )
        case Rows() | Patches():
            return map_tensors(join_rows, term)


def block_entries(tensor: Tensor) -> int:
    """Return how many numbers a temporary that is made from `tensor` may have."""
    if call_context.is_tracing() or not tensor.is_cpu:
        return BLOCK_ENTRIES * _CPU_BLOCKS_PER_LAUNCH
    return BLOCK_ENTRIES


def in_blocks(term: AnyTerm, entries_per_client: int) -> Iterator[tuple[slice, AnyTerm]]:
    """Yield a few clients at a time, with their positions, to bound the size of temporaries.

    Args:
        entries_per_client: How many numbers the caller is about to make for each client.
    """
    step = max(1, block_entries(tensors(term)[0]) // entries_per_client)
    for start in range(0, client_count(term), step):
        yield slice(start, start + step), select(term, start, start + step)
