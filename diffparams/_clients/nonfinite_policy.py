"""Apply the policy for clients that are not finite, and keep their NaNs out of the gradient.

Leaving a client out of a sum is not enough where a graph is kept. The backward pass multiplies the
zero that it sends to the client by the NaNs in its graph, and adds the product to every gradient.
So the other clients run again, without it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from diffparams._clients import finiteness
from diffparams._clients.gradient_rows import GradientRows
from diffparams._map import Chunk, Job
from diffparams._map.clients import Clients
from diffparams._model import trees
from diffparams._model.batches import rows
from diffparams._model.batches.rows import Part, Positions
from diffparams._model.gradient_terms import GradientTerms
from diffparams._torch import functorch
from diffparams._torch.engine import FunctionContext
from diffparams._utils import call_context
from diffparams._utils.numerics import is_differentiable, is_readable

Key = TypeVar("Key", bound=Hashable)

_CANNOT_DROP = (
    'nonfinite="drop" must see which clients are finite to keep their NaNs out of the gradient, '
    "and cannot inside vmap or compile(). Make the call outside, with its own compile=True, or "
    "under torch.no_grad()."
)


class Reduced(NamedTuple, Generic[Key]):
    """What running and adding up some clients leaves.

    Attributes:
        parts: For each chunk, its positions and a stacked record that has the field `finite`.
        totals: The totals of the `WeightedSum`.
    """

    parts: list[Part]
    totals: dict[Key, Tensor]


def reduce_finite(
    reduce: Callable[[Job], Reduced[Key]],
    job: Job,
    weights: Tensor | None,
    *,
    has_zero_weights: bool,
    drop_nonfinite: bool,
    what: str,
) -> Reduced[Key]:
    """Return `reduce(job)`, with no graph through a client that is left out; or raise.

    Args:
        has_zero_weights, drop_nonfinite: The policy of the `WeightedSum` that `reduce` uses.
        what: What errors call a client's result.
    """
    may_repeat = torch.is_grad_enabled() and (has_zero_weights or drop_nonfinite)
    if may_repeat:
        job = repeatable(job)

    reduced = reduce(job)
    left_out: set[int] = set()
    # With random layers, another client may fail in the next run.
    while reduced.parts:
        finite = rows.in_order([(at, part.finite) for at, part in reduced.parts], "result")
        if not drop_nonfinite:
            finiteness.check_finite(finite, weights, what)
        if not may_repeat:
            break
        if not is_readable(finite):
            if drop_nonfinite:
                raise RuntimeError(_CANNOT_DROP)
            break

        failed = {position for position, flag in enumerate(finite.tolist()) if not flag}
        if failed == left_out:
            break
        left_out = failed
        others = [position for position in range(len(finite)) if position not in left_out]
        # This frees the spoiled graph before the next one is made.
        reduced = Reduced(
            parts=_detach_rows(reduced.parts, left_out),
            totals={key: torch.zeros_like(total) for key, total in reduced.totals.items()},
        )
        if others:
            again = reduce(job._replace(subset=others))
            reduced = Reduced(parts=again.parts + reduced.parts, totals=again.totals)
            del again
    return reduced


def repeatable(job: Job) -> Job:
    """Return the job in a form of which a subset can run again."""
    if isinstance(job.batches, Clients) and job.batches.listed is None:
        return job._replace(batches=job.batches.held())
    return job


def can_isolate_failures() -> bool:
    """Return whether a backward pass may follow, and Python can see which clients are finite."""
    if not torch.is_grad_enabled() or call_context.is_tracing():
        return False
    levels = functorch.transforms()
    return levels.vmap == levels.jvp == 0


def with_failures_isolated(
    chunks: Iterable[Chunk], run_again: Callable[[Positions], Iterable[Chunk]]
) -> Iterator[Chunk]:
    """Yield rows of gradients whose graph gives NaN only if a client that has one is used.

    It is for a result that is summed later, so that it is not yet known who will be left out.

    Args:
        chunks: The rows of all clients, as `GradientRows` or `GradientTerms`.
        run_again: Returns such chunks for the clients at some positions.
    """
    parts: list[Part] = [(chunk.positions, chunk.rows) for chunk in chunks]
    failed_parts: list[Part] = []
    # With random layers, another client may fail in the next run.
    while True:
        finite = torch.cat([_has_finite_gradients(part) for _, part in parts])
        if not is_readable(finite):
            break
        positions = [position for at, _ in parts for position in at]
        others = sorted(itertools.compress(positions, finite.tolist()))
        if len(others) in (0, len(positions)):
            break
        failed_parts += _detach_rows(parts, set(positions).difference(others))
        # This frees the spoiled graph before the next one is made.
        parts.clear()
        parts = [(chunk.positions, chunk.rows) for chunk in run_again(others)]

    yield from itertools.starmap(Chunk, parts)
    if failed_parts:
        anchor = torch.stack([_losses(part).sum() for _, part in parts]).sum()
        link = functools.partial(_link_to, anchor)
        for at, part in failed_parts:
            yield Chunk(at, trees.map_tensors(link, part))


def _losses(part: GradientRows | GradientTerms) -> Tensor:
    return part.loss if isinstance(part, GradientTerms) else part.losses


def _has_finite_gradients(part: GradientRows | GradientTerms) -> Tensor:
    gradients = part.terms if isinstance(part, GradientTerms) else part.grads
    return finiteness.finite_rows(trees.tensors_in(gradients))


def _link_to(anchor: Tensor, tensor: Tensor) -> Tensor:
    if not is_differentiable(tensor):
        return tensor
    return _SpoilsIfUsed.apply(anchor, tensor)


class _SpoilsIfUsed(torch.autograd.Function):
    """Stands for a failed client's graph: sends NaN to `anchor` unless its own gradient is zero."""

    @staticmethod
    def forward(anchor: Tensor, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: FunctionContext, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        anchor, _ = inputs
        ctx.dtype = anchor.dtype

    @staticmethod
    def backward(ctx: FunctionContext, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where((grad != 0).any(), torch.nan, 0).to(ctx.dtype), None


def _detach_rows(parts: list[Part], chosen: set[int]) -> list[Part]:
    """Return the rows of the `chosen` clients, with no graph."""
    detached: list[Part] = []
    for positions, part in parts:
        places = [place for place, position in enumerate(positions) if position in chosen]
        if places:
            selected = trees.map_tensors(Tensor.detach, rows.select(part, places))
            detached.append(([positions[place] for place in places], selected))
    return detached
