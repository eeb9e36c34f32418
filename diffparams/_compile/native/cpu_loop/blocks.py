"""Many steps of a compiled loop in one native call, with no tensor made between them.

Each step is a row of addresses: of what it reads, then of what it writes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from diffparams._compile.native.cpu_loop.driver import ALIGNMENT
from diffparams._compile.native.cpu_loop.kernels import Kernels, empty
from diffparams._compile.native.cpu_loop.wrapper import Extent
from diffparams._loops.sweep import Inputs

FEWEST_STEPS = 4
"""A block costs about as much to set up as this many steps cost in Python."""
_MOST_STEPS = 1024
_MOST_BYTES = 2**25


def capacity(extents: Sequence[Extent]) -> int:
    """How many steps a block may have, if each fills these."""
    return min(_MOST_STEPS, _MOST_BYTES // max(1, sum(extent.nbytes for extent in extents)))


class _Rows:
    """`counts[i]` places for `extents[i]`, which are used in turn."""

    def __init__(self, extents: Sequence[Extent], counts: Sequence[int]) -> None:
        self._extents, self._counts = extents, np.array(counts, np.int64)
        self._sizes = np.array([extent.nbytes for extent in extents], np.int64)
        self._sizes += -self._sizes % ALIGNMENT
        lengths = self._sizes * self._counts
        # NumPy asks for huge pages; in torch's memory, page faults would outlast the steps.
        self._memory = np.empty(lengths.sum() + 2 * ALIGNMENT, np.uint8)
        self._base = self._memory.ctypes.data
        self._starts = lengths.cumsum() - lengths + -self._base % ALIGNMENT

    def addresses(self, count: int) -> np.ndarray:
        return self._base + self._starts + np.arange(count)[:, None] % self._counts * self._sizes

    def tensor(self, index: int, row: int) -> Tensor:
        start = int(self._starts[index] + row % self._counts[index] * self._sizes[index])
        shape, strides, dtype = self._extents[index]
        size = max(1, int(self._sizes[index]) // dtype.itemsize)
        flat = torch.frombuffer(self._memory, dtype=dtype, count=size, offset=start)
        return flat.as_strided(shape, strides)


def _fixed(tensors: Sequence[Tensor], count: int) -> np.ndarray:
    return np.array([list(map(Tensor.data_ptr, tensors))], np.int64).repeat(count, 0)


def _beside(tables: Sequence[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(np.concatenate(tables, 1))


def _along(tensors: Sequence[Tensor], steps: range) -> np.ndarray:
    """The addresses of these steps' entries in contiguous tensors with a time axis."""
    sizes = np.array([tensor.nbytes // tensor.shape[0] for tensor in tensors], np.int64)
    return _fixed(tensors, 1) + np.arange(steps.start, steps.stop, steps.step)[:, None] * sizes


class Block:
    """Runs `steps` forwards, writes their outputs into `ys`, and holds what they saved.

    Args:
        inputs: The carry before the first of the steps, all of `xs`, and the shared tensors.
        saved: The indices of the inputs that the backward pass reads; None if there will be none.
    """

    def __init__(
        self,
        kernels: Kernels,
        inputs: Inputs,
        ys: Sequence[Tensor],
        steps: range,
        saved: Collection[int] | None,
    ) -> None:
        (carry, xs, shared), count = inputs, len(steps)
        self.steps, self._carried, self._scanned = steps, len(carry), len(xs)
        states, residuals = kernels.outputs[: len(carry)], kernels.outputs[len(carry) + len(ys) :]
        self._states = _Rows(
            states, [count if i in (saved or ()) else 2 for i in range(len(carry))]
        )
        self._residuals = _Rows(residuals, [1 if saved is None else count] * len(residuals))
        self._last = empty(states)
        path = self._states.addresses(count + 1)
        path[[0, -1]] = _fixed([*carry, *self._last], 1).reshape(2, len(carry))
        reads = _beside([path[:-1], _along(xs, steps), _fixed(shared, count)])
        kept = self._residuals.addresses(count)
        kernels.repeat(_beside([reads, path[1:], _along(ys, steps), kept]))
        # An alias keeps the memory, even if its owner's `.data` is replaced.
        flat = [*carry, *xs, *shared]
        self._inputs = {index: flat[index].detach() for index in saved or ()}
        self._saved = _beside([reads[:, list(self._inputs)], kept])

    def take_last(self) -> list[Tensor]:
        """The carry after the steps. Holding on to it would tie autograd's graph into a cycle."""
        last, self._last = self._last, []
        return last

    def saved(self, time: int) -> list[Tensor]:
        """What one step saved, as tensors."""
        row, found = time - self.steps.start, []
        for index, tensor in self._inputs.items():
            if index < self._carried:
                found.append(self._states.tensor(index, row) if row else tensor)
            else:
                found.append(tensor[time] if index < self._carried + self._scanned else tensor)
        residuals = range(self._saved.shape[1] - len(found))
        return found + [self._residuals.tensor(index, row) for index in residuals]

    def reverse(
        self,
        kernels: Kernels,
        steps: range,
        carry: dict[int, Tensor],
        ys: Sequence[Tensor],
        indices: Sequence[int],
        x_grads: Sequence[Tensor],
    ) -> dict[int, Tensor]:
        """Run the descending `steps` backwards, and write into `x_grads`.

        Args:
            carry, ys: The cotangents, of the carry after the first of `steps` and of all outputs.
            indices: The inputs whose gradients `kernels` gives, with all that have a cotangent.

        Returns:
            By index, the gradients of the earliest carry, and each step's of the shared tensors.
        """
        count = len(steps)
        moving = [index for index in indices if index < self._carried]
        states, shared = (
            kernels.outputs[: len(moving)],
            kernels.outputs[len(moving) + len(x_grads) :],
        )
        between, first = _Rows(states, [2] * len(states)), empty(states)
        terms = [torch.empty(count, *s.shape, dtype=s.dtype, device="cpu") for s in shared]
        path, read = between.addresses(count + 1), [moving.index(index) for index in carry]
        path[0, read], path[-1] = _fixed(list(carry.values()), 1)[0], _fixed(first, 1)[0]
        saved = self._saved[np.array(steps) - self.steps.start]
        reads = [saved, path[:-1, read], _along(ys, steps)]
        writes = [path[1:], _along(x_grads, steps), _along(terms, range(count))]
        kernels.repeat(_beside(reads + writes))
        found = dict(zip(moving, first, strict=True))
        return found | dict(zip(indices[len(indices) - len(terms) :], terms, strict=True))
