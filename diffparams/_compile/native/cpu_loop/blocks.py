"""Many steps of a compiled loop in one native call, with no tensor made between them.

The call gets a table of addresses with a row for each step: what it reads, then what it writes.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffparams._compile.native.cpu_loop.driver import ALIGNMENT, aligned
from diffparams._compile.native.cpu_loop.kernels import Kernels, empty
from diffparams._compile.native.cpu_loop.wrapper import Extent
from diffparams._compile.sweep import LoopInputs

FEWEST_STEPS = 4
"""A block costs about as much to set up as this many steps cost in Python."""
_MOST_STEPS = 1024
_MOST_BYTES = 2**25


def capacity(extents: Sequence[Extent]) -> int:
    """Return how many steps a block may have, if each one writes tensors of these `extents`."""
    step_bytes = sum(extent.nbytes for extent in extents)
    return min(_MOST_STEPS, _MOST_BYTES // max(1, step_bytes))


class BackwardInputs(NamedTuple):
    """What the backward pass of a block reads and writes, beside the tensors that it saved.

    Attributes:
        indices: The inputs whose gradients the kernels give. They include all of the carry that
            has a cotangent.
        carry_cotangents: By index, the cotangents of the carry after the latest step.
        y_cotangents: The cotangents of the stacked outputs that have one.
        x_grads: By index, the gradients of `xs`, into which the steps write their rows.
    """

    indices: list[int]
    carry_cotangents: dict[int, Tensor]
    y_cotangents: list[Tensor]
    x_grads: dict[int, Tensor]


class StepBlock:
    """Runs `steps` forwards, writes their outputs into `ys`, and holds what they saved.

    Args:
        inputs: The carry before the first of the steps, all of `xs`, and the shared tensors.
        saved_inputs: The indices of the inputs that the backward pass reads, or None if there will
            be no backward pass.
    """

    def __init__(
        self,
        kernels: Kernels,
        inputs: LoopInputs[Tensor],
        ys: Sequence[Tensor],
        steps: range,
        saved_inputs: Collection[int] | None,
    ) -> None:
        self.steps = steps
        self._carry_count = len(inputs.carry)
        self._xs_count = len(inputs.xs)
        count = len(steps)

        carry_extents = kernels.outputs[: self._carry_count]
        residual_extents = kernels.outputs[self._carry_count + len(ys) :]
        saved_indices = saved_inputs or ()
        # A carry that no backward pass reads alternates between two places.
        carry_slots = [2] * self._carry_count
        for index in saved_indices:
            if index < self._carry_count:
                carry_slots[index] = count
        residual_slots = 1 if saved_inputs is None else count
        self._carries = _RingBuffers(carry_extents, carry_slots)
        self._residuals = _RingBuffers(residual_extents, [residual_slots] * len(residual_extents))
        self._last_carry = empty(carry_extents)

        reads = self._carries.columns() + _rows_of(inputs.xs, steps) + _whole(inputs.shared)
        writes = self._carries.columns(first=1) + _rows_of(ys, steps)
        table = _table(reads + writes + self._residuals.columns(), count)
        table[0, : self._carry_count] = _addresses(inputs.carry)
        table[-1, len(reads) : len(reads) + self._carry_count] = _addresses(self._last_carry)
        kernels.repeat(table)

        # An alias keeps the memory, even if its owner's `.data` is replaced.
        flat_inputs = inputs.flat()
        self._saved_inputs = {index: flat_inputs[index].detach() for index in saved_indices}
        self._table = table
        self._saved_columns = [*self._saved_inputs, *range(len(reads + writes), table.shape[1])]

    def take_last_carry(self) -> list[Tensor]:
        """Hand over the carry after the steps. Holding it would tie autograd's graph in a cycle."""
        carry = self._last_carry
        self._last_carry = []
        return carry

    def saved_by(self, time: int) -> list[Tensor]:
        """Return the tensors that step `time` saved."""
        row = time - self.steps.start
        saved = []
        for index, tensor in self._saved_inputs.items():
            if index < self._carry_count and row > 0:
                saved.append(self._carries.tensor(index, row))
            elif self._carry_count <= index < self._carry_count + self._xs_count:
                saved.append(tensor[time])
            else:
                saved.append(tensor)
        return saved + [self._residuals.tensor(index, row) for index in range(len(self._residuals))]

    def run_backwards(
        self, kernels: Kernels, steps: range, inputs: BackwardInputs
    ) -> dict[int, Tensor]:
        """Run the descending `steps` backwards.

        Returns:
            By index, the gradients of the earliest carry, and for each shared tensor a stack of
            the steps' gradients.
        """
        count = len(steps)
        carry_indices = [index for index in inputs.indices if index < self._carry_count]
        shared_start = len(carry_indices) + len(inputs.x_grads)
        carry_extents = kernels.outputs[: len(carry_indices)]
        carry_grads = empty(carry_extents)
        shared_grads = [
            torch.empty(count, *extent.shape, dtype=extent.dtype, device="cpu")
            for extent in kernels.outputs[shared_start:]
        ]

        between_steps = _RingBuffers(carry_extents, [2] * len(carry_extents))
        carries = dict(zip(carry_indices, between_steps.columns(), strict=True))
        reads = [carries[index] for index in inputs.carry_cotangents]
        reads += _rows_of(inputs.y_cotangents, steps)
        writes = between_steps.columns(first=1)
        writes += _rows_of(inputs.x_grads.values(), steps)
        writes += _rows_of(shared_grads, range(count))
        table = _table(reads + writes, count)
        table[0, : len(inputs.carry_cotangents)] = _addresses(inputs.carry_cotangents.values())
        table[-1, len(reads) : len(reads) + len(carry_grads)] = _addresses(carry_grads)
        saved = self._table[np.ix_(np.array(steps) - self.steps.start, self._saved_columns)]
        kernels.repeat(np.concatenate([saved, table], axis=1))

        grads = dict(zip(carry_indices, carry_grads, strict=True))
        grads.update(zip(inputs.indices[shared_start:], shared_grads, strict=True))
        return grads


class _Column(NamedTuple):
    """The addresses of one tensor: step `t` has `start + (first + t) % period * stride`.

    No block is long enough to reach the default `period`.
    """

    start: int
    stride: int = 0
    period: int = _MOST_STEPS
    first: int = 0


def _table(columns: Sequence[_Column], count: int) -> np.ndarray:
    """Return a row of addresses for each of `count` steps."""
    fields = np.fromiter(itertools.chain.from_iterable(columns), np.int64)
    start, stride, period, first = fields.reshape(len(columns), len(_Column._fields)).T
    return start + (first + np.arange(count)[:, None]) % period * stride


def _whole(tensors: Iterable[Tensor]) -> list[_Column]:
    return [_Column(tensor.data_ptr()) for tensor in tensors]


def _rows_of(tensors: Iterable[Tensor], steps: range) -> list[_Column]:
    """Return the columns of these steps' entries in contiguous tensors with a time axis."""
    columns = []
    for tensor in tensors:
        row_bytes = tensor.nbytes // tensor.shape[0]
        columns.append(_Column(tensor.data_ptr() + steps.start * row_bytes, steps.step * row_bytes))
    return columns


def _addresses(tensors: Iterable[Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


class _RingBuffers:
    """Memory for `slots[i]` tensors of `extents[i]`, which successive steps use in turn."""

    def __init__(self, extents: Sequence[Extent], slots: Sequence[int]) -> None:
        self._extents = extents
        self._slots = slots
        self._slot_bytes = [aligned(extent.nbytes) for extent in extents]
        buffer_bytes = map(operator.mul, self._slot_bytes, slots)
        *self._offsets, total_bytes = itertools.accumulate(buffer_bytes, initial=0)
        # NumPy asks for huge pages; in torch's memory, page faults would outlast the steps.
        memory = np.empty(total_bytes + 2 * ALIGNMENT, np.uint8)
        address = memory.ctypes.data
        self._base = aligned(address)
        self._memory = memory[self._base - address :]

    def __len__(self) -> int:
        return len(self._extents)

    def columns(self, first: int = 0) -> list[_Column]:
        """Return a column for each tensor, whose first step has the slot `first`."""
        buffers = zip(self._offsets, self._slot_bytes, self._slots, strict=True)
        return [_Column(self._base + offset, size, slots, first) for offset, size, slots in buffers]

    def tensor(self, index: int, row: int) -> Tensor:
        """Return the memory that step `row` has in `columns()[index]`, as a tensor."""
        extent = self._extents[index]
        slot_bytes = self._slot_bytes[index]
        offset = self._offsets[index] + row % self._slots[index] * slot_bytes
        size = max(1, slot_bytes // extent.dtype.itemsize)
        flat = torch.frombuffer(self._memory, dtype=extent.dtype, count=size, offset=offset)
        return flat.as_strided(extent.shape, extent.strides)
