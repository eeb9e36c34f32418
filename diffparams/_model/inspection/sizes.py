"""The sizes of one client's forward pass, from which the planner estimates its costs."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.uses import Convolution, Linear, UseFinder
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import engine, functorch
from diffparams._utils import pytrees

CONVOLUTIONS = {F.conv1d, F.conv2d, F.conv3d}
TRANSPOSED_CONVOLUTIONS = {F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d}
RECURRENT_LAYERS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_NORMS = {F.batch_norm, F.group_norm, F.instance_norm}


class LinearMap(NamedTuple):
    """A matrix of `size` numbers, whose two sides add up to `sides`, applied to so many `rows`."""

    size: int
    sides: int
    rows: float
    trainable: bool


@dataclasses.dataclass
class Profile:
    """The sizes of one forward pass.

    Attributes:
        trainable: How many numbers the model trains.
        calls: How many ops ran.
        activations: How many numbers they made, or would without fused kernels.
        maps: The weights that linear maps use.
        dense: How many trainable numbers other ops read, whose gradients cannot stay factored.
        convolved: The multiplications in convolutions.
        normalised: The numbers that went through a norm over channels.
        recurrent: The multiplications in oneDNN's LSTM, of which `vmap` makes a loop of cells.
        cells: The steps of all recurrent layers.
        attended: The attention weights.
    """

    trainable: int = 0
    calls: float = 0
    activations: float = 0
    maps: tuple[LinearMap, ...] = ()
    dense: int = 0
    convolved: float = 0
    normalised: float = 0
    recurrent: float = 0
    cells: float = 0
    attended: float = 0

    def scaled(self, factor: float) -> Profile:
        """Estimate the profile for a batch that is `factor` times as large."""
        return dataclasses.replace(
            self,
            activations=self.activations * factor,
            maps=tuple(linear._replace(rows=linear.rows * factor) for linear in self.maps),
            convolved=self.convolved * factor,
            normalised=self.normalised * factor,
            recurrent=self.recurrent * factor,
            attended=self.attended * factor,
        )


class SizeCounter:
    """Makes a Profile from the ops that it is shown.

    Args:
        weights: The parameters that the ops read, the trainable ones first.
        trainable: How many of them are trainable.
    """

    def __init__(self, weights: Sequence[Tensor], trainable: int) -> None:
        self._finder = UseFinder(weights)
        self._trainable = trainable
        self._counts = Profile(trainable=sum(weight.numel() for weight in weights[:trainable]))
        self._rows: dict[int, int] = collections.defaultdict(int)
        self._dense_slots: set[int] = set()

    def profile(self) -> Profile:
        """Return the sizes of the ops so far."""
        weights = self._finder.weights
        maps = []
        for slot, rows in self._rows.items():
            weight = weights[slot]
            trainable = slot < self._trainable
            maps.append(
                LinearMap(
                    size=weight.numel(), sides=sum(weight.shape), rows=rows, trainable=trainable
                )
            )
        dense = sum(weights[slot].numel() for slot in self._dense_slots if slot < self._trainable)
        return dataclasses.replace(self._counts, maps=tuple(maps), dense=dense)

    def count(self, func: TorchFunction, args: Arguments, kwargs: Keywords, result: object) -> None:
        """Count an op that has returned `result`."""
        use = self._finder.find(func, args, kwargs)
        self._finder.follow(func, args, kwargs, result)
        if use is not None and isinstance(use.op, Linear):
            self._rows[use.slot] += math.prod(use.input.shape[:-1])

        output = result
        if isinstance(result, tuple) and result:
            output = result[0]
        if not isinstance(output, Tensor) or output.is_nested:
            return
        self._counts.calls += 1
        leaves, _ = pytrees.flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if inputs and functorch.storage_id(inputs[0]) == functorch.storage_id(output):
            return
        self._counts.activations += output.numel()
        self._count_layer(func, inputs, output)

        slots = self._slots_read(inputs)
        if use is not None and not isinstance(use.op, Convolution):
            slots.discard(use.slot)
        self._dense_slots |= slots

    def _slots_read(self, inputs: list[Tensor]) -> set[int]:
        slots = set()
        for tensor in inputs:
            slot = self._finder.slot_of(tensor)
            if slot is None:
                slot = self._finder.slot_of(engine.view_base(tensor))
            if slot is not None:
                slots.add(slot)
        return slots

    def _count_layer(self, func: TorchFunction, inputs: list[Tensor], output: Tensor) -> None:
        counts = self._counts
        if func in CONVOLUTIONS:
            counts.convolved += output.numel() * math.prod(inputs[1].shape[1:])
        elif func in TRANSPOSED_CONVOLUTIONS:
            counts.convolved += inputs[0].numel() * math.prod(inputs[1].shape[1:])
        elif func in _NORMS:
            counts.normalised += output.numel()
        elif func is F.scaled_dot_product_attention:
            keys = inputs[1]
            attention_weights = math.prod(output.shape[:-1]) * keys.shape[-2]
            counts.attended += attention_weights
            counts.activations += 3 * attention_weights
        elif func in RECURRENT_LAYERS:
            self._count_recurrent(func, inputs, output)

    def _count_recurrent(self, func: TorchFunction, inputs: list[Tensor], output: Tensor) -> None:
        # Each layer and direction has two matrices. The hidden state is `[layers, batch, size]`.
        matrices = [tensor for tensor in inputs[2:] if tensor.ndim == 2]
        hidden = next(tensor for tensor in inputs[1:] if tensor.ndim == 3)
        rows = math.prod(output.shape[:-1])
        steps = rows // max(hidden.shape[1], 1)
        self._counts.cells += steps * len(matrices) // 2
        self._counts.activations += 3 * rows * sum(map(len, matrices))
        if func is torch.lstm and output.dtype == torch.float32:
            self._counts.recurrent += rows * sum(matrix.numel() for matrix in matrices)
