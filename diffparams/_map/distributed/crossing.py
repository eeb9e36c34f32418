"""The two differentiable collectives. Each is the other's backward pass, so any order works.

A tensor is either replicated, with its whole gradient on every rank, or a rank's own.
`spread` hands replicated tensors to a rank's own work, and adds up their gradients.
`combine` makes replicated tensors of the ranks' own, and hands each rank its part of the gradient.

A token leads from `spread` to `combine`. Through it, a backward pass meets both on every rank,
whatever the rank's own graph is, and also if it has none.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._map.distributed.collectives import Ranks
from diffparams._map.distributed.meeting import Meeting
from diffparams._torch import engine
from diffparams._utils.numerics import as_real

_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


@dataclasses.dataclass
class Link:
    """One call, as its backward passes know it."""

    ranks: Ranks
    number: int = 0
    """The same on every rank, to tell the passes of two calls apart."""

    def meeting(self, end: str) -> Meeting:
        call = f"{self.ranks.verb}, call {self.number}"
        return Meeting(self.ranks, f"the backward pass through the {end} of {call}")


class Parts(NamedTuple):
    """What a rank brings to `combine`."""

    shared: Sequence[Tensor]
    """To be added up over the ranks."""
    local: Sequence[Tensor] = ()
    """Results that stay here, but whose gradients lead to a `spread`."""
    tokens: Sequence[Tensor] = ()
    anchors: Sequence[Tensor] = ()
    """Own inputs: asking for their gradient must reach `combine`, even if they are unused."""


def bits(flags: Iterable[bool]) -> str:
    """Flags in a form that is short in a message."""
    return f"{sum(flag << index for index, flag in enumerate(flags)):x}"


def on_any(messages: Iterable[str], count: int) -> list[bool]:
    """For each of `count` flags, whether it is set in the `bits` of any rank."""
    union = 0
    for message in messages:
        union |= int(message, 16)
    return [bool(union >> index & 1) for index in range(count)]


def spread(link: Link, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """A token, and the same values for this rank to work on. No tensor travels yet."""
    token, *own = _Spread.apply(link, *tensors)
    return token, own


def combine(link: Link, parts: Parts, live: Sequence[bool]) -> tuple[list[Tensor], list[Tensor]]:
    """The sums of `parts.shared`, of which the `live` ones have a graph; and `parts.local`."""
    tokens = parts.tokens or [torch.zeros((), device=link.ranks.device, requires_grad=True)]
    groups = parts._replace(tokens=tokens)
    found = _Combine.apply(link, live, list(map(len, groups)), *(t for g in groups for t in g))
    return list(found[: len(live)]), list(found[len(live) :])


def is_combine(node: Any) -> bool:
    """Whether an autograd node is that of a `combine`."""
    return engine.custom_function_of(node) is _Combine


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Link, *tensors: Tensor) -> tuple[Tensor, ...]:
        token = torch.zeros((), device=link.ranks.device)
        ctx.link, ctx.zeros = link, [t.new_zeros(()).expand(t.shape) for t in tensors]
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        return token, *(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, later: Tensor | None, *grads: Tensor | None) -> tuple[Any, ...]:
        link, graph = ctx.link, torch.is_grad_enabled()
        with link.meeting("inputs") as meeting:
            meeting.facts = {"create_graph": str(graph), "the inputs' count": str(len(grads))}
            tokens = [*ctx.saved_tensors, later] if graph else []
            given = meeting.meet(bits(grad is not None for grad in grads))
        # What no rank has used keeps a `.grad` of None, as in one process.
        used = on_any(given, len(grads))
        rows = zip(grads, ctx.zeros, used, strict=True)
        own = [zeros if grad is None else grad.to_dense() for grad, zeros, flag in rows if flag]
        if graph and own:
            parts = Parts(own, tokens=[token for token in tokens if token is not None])
            totals = iter(combine(link, parts, [True] * len(own))[0])
        else:
            totals = iter(link.ranks.add_up(own))
        return None, *(next(totals) if flag else None for flag in used)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Link, live: Sequence[bool], sizes: list[int], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        rest = iter(tensors)
        parts = Parts(*(list(islice(rest, size)) for size in sizes))
        totals = link.ranks.add_up(parts.shared)
        ctx.link, ctx.shared, ctx.tokens = link, len(totals), len(parts.tokens)
        ctx.unused = [None if t.numel() else torch.zeros_like(t) for t in parts.anchors]
        ctx.mark_non_differentiable(*(t for t, on in zip(totals, live, strict=True) if not on))
        ctx.set_materialize_grads(False)
        return *totals, *(tensor.detach() for tensor in parts.local)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Any, ...]:
        grads: list[Any] = list(given)
        graph = torch.is_grad_enabled()
        live = [i for i, g in enumerate(grads) if graph and g is not None and g.requires_grad]
        shared = [index for index in live if index < ctx.shared]
        with ctx.link.meeting("results") as meeting:
            meeting.facts = {"the list of differentiable gradients": str(shared)}
            sketches = meeting.meet(_sketch(given[: ctx.shared]))
        _check_alike(sketches, ctx.link.ranks)
        ends = [grads[index] for index in live if index >= ctx.shared]
        if shared:
            start, own = spread(ctx.link, [grads[index] for index in shared])
            ends.append(start)
            for index, grad in zip(shared, own, strict=True):
                grads[index] = grad
        token = _Token.apply(ctx.link.ranks.device, *ends) if ends else None
        return None, None, None, *grads, *[token] * ctx.tokens, *ctx.unused


class _Token(torch.autograd.Function):
    """A zero, from which a backward pass goes on to some tensors without giving them anything."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, *tensors: Tensor) -> Tensor:
        return torch.zeros((), device=device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


@torch.no_grad()
def _sketch(grads: Sequence[Tensor | None]) -> list[float]:
    """The gradients' precision, their norm, and their products with two fixed waves."""
    eps, rows = 0.0, []
    for index, grad in enumerate(grads):
        if grad is not None:
            eps = max(eps, torch.finfo(grad.dtype).eps)
            real = as_real(grad)
            # MPS has no float64.
            flat, start = real.to_dense().flatten(), index * 1009
            flat = (flat.cpu() if flat.is_mps else flat).double()
            places = torch.arange(start, start + len(flat), dtype=flat.dtype, device=flat.device)
            angles = places * _GOLDEN_ANGLE
            rows.append(torch.stack([flat @ flat, flat @ angles.cos(), flat @ angles.sin()]))
    if not rows:
        return [0.0] * 4
    square, *products = torch.stack([row.to(rows[0].device) for row in rows]).sum(0).tolist()
    return [eps, math.sqrt(square), *products]


def _check_alike(sketches: list[list[float]], ranks: Ranks) -> None:
    """Up to rounding, which some GPU kernels do differently each time."""
    first = sketches[0]
    for rank, other in zip(ranks.names, sketches, strict=True):
        if math.isfinite(first[1]) and math.isfinite(other[1]):
            slack = max(first[0], other[0]) ** (2 / 3) * max(first[1], other[1])
            alike = all(abs(a - b) <= slack for a, b in zip(first[1:], other[1:], strict=True))
        else:
            alike = math.isfinite(first[1]) == math.isfinite(other[1])
        if not alike:
            raise RuntimeError(
                f"rank {ranks.names[0]} and rank {rank} differentiate different functions of the "
                f"global results of {ranks.verb}, so each would get a wrong gradient. Compute the "
                "same outer loss on every rank. To score a model on each rank's own data, use "
                "the global losses of maml(..., steps=0, group=group)."
            )
