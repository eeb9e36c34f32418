"""The kinds of term beside `LowRank`. Each one's `dense()` has the shape `[clients, *shape]`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from diffparams._ops.low_rank import LowRank
from diffparams._ops.uses import Convolution, channels_last
from diffparams._torch import kernels
from diffparams._utils import call_context

_MULTIPLICATIONS_WORTH_A_CALL = 2**21
"""From so many for each client, one call per client costs less than regrouping the activations."""


class Dense(NamedTuple):
    """The gradients themselves."""

    grad: Tensor

    def dense(self) -> Tensor:
        return self.grad


class Rows(NamedTuple):
    """The gradients of a table from lookups: `rows[c, t]` is added to the row `ids[c, t]`.

    Attributes:
        ids: The rows that were looked up, `[clients, lookups]`.
        rows: Their gradients, `[clients, lookups, width]`.
        height: The number of rows of the table.
    """

    ids: Tensor
    rows: Tensor
    height: int

    def dense(self) -> Tensor:
        count, _, width = self.rows.shape
        table_starts = self.height * torch.arange(count, device=self.ids.device)
        places = (self.ids + table_starts[:, None]).reshape(-1)
        tables = self.rows.new_zeros(count * self.height, width)
        tables = tables.index_add(0, places, self.rows.reshape(-1, width))
        return tables.view(count, self.height, width)


class Tied(NamedTuple):
    """The gradients of a table that is also a linear map, as a language model's tied head is."""

    linear: LowRank
    lookup: Rows

    def dense(self) -> Tensor:
        grads = self.linear.dense()
        places = self.lookup.ids[..., None].expand_as(self.lookup.rows)
        if call_context.is_eager():
            return grads.scatter_add_(1, places, self.lookup.rows)
        return grads.scatter_add(1, places, self.lookup.rows)


class Patches(NamedTuple):
    """The gradients of a convolution's weight.

    Attributes:
        input: The convolution's input, `[clients, images, channels, ...]`.
        grad: The gradient of its output, with the same axes.
        op: Its options.
        shape: The shape of the weight.
    """

    input: Tensor
    grad: Tensor
    op: Convolution
    shape: tuple[int, ...]

    def dense(self) -> Tensor:
        count = len(self.input)
        multiplications = math.prod(self.grad.shape[1:]) * math.prod(self.shape[1:])
        is_worth_a_call = count == 1 or multiplications >= _MULTIPLICATIONS_WORTH_A_CALL
        if is_worth_a_call and self.input.is_cpu and call_context.is_eager():
            clients = zip(self.input, self.grad, strict=True)
            return torch.stack([self._weight_grad(input, grad, count=1) for input, grad in clients])

        input = _clients_as_groups(self.input)
        grad = _clients_as_groups(self.grad)
        return self._weight_grad(input, grad, count=count).unflatten(0, (count, -1))

    def _weight_grad(self, input: Tensor, grad: Tensor, *, count: int) -> Tensor:
        """Return the weight's gradient for `count` clients that lie along the channels."""
        weight = grad.new_empty(count * self.shape[0], *self.shape[1:])
        if input.is_cpu and input.ndim == 4:
            # The weight's layout decides which kernel runs, and channels last is the quick one.
            weight = weight.view(len(weight), *weight.shape[2:], weight.shape[1]).movedim(-1, 1)
        op = self.op._replace(groups=count * self.op.groups)
        _, weight_grad = kernels.convolution_backward(
            grad, input, weight, op, by_input=False, by_weight=True
        )
        assert weight_grad is not None
        return weight_grad


def _clients_as_groups(tensor: Tensor) -> Tensor:
    """Turn `[clients, images, channels, ...]` into `[images, clients * channels, ...]`."""
    grouped = tensor.movedim((0, 2), (-2, -1)).flatten(-2)
    return channels_last(grouped.movedim(-1, 1))


Compact: TypeAlias = Dense | LowRank | Rows | Tied
"""A term that can be the whole of a parameter's gradients, and that has inner products."""

Term: TypeAlias = Compact | Patches

Terms: TypeAlias = Sequence[Term]
"""The addends of one parameter's gradients. There may be none if the loss does not use it."""
