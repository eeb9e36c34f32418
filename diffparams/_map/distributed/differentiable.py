"""The two differentiable collectives. Each is the other's backward pass, so any order works.

A tensor is either replicated, with its whole gradient on every rank, or local to one rank.
`to_local` hands replicated tensors to a rank's computation, and adds up their gradients.
`all_reduce` adds up local tensors into replicated ones, and hands each rank their gradient.

A token is a zero whose graph leads from an `all_reduce` back to a `to_local`. Through it, a
backward pass meets both on every rank, whatever the rank's graph is, and also if it has none.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from diffparams._map.distributed.collectives import Ranks
from diffparams._map.distributed.meeting import Meeting, pack_flags, set_on_any_rank
from diffparams._torch import engine
from diffparams._torch.engine import FunctionContext
from diffparams._utils.numerics import as_real

_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
_PHASE_PER_TENSOR = 1009


@dataclasses.dataclass
class CallId:
    """What the backward passes through a call know of it.

    Attributes:
        number: The same on every rank, so that the passes through two calls can be told apart.
    """

    ranks: Ranks
    number: int = 0

    def backward_meeting(self, through: str) -> Meeting:
        """Return the meeting of a backward pass `through` the call's "inputs" or "results"."""
        call = f"{self.ranks.verb}, call {self.number}"
        return Meeting(self.ranks, f"the backward pass through the {through} of {call}")


def to_local(call: CallId, replicated: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return a token, and the same values for this rank to compute with. No tensor travels."""
    token, *local = _ToLocal.apply(call, *replicated)
    return token, local


def all_reduce(
    call: CallId,
    summands: Sequence[Tensor],
    *,
    differentiable: Sequence[bool],
    tokens: Sequence[Tensor],
    local_results: Sequence[Tensor] = (),
    local_inputs: Sequence[Tensor] = (),
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the sums of `summands` over the ranks, and the `local_results` with a new graph.

    Args:
        differentiable: For each sum, whether it gets a graph.
        tokens: The tokens of the `to_local` calls that the computation started from.
        local_results: Results that stay on this rank. A backward pass from them must also meet
            the other ranks.
        local_inputs: Asking for their gradient must meet the other ranks, even if they are unused.
    """
    if not tokens:
        tokens = [torch.zeros((), device=call.ranks.device, requires_grad=True)]
    counts = _InputCounts(
        summands=len(summands), local_results=len(local_results), tokens=len(tokens)
    )
    outputs = _AllReduce.apply(
        call, differentiable, counts, *summands, *local_results, *tokens, *local_inputs
    )
    return list(outputs[: counts.summands]), list(outputs[counts.summands :])


def is_all_reduce(node: Node) -> bool:
    """Return whether an autograd node was made by `all_reduce`."""
    return engine.custom_function_of(node) is _AllReduce


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionContext, call: CallId, *replicated: Tensor) -> tuple[Tensor, ...]:
        token = torch.zeros((), device=call.ranks.device)
        ctx.call = call
        ctx.zeros = [tensor.new_zeros(()).expand(tensor.shape) for tensor in replicated]
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        return token, *(tensor.detach() for tensor in replicated)

    @staticmethod
    def backward(
        ctx: FunctionContext, token_grad: Tensor | None, *grads: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        create_graph = torch.is_grad_enabled()
        tokens = []
        with ctx.call.backward_meeting("inputs") as meeting:
            meeting.facts["create_graph"] = str(create_graph)
            meeting.facts["the inputs' count"] = str(len(grads))
            if create_graph:
                tokens.extend(ctx.saved_tensors)
            notes = meeting.meet(pack_flags(grad is not None for grad in grads))
        if token_grad is not None:
            tokens.append(token_grad)

        # A tensor that no rank has used keeps a `.grad` of None, as in one process.
        is_used = set_on_any_rank(notes, len(grads))
        summands = {}
        for index, grad in enumerate(grads):
            if grad is not None:
                summands[index] = grad.to_dense()
            elif is_used[index]:
                summands[index] = ctx.zeros[index]

        values = list(summands.values())
        if create_graph and values:
            differentiable = [True for _ in values]
            sums, _ = all_reduce(ctx.call, values, differentiable=differentiable, tokens=tokens)
        else:
            sums = ctx.call.ranks.all_reduce(values)
        by_index = dict(zip(summands, sums, strict=True))
        return None, *(by_index.get(index) for index in range(len(grads)))


class _InputCounts(NamedTuple):
    """The lengths of the groups of tensors that `_AllReduce` takes. The local inputs come last."""

    summands: int
    local_results: int
    tokens: int


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionContext,
        call: CallId,
        differentiable: Sequence[bool],
        counts: _InputCounts,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        outputs = counts.summands + counts.local_results
        sums = call.ranks.all_reduce(tensors[: counts.summands])
        local_results = tensors[counts.summands : outputs]
        local_inputs = tensors[outputs + counts.tokens :]

        ctx.call = call
        ctx.counts = counts
        ctx.input_grads = [_grad_of_unused(tensor) for tensor in local_inputs]
        constants = [total for total, flag in zip(sums, differentiable, strict=True) if not flag]
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        return *sums, *(tensor.detach() for tensor in local_results)

    @staticmethod
    def backward(ctx: FunctionContext, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = list(given)
        sum_count = ctx.counts.summands
        replicated = _with_graph(grads[:sum_count])
        with ctx.call.backward_meeting("results") as meeting:
            meeting.facts["the list of differentiable gradients"] = str(list(replicated))
            notes = meeting.meet(_summarise(grads[:sum_count]))
        _check_same_gradients([_GradSummary(*note) for note in notes], ctx.call.ranks)

        # The next derivative must meet the other ranks wherever these gradients lead.
        leads_to = list(_with_graph(grads[sum_count:]).values())
        if replicated:
            start, local = to_local(ctx.call, list(replicated.values()))
            leads_to.append(start)
            for index, grad in zip(replicated, local, strict=True):
                grads[index] = grad
        token_grad = None
        if leads_to:
            token_grad = _Token.apply(ctx.call.ranks.device, *leads_to)
        token_grads = [token_grad for _ in range(ctx.counts.tokens)]
        return None, None, None, *grads, *token_grads, *ctx.input_grads


class _Token(torch.autograd.Function):
    """A zero, from which a backward pass goes on to some tensors without giving them anything."""

    @staticmethod
    def forward(ctx: FunctionContext, device: torch.device, *tensors: Tensor) -> Tensor:
        return torch.zeros((), device=device)

    @staticmethod
    def backward(ctx: FunctionContext, grad: Tensor) -> tuple[None, ...]:
        return tuple(None for _ in ctx.needs_input_grad)


def _grad_of_unused(local_input: Tensor) -> Tensor | None:
    """Give the empty inputs of a rank without clients a gradient, so that it may ask for one."""
    if local_input.numel() == 0:
        return torch.zeros_like(local_input)
    return None


def _with_graph(grads: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """Return the gradients that can be differentiated again, by their indices."""
    if not torch.is_grad_enabled():
        return {}
    return {i: grad for i, grad in enumerate(grads) if grad is not None and grad.requires_grad}


class _GradSummary(NamedTuple):
    """The precision of some gradients, their norm, and their products with two fixed waves."""

    eps: float = 0.0
    norm: float = 0.0
    cosine: float = 0.0
    sine: float = 0.0


@torch.no_grad()
def _summarise(grads: Sequence[Tensor | None]) -> _GradSummary:
    eps = 0.0
    rows = []
    for index, grad in enumerate(grads):
        if grad is not None:
            eps = max(eps, torch.finfo(grad.dtype).eps)
            rows.append(_products(grad, phase=index * _PHASE_PER_TENSOR))
    if not rows:
        return _GradSummary()
    device = rows[0].device
    square, cosine, sine = torch.stack([row.to(device) for row in rows]).sum(0).tolist()
    return _GradSummary(eps=eps, norm=math.sqrt(square), cosine=cosine, sine=sine)


def _products(grad: Tensor, phase: int) -> Tensor:
    """Return the inner products of `grad` with itself, with a cosine and with a sine."""
    flat = as_real(grad).to_dense().flatten()
    if flat.is_mps:
        # MPS has no float64.
        flat = flat.cpu()
    flat = flat.double()
    places = torch.arange(phase, phase + len(flat), dtype=flat.dtype, device=flat.device)
    angles = places * _GOLDEN_ANGLE
    return torch.stack([flat @ flat, flat @ angles.cos(), flat @ angles.sin()])


def _check_same_gradients(summaries: list[_GradSummary], ranks: Ranks) -> None:
    for rank, summary in zip(ranks.names, summaries, strict=True):
        if not _match(summaries[0], summary):
            raise RuntimeError(
                f"rank {ranks.names[0]} and rank {rank} differentiate different functions of the "
                f"global results of {ranks.verb}, so each would get a wrong gradient. Compute the "
                "same outer loss on every rank. To score a model on each rank's own data, use "
                "the global losses of maml(..., steps=0, group=group)."
            )


def _match(first: _GradSummary, second: _GradSummary) -> bool:
    """Compare up to rounding, which some GPU kernels do differently each time."""
    if not (math.isfinite(first.norm) and math.isfinite(second.norm)):
        return math.isfinite(first.norm) == math.isfinite(second.norm)
    slack = max(first.eps, second.eps) ** (2 / 3) * max(first.norm, second.norm)
    return (
        abs(first.norm - second.norm) <= slack
        and abs(first.cosine - second.cosine) <= slack
        and abs(first.sine - second.sine) <= slack
    )
