"""Add terms up: the addends of one parameter, or the clients of one term."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from diffparams._ops.low_rank import LowRank
from diffparams._ops.terms import structure
from diffparams._ops.terms.kinds import Compact, Dense, Patches, Rows, Term, Terms, Tied
from diffparams._utils import call_context


def dense(addends: Terms, template: Tensor, count: int) -> Tensor:
    """Return the sum of `addends` for `count` clients, of shape `[count, *template.shape]`."""
    if not addends:
        return template.new_zeros(count, *template.shape)
    total = addends[0].dense()
    for term in addends[1:]:
        total = total + term.dense()
    return total


def compact(addends: Terms, template: Tensor, count: int) -> list[Compact]:
    """Return the sum of `addends` as at most one term, which has factors if those are smaller."""
    if not addends:
        return []
    if len(addends) == 1:
        (term,) = addends
        if isinstance(term, LowRank | Rows | Tied) and _bytes_per_client(term) < template.nbytes:
            return [term]
    return [Dense(dense(addends, template, count))]


def _bytes_per_client(term: Term) -> int:
    tensors = structure.tensors(term)
    return sum(math.prod(tensor.shape[1:]) * tensor.element_size() for tensor in tensors)


def add_to(term: Term, out: Tensor, alpha: float = 1) -> None:
    """Add `alpha * term.dense()` to `out` in place. Factors are added without being formed."""
    match term:
        case Dense() | Patches():
            out.add_(term.dense(), alpha=alpha)
        case LowRank():
            out.baddbmm_(term.left, term.right, alpha=alpha)
        case Rows():
            places = term.ids[..., None].expand_as(term.rows)
            out.scatter_add_(1, places, term.rows * alpha)
        case Tied():
            add_to(term.linear, out, alpha)
            add_to(term.lookup, out, alpha)


def write_to(addends: Terms, out: Tensor) -> None:
    """Overwrite `out`, of shape `[clients, *shape]`, with the sum of `addends`."""
    if not addends:
        out.zero_()
        return
    _overwrite(addends[0], out)
    for term in addends[1:]:
        add_to(term, out)


def _overwrite(term: Term, out: Tensor) -> None:
    match term:
        case Dense() | Patches():
            out.copy_(term.dense())
        case LowRank():
            if out.is_mps:
                # Before torch 2.14, MPS reads `out` even where `beta` is 0.
                out.zero_()
            out.baddbmm_(term.left, term.right, beta=0)
        case Rows():
            add_to(term, out.zero_())
        case Tied():
            _overwrite(term.linear, out)
            add_to(term.lookup, out)


def weighted_sum(term: Term, weights: Tensor) -> Tensor:
    """Return the sum of the clients' gradients, each times its entry of `weights`."""
    if isinstance(term, Dense):
        grads = term.grad.reshape(weights.shape[0], term.grad.shape[1:].numel())
        return (weights.to(grads.dtype) @ grads).view(term.grad.shape[1:])
    return _as_one_client(term, weights).dense()[0]


def accumulate(total: Tensor | None, term: Term, weights: Tensor) -> Tensor:
    """Return `total + weighted_sum(term, weights)`. With no graph, `total` itself is updated."""
    if total is None:
        return weighted_sum(term, weights)
    if torch.is_grad_enabled() or not call_context.is_eager():
        return total + weighted_sum(term, weights)

    if not isinstance(term, Dense):
        add_to(_as_one_client(term, weights), total[None])
    elif weights.shape == (1,):
        total.addcmul_(term.grad[0], weights[0])
    else:
        total.add_(weighted_sum(term, weights))
    return total


def _as_one_client(term: LowRank | Rows | Tied | Patches, weights: Tensor) -> Term:
    """Return the weighted sum over the clients, as a term of one client with all their rows."""
    scaled: Term
    match term:
        case LowRank():
            scaled = _scale_factors(term, weights)
        case Rows():
            scaled = term._replace(rows=_scale(term.rows, weights))
        case Tied():
            lookup = term.lookup._replace(rows=_scale(term.lookup.rows, weights))
            scaled = Tied(linear=_scale_factors(term.linear, weights), lookup=lookup)
        case Patches():
            scaled = term._replace(grad=_scale(term.grad, weights))
    return structure.merge_clients(scaled, count=1, size=weights.shape[0])


def _scale_factors(term: LowRank, weights: Tensor) -> LowRank:
    """Multiply each client's gradient by its weight, through the smaller of the two factors."""
    if term.left.shape[1] < term.right.shape[2]:
        # Scaled as rows, so that the clients then merge without a copy.
        return LowRank(left=_scale(term.left.mT, weights).mT, right=term.right)
    return LowRank(left=term.left, right=_scale(term.right, weights))


def _scale(tensor: Tensor, weights: Tensor) -> Tensor:
    shape = [-1] + [1] * (tensor.ndim - 1)
    return tensor * weights.view(shape).to(tensor.dtype)
