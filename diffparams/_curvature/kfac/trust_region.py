"""How far a step goes along the preconditioned gradient.

`max_kl` bounds the step as if the loss were a log-likelihood. The empirical Fisher of any other
loss is off by a factor that the optimiser cannot see: for a squared error, it grows with the square
of the errors. So with the empirical Fisher and a `max_kl`, the steps *adapt*. The loss is divided
by the size of its gradients, which leaves one unknown: the distance that the outputs have to go.
That is the *gain*. It grows while each new gradient agrees with the momentum, and shrinks while it
opposes it, and an opposing gradient also brakes the momentum.

Under the noise of mini-batches the agreement is near zero, so a step that suits the loss stays.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._curvature.kfac.blocks import BlockState

_GAIN_RATE = 0.3
"""In one step, the gain's logarithm changes by at most this."""
_LARGEST_GAIN = 1e12
"""The gain stays between this and its reciprocal."""


class Proposal(NamedTuple):
    """One block's part of a step. Matrices have the shape `[groups, outputs, inputs]`.

    Attributes:
        is_adaptive: Whether the block's steps adapt.
        momentum_buffer: The block's last direction, if it adapts and has taken a step.
    """

    block: BlockState
    grad: Tensor
    lr: float
    momentum: float
    max_kl: float | None
    is_adaptive: bool
    momentum_buffer: Tensor | None


class Decision(NamedTuple):
    """How far each block goes.

    Attributes:
        directions: For each proposal, what takes the place of its gradient in SGD with momentum.
        blocks: For each proposal, its block after the step.
        gain: The gain after the step.
        momentum_factor: What multiplies the adaptive blocks' momentum before the step.
    """

    directions: list[Tensor]
    blocks: list[BlockState]
    gain: Tensor
    momentum_factor: Tensor


class _Candidate(NamedTuple):
    """A proposal's natural gradient `F^-1 grad`, and inner products in the metric of `F`.

    Attributes:
        square: The natural gradient with itself.
        momentum_dot: The natural gradient with the momentum.
    """

    proposal: Proposal
    natural: Tensor
    square: Tensor
    momentum_dot: Tensor


def decide(proposals: Sequence[Proposal], gain: Tensor) -> Decision:
    """Precondition the gradients of `proposals`, and scale them to the trust region."""
    candidates = [_candidate(proposal) for proposal in proposals]
    kl = _total([candidate.proposal.lr**2 * candidate.square for candidate in candidates]).abs()
    new_gain, momentum_factor = _adapt_gain(candidates, gain.to(kl))

    directions = []
    blocks = []
    for candidate in candidates:
        proposal = candidate.proposal
        block = proposal.block
        length = torch.ones_like(candidate.square)
        if proposal.max_kl is not None:
            length = (proposal.max_kl / kl).sqrt().clamp(max=1).to(length)
        if proposal.is_adaptive:
            length = length * new_gain.to(length)
            kept = proposal.momentum * momentum_factor.to(length)
            block = block._replace(momentum_square=_momentum_square(candidate, kept, length))
            length = length * block.grad_scale.to(length)
        directions.append(length * candidate.natural)
        blocks.append(block)
    return Decision(
        directions=directions, blocks=blocks, gain=new_gain, momentum_factor=momentum_factor
    )


def _candidate(proposal: Proposal) -> _Candidate:
    natural = proposal.block.precondition(proposal.grad)
    square = (natural * proposal.grad).sum()
    momentum_dot = torch.zeros_like(square)
    if proposal.momentum_buffer is not None:
        normalised = proposal.grad.to(square.dtype) / proposal.block.grad_scale.to(square)
        momentum_dot = (normalised * proposal.momentum_buffer).sum()
    return _Candidate(proposal=proposal, natural=natural, square=square, momentum_dot=momentum_dot)


def _adapt_gain(candidates: list[_Candidate], gain: Tensor) -> tuple[Tensor, Tensor]:
    """Return the new gain, and the factor for the momentum."""
    adaptive = [candidate for candidate in candidates if candidate.proposal.is_adaptive]
    if not adaptive:
        return gain, torch.ones_like(gain)

    momentum_dot = _total([candidate.momentum_dot for candidate in adaptive])
    grad_norm = _total([candidate.square for candidate in adaptive]).sqrt()
    momentum_norm = _total(
        [candidate.proposal.block.momentum_square for candidate in adaptive]
    ).sqrt()
    norms = grad_norm * momentum_norm.to(grad_norm)
    agreement = torch.where(norms > 0, momentum_dot / norms, 0).clamp(-1, 1).to(gain)

    speed = max(_gain_speed(candidate.proposal) for candidate in adaptive)
    new_gain = gain * (_GAIN_RATE * speed * agreement).exp()
    new_gain = new_gain.clamp(1 / _LARGEST_GAIN, _LARGEST_GAIN)
    brake = 1 + agreement.clamp(max=0)
    return new_gain, brake * new_gain / gain


def _gain_speed(proposal: Proposal) -> float:
    """Return how much of the trust region `lr` lets a natural gradient of length 1 use.

    The gain changes that much more slowly, so that it does not undo a warm-up or a decay of `lr`.
    """
    assert proposal.max_kl is not None
    return min(1.0, proposal.lr / math.sqrt(proposal.max_kl))


def _momentum_square(candidate: _Candidate, kept: Tensor, length: Tensor) -> Tensor:
    """Return the squared length of `kept * momentum + length * natural`."""
    previous = candidate.proposal.block.momentum_square.to(kept)
    square = (
        kept**2 * previous
        + 2 * kept * length * candidate.momentum_dot
        + length**2 * candidate.square
    )
    # The metric has moved since the last step, so the sum may come out a little below zero.
    return square.nan_to_num(nan=0, posinf=0).clamp(min=0)


def _total(scalars: Sequence[Tensor]) -> Tensor:
    """Add up scalars that may lie on several devices."""
    return torch.stack([scalar.to(scalars[0]) for scalar in scalars]).sum()
