"""Work out a step of `KFAC`. Nothing here changes the weights or the optimiser's state."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._curvature.kfac import blocks, trust_region
from diffparams._curvature.kfac.batch import Batch, describe_parameter, non_finite
from diffparams._curvature.kfac.blocks import BlockState
from diffparams._curvature.kfac.trust_region import Proposal
from diffparams._curvature.layout import BlockLayout, diagonal
from diffparams._torch import internals
from diffparams._utils.pytrees import PyTree

ParamGroup = Mapping[str, PyTree]
"""One of `torch.optim`'s dicts of parameters and their options."""


class Step(NamedTuple):
    """The new weights, and the new state of the parameters and blocks that have a gradient."""

    values: dict[Tensor, Tensor]
    momentum_buffers: dict[Tensor, Tensor]
    blocks: dict[BlockLayout, BlockState]
    gain: Tensor


class _NaturalGradient(NamedTuple):
    """A `trust_region.Decision` by parameter. Outside the blocks, a direction is the gradient."""

    directions: dict[Tensor, Tensor]
    momentum_factors: dict[Tensor, Tensor]
    blocks: dict[BlockLayout, BlockState]
    gain: Tensor


class Stepper(NamedTuple):
    """The optimiser as it is before a step.

    Attributes:
        named: The module's parameters that it trains.
        groups: The group of each parameter that has a gradient.
        is_empirical: Whether `G` comes from the gradients of the user's loss.
    """

    named: Mapping[str, Tensor]
    groups: Mapping[Tensor, ParamGroup]
    momentum_buffers: Mapping[Tensor, Tensor]
    blocks: Mapping[BlockLayout, BlockState]
    gain: Tensor
    is_empirical: bool

    def step(self, batch: Batch) -> Step:
        """Return the step for `batch`, or raise if anything in it is not finite."""
        grads = self._decayed_grads(batch)
        natural = self._precondition(grads, self._updated_blocks(batch))
        buffers = self._next_momentum_buffers(natural.directions, natural.momentum_factors)
        values = {}
        for param, group in self.groups.items():
            values[param] = param - group["lr"] * buffers.get(param, natural.directions[param])
        step = Step(
            values=values, momentum_buffers=buffers, blocks=natural.blocks, gain=natural.gain
        )
        self._check_finite(step, batch)
        return step

    def _decayed_grads(self, batch: Batch) -> dict[Tensor, Tensor]:
        grads = {}
        for param, group in self.groups.items():
            grads[param] = batch.grads[param]
            if group["weight_decay"]:
                grads[param] = grads[param].add(param, alpha=group["weight_decay"])
        return grads

    def _precondition(
        self, grads: dict[Tensor, Tensor], states: dict[BlockLayout, BlockState]
    ) -> _NaturalGradient:
        """Replace the blocks' entries of `grads` by what the trust region allows."""
        if not states:
            return _NaturalGradient(
                directions=grads, momentum_factors={}, blocks={}, gain=self.gain
            )
        proposals = [self._proposal(layout, block, grads) for layout, block in states.items()]
        decision = trust_region.decide(proposals, self.gain)
        matrices = dict(zip(states, decision.directions, strict=True))
        momentum_factors = {}
        for layout in filter(self._is_adaptive, states):
            for param in self._params_of(layout):
                momentum_factors[param] = decision.momentum_factor
        return _NaturalGradient(
            directions=grads | self._write_matrices(matrices, grads),
            momentum_factors=momentum_factors,
            blocks=dict(zip(states, decision.blocks, strict=True)),
            gain=decision.gain,
        )

    def _group_of(self, layout: BlockLayout) -> ParamGroup:
        return self.groups[self.named[layout.weight]]

    def _is_adaptive(self, layout: BlockLayout) -> bool:
        """Return whether the block's steps adapt to the loss's scale, as `trust_region` says."""
        return self.is_empirical and self._group_of(layout)["max_kl"] is not None

    def _params_of(self, layout: BlockLayout) -> list[Tensor]:
        return [self.named[name] for name in (layout.weight, layout.bias) if name is not None]

    def _updated_blocks(self, batch: Batch) -> dict[BlockLayout, BlockState]:
        """Return the blocks whose weights have a gradient, with `batch` taken in."""
        scaler = internals.calling_grad_scaler()
        factors = {}
        for layout in dict.fromkeys([*self.blocks, *batch.factors]):
            if self.named[layout.weight] not in self.groups:
                continue
            new = batch.factors.get(layout)
            if new is not None and self._is_adaptive(layout):
                new = new._replace(grads=new.grads / batch.loss_scale.to(new.grads).square())
            elif new is not None and self.is_empirical and scaler is not None:
                # Without a trust region, clipping must not count as a scale, or it would add speed.
                new = new._replace(grads=new.grads / scaler.get_scale() ** 2)
            decay = self._group_of(layout)["decay"]
            factors[layout] = blocks.running_factors(self.blocks.get(layout), new, decay)
        if not factors:
            return {}

        grad_scale = blocks.gradient_scale(list(factors.values()))
        updated = {}
        for layout, running in factors.items():
            group = self._group_of(layout)
            updated[layout] = blocks.next_block(
                self.blocks.get(layout),
                running,
                damping=group["damping"],
                update_every=group["update_every"],
                grad_scale=grad_scale if self._is_adaptive(layout) else None,
            )
        return updated

    def _proposal(
        self, layout: BlockLayout, block: BlockState, grads: dict[Tensor, Tensor]
    ) -> Proposal:
        group = self._group_of(layout)
        is_adaptive = self._is_adaptive(layout)
        momentum_buffer = None
        if is_adaptive and self.named[layout.weight] in self.momentum_buffers:
            momentum_buffer = self._read_matrix(layout, self.momentum_buffers)
        return Proposal(
            block=block,
            grad=self._read_matrix(layout, grads),
            lr=group["lr"],
            momentum=group["momentum"],
            max_kl=group["max_kl"],
            is_adaptive=is_adaptive,
            momentum_buffer=momentum_buffer,
        )

    def _read_matrix(self, layout: BlockLayout, tensors: Mapping[Tensor, Tensor]) -> Tensor:
        """Return a block's entries of `tensors`, with zeros for a bias that takes no step."""
        weight = self.named[layout.weight]
        if layout.bias is None:
            return layout.matrix(tensors[weight], None)
        bias = self.named[layout.bias]
        if bias in self.groups and bias in tensors:
            return layout.matrix(tensors[weight], tensors[bias])
        return layout.matrix(tensors[weight], torch.zeros_like(bias))

    def _write_matrices(
        self, matrices: dict[BlockLayout, Tensor], grads: dict[Tensor, Tensor]
    ) -> dict[Tensor, Tensor]:
        """Return copies of the blocks' gradients, with `matrices` in the blocks' entries."""
        copies = {}
        for layout, matrix in matrices.items():
            for param in self._params_of(layout):
                if param not in copies:
                    copies[param] = grads.get(param, param).clone()
            bias = None if layout.bias is None else copies[self.named[layout.bias]]
            layout.write(matrix, copies[self.named[layout.weight]], bias)
        return copies

    def _next_momentum_buffers(
        self, directions: dict[Tensor, Tensor], momentum_factors: dict[Tensor, Tensor]
    ) -> dict[Tensor, Tensor]:
        """Apply SGD's momentum. An adaptive parameter keeps its last direction in any case."""
        buffers = {}
        for param, group in self.groups.items():
            momentum = group["momentum"]
            if param in momentum_factors:
                momentum = momentum * momentum_factors[param].to(param.device)
            elif momentum == 0:
                continue
            if param in self.momentum_buffers:
                buffers[param] = self.momentum_buffers[param] * momentum + directions[param]
            else:
                buffers[param] = directions[param].clone()
        return buffers

    def _check_finite(self, step: Step, batch: Batch) -> None:
        owners = list(step.values)
        tensors = list(step.values.values())
        for layout, block in step.blocks.items():
            # No entry of a factor is larger than its diagonal.
            for factor in (*block.factors, *block.inverses):
                owners.append(self.named[layout.weight])
                tensors.append(diagonal(factor))
        culprits = list(itertools.compress(owners, non_finite(tensors)))
        if not culprits:
            return

        with_bad_grad = [param for param in culprits if not batch.grads[param].isfinite().all()]
        if with_bad_grad:
            what = f"gradient of {describe_parameter(with_bad_grad[0], self.named)}"
        else:
            what = f"curvature or the step of {describe_parameter(culprits[0], self.named)}"
        raise RuntimeError(
            f"The {what} is not finite, so KFAC took no step and kept its state. Skip the batch, "
            "lower lr or raise damping."
        )
