"""Each block's running factors, and their damped inverses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._curvature.layout import KroneckerFactors, diagonal


class BlockState(NamedTuple):
    """What the optimiser keeps of a block. The names of its fields are keys of `state_dict()`.

    Attributes:
        inverses: The damped inverses of the factors, as those were `age` steps ago.
        damping: The option's value at that time.
        grad_scale: The `gradient_scale` at that time; or 1 if the block's steps do not adapt.
        momentum_square: The squared length of the block's momentum, in the metric of its factors.
    """

    factors: KroneckerFactors
    inverses: KroneckerFactors
    damping: float
    age: int
    grad_scale: Tensor
    momentum_square: Tensor

    def precondition(self, grad: Tensor) -> Tensor:
        """Return `G^-1 grad A^-1`, for a matrix of shape `[groups, outputs, inputs]`."""
        left = self.inverses.grads.to(grad.device)
        right = self.inverses.inputs.to(grad.device)
        grad = grad.to(left.dtype)
        if left.ndim == 3:
            grad = left @ grad
        else:
            grad = left[..., None] * grad
        if right.ndim == 3:
            return grad @ right
        return grad * right[:, None]


def running_factors(
    block: BlockState | None, batch: KroneckerFactors | None, decay: float
) -> KroneckerFactors:
    """Return the factors of `block` once it has seen those of `batch`. One must be given."""
    if block is None:
        assert batch is not None
        return batch
    if batch is None:
        return block.factors
    return KroneckerFactors(
        inputs=batch.inputs.lerp(block.factors.inputs.to(batch.inputs), decay),
        grads=batch.grads.lerp(block.factors.grads.to(batch.grads), decay),
    )


def gradient_scale(all_factors: Sequence[KroneckerFactors]) -> Tensor:
    """Return the typical norm of one term's gradient by the module's output.

    The first block to get a gradient is the nearest to the output, so it is the root of the trace
    of that block's `G`. Blocks that have had only zeros are passed over.
    """
    traces = [diagonal(factors.grads).sum() for factors in all_factors]
    stacked = torch.stack([trace.to(traces[0]) for trace in traces])
    first = (stacked > 0).to(torch.uint8).argmax(0, keepdim=True)
    smallest = torch.finfo(stacked.dtype).tiny ** 0.5
    return stacked.gather(0, first)[0].clamp(min=smallest).sqrt()


def next_block(
    block: BlockState | None,
    factors: KroneckerFactors,
    *,
    damping: float,
    update_every: int,
    grad_scale: Tensor | None,
) -> BlockState:
    """Return `block` one step later, with new `factors` and, if they are due, new inverses.

    Args:
        grad_scale: If given, the damping is relative to it, and so to the scale of the loss.
    """
    if block is not None and block.age < update_every and damping == block.damping:
        return block._replace(factors=factors, age=block.age + 1)

    if grad_scale is None:
        grad_scale = factors.grads.new_ones(())
        inverses = _damped_inverses(factors, damping, is_relative=False)
    else:
        grad_scale = grad_scale.to(factors.grads)
        normalised = factors._replace(grads=factors.grads / grad_scale.square())
        inverses = _damped_inverses(normalised, damping, is_relative=True)
        inverses = inverses._replace(grads=inverses.grads / grad_scale.square())
    if block is None:
        momentum_square = torch.zeros_like(grad_scale)
    else:
        momentum_square = block.momentum_square
    return BlockState(
        factors=factors,
        inverses=inverses,
        damping=damping,
        age=1,
        grad_scale=grad_scale,
        momentum_square=momentum_square,
    )


def _damped_inverses(
    factors: KroneckerFactors, damping: float, *, is_relative: bool
) -> KroneckerFactors:
    """Invert `A + pi sqrt(damping)` and `G + sqrt(damping) / pi`.

    `pi^2` is the ratio of their mean eigenvalues, so that each is damped in proportion to its size.

    Args:
        is_relative: Also add `damping` times the block's mean eigenvalue, so that a block with
            large inputs is not left nearly undamped.
    """
    input_size = diagonal(factors.inputs).mean(1, keepdim=True)
    grad_size = diagonal(factors.grads).mean(1, keepdim=True)
    pi = input_size.sqrt() / grad_size.sqrt()
    pi = torch.where((pi > 0) & pi.isfinite(), pi, 1)

    shift = torch.full_like(pi, damping).sqrt()
    if is_relative:
        shift = shift * (1 + input_size * grad_size).sqrt()
    return KroneckerFactors(
        inputs=_shifted_inverse(factors.inputs, shift * pi),
        grads=_shifted_inverse(factors.grads, shift / pi),
    )


def _shifted_inverse(factor: Tensor, shift: Tensor) -> Tensor:
    """Return the inverse of `factor + shift * I`, with a shift that is large enough for one."""
    limits = torch.finfo(factor.dtype)
    shift = shift.clamp(min=limits.tiny**0.25)
    if factor.ndim == 2:
        return (factor + shift).reciprocal()

    # Rounding can make a singular factor's eigenvalues negative, by about eps times its trace.
    rounding = 4 * limits.eps * diagonal(factor).sum(1, keepdim=True)
    shifted = diagonal(factor) + shift.maximum(rounding)
    root, failures = torch.linalg.cholesky_ex(factor.diagonal_scatter(shifted, dim1=1, dim2=2))
    root = torch.where(failures[:, None, None] != 0, shifted.sqrt().diag_embed(), root)
    # A saved and loaded inverse is contiguous, and products round differently in another layout.
    return torch.cholesky_inverse(root).contiguous()
