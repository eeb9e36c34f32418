"""The standard form of a weight's use: `op(input, weight, bias)`, for three kinds of op."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.watch import Arguments, Keywords
from diffparams._torch import functorch

_SHARED_PARAMETERS = ("input", "weight", "bias", "stride", "padding")


class Linear(NamedTuple):
    """A map of the input's last axis. The weight is `[out, in]`, or `[in, out]` if `transposed`."""

    transposed: bool

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.transposed:
            weight = weight.t()
        return F.linear(input, weight, bias)


def convolution_parameters(*, transposed: bool) -> tuple[str, ...]:
    """Return the names of the parameters of `F.conv2d` or `F.conv_transpose2d`, in order."""
    if transposed:
        return (*_SHARED_PARAMETERS, "output_padding", "groups", "dilation")
    return (*_SHARED_PARAMETERS, "dilation", "groups")


def convolution_arguments(args: Arguments, kwargs: Keywords, *, transposed: bool) -> Keywords:
    """Return the arguments of one of `F`'s convolutions by name."""
    return dict(zip(convolution_parameters(transposed=transposed), args, strict=False), **kwargs)


def _per_axis(option: int | tuple[int, ...] | list[int], rank: int) -> tuple[int, ...]:
    if not isinstance(option, tuple | list):
        option = (option,)
    if len(option) == 1:
        return tuple(option) * rank
    return tuple(option)


class Convolution(NamedTuple):
    """The options of `torch.convolution`, in its order. The input always has a batch axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @classmethod
    def from_arguments(cls, arguments: Keywords, rank: int, *, transposed: bool) -> Convolution:
        """Read `convolution_arguments`. A padding of "same" or "valid" is left to the caller."""
        return cls(
            stride=_per_axis(arguments.get("stride", 1), rank),
            padding=_per_axis(arguments.get("padding", 0), rank),
            dilation=_per_axis(arguments.get("dilation", 1), rank),
            transposed=transposed,
            output_padding=_per_axis(arguments.get("output_padding", 0), rank),
            groups=arguments.get("groups", 1),
        )

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(input, weight, bias, *self)


class Lookup(NamedTuple):
    """A lookup of the rows that the input names. The row `padding_idx` gets no gradient."""

    padding_idx: int | None = None

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_idx is not None:
            return F.embedding(input, weight, self.padding_idx)
        rows = weight.index_select(0, input.reshape(-1))
        return rows.reshape(*input.shape, weight.shape[1])


Op: TypeAlias = Linear | Convolution | Lookup


class Use(NamedTuple):
    """One call of a torch function that applies a weight.

    The use's *output* is `op(input, weight, bias)`. The last four fields say how the call's
    *result* differs from that.

    Attributes:
        slot: The weight's position among those that are watched.
        bias: A vector that the same call adds. It may be watched too.
        cast_to: The dtype of the weight in the call, if it was cast on the way there.
        flipped: Whether the weight was the left operand, so that the result is `output.mT`.
        place: The axis of the result that is the output's last one, as `einsum` may move it.
        unbatched: Whether a convolution got one image, so that the result is `output[0]`.
        addend: What `addmm` adds to the output, if that is no bias.
    """

    op: Op
    slot: int
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    cast_to: torch.dtype | None = None
    flipped: bool = False
    place: int = -1
    unbatched: bool = False
    addend: Tensor | None = None

    def result(self, output: Tensor) -> Tensor:
        """Return what the call gives, from the output of the standard form."""
        if self.flipped:
            output = output.mT.contiguous()
        if self.place != -1:
            output = output.movedim(-1, self.place).contiguous()
        if self.unbatched:
            output = output[0]
        if self.addend is not None:
            output = output + self.addend
        return output

    def output_grad(self, result_grad: Tensor) -> Tensor:
        """Return the gradient of the standard form's output, from that of the call's result."""
        if self.flipped:
            return result_grad.mT
        if self.place != -1:
            return result_grad.movedim(self.place, -1)
        if self.unbatched:
            return result_grad[None]
        return result_grad


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    """Return the rows of `table` that the vector `ids` names, by the op that suits `vmap`."""
    if functorch.is_batched(table):
        # With stacked tables, `embedding` would take an id past the end from the next client's.
        return table.index_select(0, ids)
    # `index_select` would give each client a gradient of the whole table.
    return torch.embedding(table, ids)


def channels_last(images: Tensor) -> Tensor:
    """Return `images` with the channels last in memory.

    Unlike `contiguous(memory_format=...)` it works under `vmap`, and gives the strides of that
    format even for one channel.
    """
    moved = images.movedim(1, -1)
    return moved.contiguous().view(-1).view(moved.shape).movedim(-1, 1)
