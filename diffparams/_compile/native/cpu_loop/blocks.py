"""Many steps of a compiled loop in one native call, with no tensor made between them.

The call gets a table of addresses with a row for each step: what it reads, then what it writes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffparams._compile.native.cpu_loop.driver import ALIGNMENT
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

        carries = self._carries.addresses(count + 1)
        carries[0] = _addresses(inputs.carry)
        carries[-1] = _addresses(self._last_carry)
        shared = np.tile(_addresses(inputs.shared), (count, 1))
        reads = _side_by_side([carries[:-1], _row_addresses(inputs.xs, steps), shared])
        residuals = self._residuals.addresses(count)
        kernels.repeat(_side_by_side([reads, carries[1:], _row_addresses(ys, steps), residuals]))

        # An alias keeps the memory, even if its owner's `.data` is replaced.
        flat_inputs = inputs.flat()
        self._saved_inputs = {index: flat_inputs[index].detach() for index in saved_indices}
        self._saved_addresses = _side_by_side([reads[:, list(self._saved_inputs)], residuals])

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
        carries = between_steps.addresses(count + 1)
        read_columns = [carry_indices.index(index) for index in inputs.carry_cotangents]
        carries[0, read_columns] = _addresses(list(inputs.carry_cotangents.values()))
        carries[-1] = _addresses(carry_grads)
        reads = [
            self._saved_addresses[np.array(steps) - self.steps.start],
            carries[:-1, read_columns],
            _row_addresses(inputs.y_cotangents, steps),
        ]
        writes = [
            carries[1:],
            _row_addresses(list(inputs.x_grads.values()), steps),
            _row_addresses(shared_grads, range(count)),
        ]
        kernels.repeat(_side_by_side(reads + writes))

        grads = dict(zip(carry_indices, carry_grads, strict=True))
        grads.update(zip(inputs.indices[shared_start:], shared_grads, strict=True))
        return grads


class _RingBuffers:
    """Memory for `slots[i]` tensors of `extents[i]`, which successive steps use in turn."""

    def __init__(self, extents: Sequence[Extent], slots: Sequence[int]) -> None:
        self._extents = extents
        self._slots = np.array(slots, np.int64)
        self._slot_bytes = np.array([extent.nbytes for extent in extents], np.int64)
        self._slot_bytes += -self._slot_bytes % ALIGNMENT
        buffer_bytes = self._slot_bytes * self._slots
        # NumPy asks for huge pages; in torch's memory, page faults would outlast the steps.
        self._memory = np.empty(buffer_bytes.sum() + 2 * ALIGNMENT, np.uint8)
        self._base = self._memory.ctypes.data
        padding = -self._base % ALIGNMENT
        self._offsets = buffer_bytes.cumsum() - buffer_bytes + padding

    def __len__(self) -> int:
        return len(self._extents)

    def addresses(self, count: int) -> np.ndarray:
        """Return a row of addresses for each of `count` steps."""
        slots = np.arange(count)[:, None] % self._slots
        return self._base + self._offsets + slots * self._slot_bytes

    def tensor(self, index: int, row: int) -> Tensor:
        """Return the memory at `addresses(...)[row, index]` as a tensor."""
        extent = self._extents[index]
        slot_bytes = int(self._slot_bytes[index])
        offset = int(self._offsets[index] + row % self._slots[index] * slot_bytes)
        size = max(1, slot_bytes // extent.dtype.itemsize)
        flat = torch.frombuffer(self._memory, dtype=extent.dtype, count=size, offset=offset)
        return flat.as_strided(extent.shape, extent.strides)


def _addresses(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.array([tensor.data_ptr() for tensor in tensors], np.int64)


def _row_addresses(tensors: Sequence[Tensor], steps: range) -> np.ndarray:
    """Return the addresses of these steps' entries in contiguous tensors with a time axis."""
    row_bytes = np.array([tensor.nbytes // tensor.shape[0] for tensor in tensors], np.int64)
    times = np.arange(steps.start, steps.stop, steps.step)
    return _addresses(tensors) + times[:, None] * row_bytes


def _side_by_side(tables: Sequence[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(np.concatenate(tables, axis=1))
