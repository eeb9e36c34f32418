"""Work out a step of `KFAC`. Nothing here changes the weights or the optimiser's state."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._curvature.kfac import blocks, trust_region
from diffparams._curvature.kfac.batch import Batch, describe_parameter, non_finite
from diffparams._curvature.kfac.blocks import Block
from diffparams._curvature.kfac.trust_region import Proposal
from diffparams._curvature.layout import BlockLayout, diagonal
from diffparams._utils.pytrees import PyTree

ParamGroup = Mapping[str, PyTree]
"""One of `torch.optim`'s dicts of parameters and their options."""


class Step(NamedTuple):
    """The new weights, and the new state of the parameters and blocks that have a gradient."""

    values: dict[Tensor, Tensor]
    momentum_buffers: dict[Tensor, Tensor]
    blocks: dict[BlockLayout, Block]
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
    blocks: Mapping[BlockLayout, Block]
    gain: Tensor
    is_empirical: bool

    def step(self, batch: Batch) -> Step:
        """Return the step for `batch`, or raise if anything in it is not finite."""
        grads = {}
        for param, group in self.groups.items():
            grads[param] = batch.grads[param]
            if group["weight_decay"]:
                grads[param] = grads[param].add(param, alpha=group["weight_decay"])

        current = self._updated_blocks(batch)
        directions = grads
        carries: dict[Tensor, Tensor] = {}
        gain = self.gain
        if current:
            proposals = [self._proposal(layout, block, grads) for layout, block in current.items()]
            decision = trust_region.decide(proposals, self.gain)
            matrices = dict(zip(current, decision.directions, strict=True))
            directions = grads | self._write_matrices(matrices, grads)
            for layout in filter(self._adapts, current):
                carries |= dict.fromkeys(self._params_of(layout), decision.carry)
            current = dict(zip(current, decision.blocks, strict=True))
            gain = decision.gain

        buffers = self._next_momentum_buffers(directions, carries)
        values = {}
        for param, group in self.groups.items():
            values[param] = param - group["lr"] * buffers.get(param, directions[param])
        step = Step(values=values, momentum_buffers=buffers, blocks=current, gain=gain)
        self._check_finite(step, batch)
        return step

    def _group_of(self, layout: BlockLayout) -> ParamGroup:
        return self.groups[self.named[layout.weight]]

    def _adapts(self, layout: BlockLayout) -> bool:
        return self.is_empirical and self._group_of(layout)["max_kl"] is not None

    def _params_of(self, layout: BlockLayout) -> list[Tensor]:
        return [self.named[name] for name in (layout.weight, layout.bias) if name is not None]

    def _updated_blocks(self, batch: Batch) -> dict[BlockLayout, Block]:
        """Return the blocks whose weights have a gradient, with `batch` taken in."""
        factors = {}
        for layout in dict.fromkeys([*self.blocks, *batch.factors]):
            if self.named[layout.weight] not in self.groups:
                continue
            new = batch.factors.get(layout)
            if new is not None and self._adapts(layout):
                new = new._replace(grads=new.grads / batch.loss_scale.to(new.grads).square())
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
                grad_scale=grad_scale if self._adapts(layout) else None,
            )
        return updated

    def _proposal(self, layout: BlockLayout, block: Block, grads: dict[Tensor, Tensor]) -> Proposal:
        group = self._group_of(layout)
        adapts = self._adapts(layout)
        momentum_buffer = None
        if adapts and self.named[layout.weight] in self.momentum_buffers:
            momentum_buffer = self._read_matrix(layout, self.momentum_buffers)
        return Proposal(
            block=block,
            grad=self._read_matrix(layout, grads),
            lr=group["lr"],
            momentum=group["momentum"],
            max_kl=group["max_kl"],
            adapts=adapts,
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
        self, directions: dict[Tensor, Tensor], carries: dict[Tensor, Tensor]
    ) -> dict[Tensor, Tensor]:
        """Apply SGD's momentum. A parameter that adapts keeps its last direction in any case."""
        buffers = {}
        for param, group in self.groups.items():
            momentum = group["momentum"]
            if param in carries:
                momentum = momentum * carries[param].to(param.device)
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
