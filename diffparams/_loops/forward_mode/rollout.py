"""A loop that carries its tangents along, and runs a block of steps at a time.

Uncompiled, each block is one `push` of a `scan`, so that the transforms are entered once for many
steps. Compiled, it is a `scan` of one step's `push`, so that one program serves every length.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from diffparams._loops import timeline
from diffparams._loops.forward_mode.bare_steps import BareSteps, may_run_bare
from diffparams._loops.forward_mode.rules import ForwardRules, under_rules
from diffparams._loops.forward_mode.tangents import Dual, Tangents, push, time_axis_of_tangents
from diffparams._loops.scan import Loop, StepKind, compile_step, copy_tensors, scan
from diffparams._loops.step_checks import match_first_output, pure_step
from diffparams._model import trees
from diffparams._model.batches.micro_batches import has_pieces
from diffparams._model.batches.steps import ListedSteps
from diffparams._utils.progress import ProgressBar
from diffparams._utils.pytrees import PyTree

_BLOCK_STEPS = 256
"""A tensor object takes far more memory than a scalar, so outputs are stacked this often."""


class Rollout:
    """The state of a loop between blocks of its steps.

    Args:
        carry_tangents: The tangents of `loop.carry`.
        shared_tangents: The tangents of `(loop.step, loop.args)`.
        mapped: Whether the tangents have several directions.
        keeps_zeros: Keep a tangent of zeros where a compiled step leaves none. If the first carry
            has all that it can have, one program then serves all steps.

    Attributes:
        time: How many steps have been taken.
        carry: The carry after those.
    """

    def __init__(
        self,
        loop: Loop,
        carry_tangents: Tangents,
        shared_tangents: Tangents,
        *,
        mapped: bool,
        keeps_zeros: bool = False,
    ) -> None:
        self.carry = Dual(value=loop.carry, tangents=carry_tangents)
        self._shared = Dual(value=(loop.step, loop.args), tangents=shared_tangents)
        self._loop = loop._replace(carry=None)
        self._mapped = mapped
        self._keeps_zeros = keeps_zeros
        self._is_compiled = loop.compile
        self._bare_steps: BareSteps | None = None
        self.time = 0

    def blocks(self, *, single_first_step: bool) -> Iterator[Dual]:
        """Run the whole loop, and yield the stacked outputs of each block.

        Args:
            single_first_step: Give the first block one step even in a short loop, so that the
                caller can refuse a mistake early.
        """
        length = self._loop.length
        if not self._is_compiled and may_run_bare(self._loop._replace(carry=self.carry.value)):
            self._bare_steps = BareSteps()
        with ProgressBar(length, "forward", shown=self._loop.progress) as bar:
            while self.time < length:
                start = self.time
                if start == 0 and (single_first_step or length > _BLOCK_STEPS):
                    ys = self.advance(1)
                else:
                    ys = self.advance(self._block_size())
                bar.update(self.time - start)
                yield ys

    def advance(self, most_steps: int) -> Dual:
        """Take from one to `most_steps` steps, and return their stacked outputs."""
        xs = timeline.segment(self._loop.xs, range(self.time, self.time + most_steps))
        if self._is_compiled and not has_pieces(xs):
            ys = self._advance_compiled(xs, most_steps)
            if ys is not None:
                return ys
            self._is_compiled = False
        count = min(most_steps, _BLOCK_STEPS)
        return self._advance_eagerly(timeline.segment(xs, range(count)), count)

    def _block_size(self) -> int:
        if timeline.is_ragged(self._loop.xs):
            # A function that makes the batches must run outside the transforms.
            return 1
        remaining = self._loop.length - self.time
        if self._loop.progress:
            return min(remaining, 1 + self._loop.length // 100)
        return remaining

    def _advance_eagerly(self, xs: PyTree, count: int) -> Dual:
        def run_block(carry: PyTree, shared: PyTree) -> list[PyTree]:
            step, args = shared
            if self._bare_steps is None:
                step = under_rules(step, carry, ForwardRules())
            else:
                step = self._bare_steps.wrap(step, carry)
            block = Loop(
                step=step, carry=carry, xs=xs, args=args, length=count, kind=StepKind.TRUSTED
            )
            results = list(scan(block))
            # Modules may keep state, which the next block must find.
            _, shared_spec = trees.split(shared)
            if shared_spec.has_modules:
                results.append(shared)
            return results

        results = push(run_block, [self.carry, self._shared], mapped=self._mapped)
        if not torch.is_grad_enabled():
            # Steps run in grad mode, so captured parameters leave a graph even under `no_grad`.
            results = [_without_graph(dual) for dual in results]
        self.carry, ys, *changed_modules = results
        if changed_modules:
            self._shared = changed_modules[0]
        self.time += count
        return ys

    def _advance_compiled(self, xs: PyTree, count: int) -> Dual | None:
        """Return None if the step must run uncompiled."""
        if isinstance(xs, ListedSteps):
            xs = _with_time_axis(xs.batches[0])
        args = (self._shared, self._mapped, self._keeps_zeros)
        loop = Loop(
            step=_dual_step,
            carry=self.carry,
            xs=xs,
            args=args,
            length=count,
            kind=StepKind.TRUSTED,
            name=self._loop.name,
        )
        tensors, tree_spec = loop.split()
        sweep = compile_step(loop, tensors, tree_spec)
        if sweep is None:
            return None

        if sweep.keeps_carry and count > 1:
            self.carry, ys = sweep.run(tensors, count)
            self.time += count
        else:
            # If other tensors have tangents after this step, the next needs another program.
            self.carry, y = sweep.run_first_step(tensors)
            ys = _with_time_axis(y)
            self.time += 1
        if not self._mapped:
            return ys
        # The compiled loop has put time before the directions.
        return ys.map_tangents(lambda tangent: tangent.transpose(0, 1))


def join_blocks(blocks: Sequence[Dual], *, mapped: bool) -> Dual:
    """Concatenate the stacked outputs of `Rollout.blocks` along their time axis."""
    if len(blocks) == 1:
        return blocks[0]
    first, tree_spec = trees.split(blocks[0].value)
    first_step = [tensor[0] for tensor in first]
    table = [_in_order(block, first_step, tree_spec) for block in blocks]

    time_axis = time_axis_of_tangents(mapped=mapped)
    values = []
    tangents = []
    for column in zip(*table, strict=True):
        values.append(torch.cat([value for value, _ in column]))
        tangents.append(_join_tangents(column, time_axis=time_axis))
    return Dual(value=tree_spec.fill(values), tangents=tangents)


def _in_order(
    block: Dual, first_step: list[Tensor], first_spec: trees.TreeSpec
) -> list[tuple[Tensor, Tensor | None]]:
    """Return a block's tensors with their tangents, in the order of the first step's outputs."""
    tensors, tree_spec = trees.split(block.value)
    one_step = [tensor[0] for tensor in tensors]
    places = {id(tensor): place for place, tensor in enumerate(one_step)}
    ordered = match_first_output(tree_spec.fill(one_step), first_step, first_spec)
    order = [places[id(tensor)] for tensor in ordered]
    return [(tensors[place], block.tangents[place]) for place in order]


def _join_tangents(
    column: Sequence[tuple[Tensor, Tensor | None]], *, time_axis: int
) -> Tensor | None:
    present = [tangent for _, tangent in column if tangent is not None]
    if not present:
        return None
    directions = present[0].shape[:time_axis]
    pieces = []
    for value, tangent in column:
        if tangent is None:
            tangent = value.new_zeros(directions + value.shape)
        pieces.append(tangent)
    return torch.cat(pieces, dim=time_axis)


def _dual_step(
    carry: Dual, x: PyTree, shared: Dual, mapped: bool, keeps_zeros: bool
) -> tuple[Dual, Dual]:
    """Take one step of the carry and of its tangents. It is only ever traced."""

    def run_step(carry: PyTree, shared: PyTree) -> tuple[PyTree, PyTree]:
        step, args = shared
        with ForwardRules().applied():
            carry, y = pure_step(carry, x, step, args)
        return carry, copy_tensors(y)

    new_carry, y = push(run_step, [carry, shared], mapped=mapped)
    if keeps_zeros:
        for index, old in enumerate(carry.tangents):
            if old is not None and new_carry.tangents[index] is None:
                new_carry.tangents[index] = torch.zeros_like(old)
    return new_carry, y


def _with_time_axis(tree: PyTree) -> PyTree:
    return trees.map_tensors(lambda tensor: tensor.unsqueeze(0), tree)


def _without_graph(dual: Dual) -> Dual:
    tensors, tree_spec = trees.split(dual.value)
    value = tree_spec.fill([_detach_from_graph(tensor) for tensor in tensors])
    return dual._replace(value=value).map_tangents(_detach_from_graph)


def _detach_from_graph(tensor: Tensor) -> Tensor:
    # `detach` would also drop the tangent that an enclosing `jvp` has given it.
    return tensor.detach() if tensor.requires_grad else tensor
