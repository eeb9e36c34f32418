"""From a pytree of inputs to unit tangents, and from the outputs' tangents back to Jacobians."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._loops.tangents import Tangents
from diffparams._model import trees
from diffparams._model.trees import TreeSpec
from diffparams._utils.numerics import is_differentiable


class Basis:
    """One direction for each element of the floating-point tensors of the tree `name`.

    Of a Model or module, only the trainable parameters count.
    """

    def __init__(self, tree: Any, name: str) -> None:
        self.name = name
        self._tensors, self._skeleton = trees.split(tree)
        self._places = {}
        self.count = 0
        varied = self._skeleton.in_group("params", outside=True)
        for index in (index for index, flag in enumerate(varied) if flag):
            tensor = self._tensors[index]
            if tensor.is_complex():
                raise TypeError(
                    f"{self._skeleton.paths(name)[index]} is complex. "
                    "Pass torch.view_as_real() of it, to differentiate by both parts."
                )
            if tensor.is_floating_point():
                self._places[index] = self.count
                self.count += tensor.numel()
        if not self.count:
            other = "args" if name == "carry" else "carry"
            raise ValueError(
                f"{name} holds no floating-point tensor or trainable parameter to differentiate "
                f"by. Make it one, as in torch.tensor(1.0), or pass wrt={other!r}."
            )
        self.mapped = self.count > 1
        self.nbytes = sum(_nbytes(self._tensors[index]) for index in self._places)

    def tangents(self) -> Tangents:
        """The rows of the identity matrix, cut into the inputs' shapes."""
        tangents: Tangents = [None] * len(self._tensors)
        for index, start in self._places.items():
            tensor = self._tensors[index]
            options: Any = {"dtype": tensor.dtype, "device": tensor.device}
            if self.mapped:
                rows = torch.zeros(self.count, tensor.numel(), **options)
                rows.diagonal(-start).fill_(1)
                tangents[index] = rows.view(self.count, *tensor.shape)
            else:
                tangents[index] = torch.ones(tensor.shape, **options)
        return tangents

    def jacobians(self, ys: Sequence[Tensor], like: TreeSpec, tangents: Tangents) -> Any:
        """The tree `like`, with the input tree of `y.shape + input.shape` in place of each `y`."""
        return like.like_gradients(list(map(self._jacobian, ys, tangents)))

    def _jacobian(self, y: Tensor, tangent: Tensor | None) -> Any:
        if not is_differentiable(y):
            return None
        blocks: list[Tensor | None] = [None] * len(self._tensors)
        for index, start in self._places.items():
            input = self._tensors[index]
            if tangent is None or not input.numel():
                blocks[index] = y.new_zeros(y.shape + input.shape)
            else:
                own = (
                    tangent.narrow(0, start, input.numel()).movedim(0, -1)
                    if self.mapped
                    else tangent
                )
                blocks[index] = own.reshape(y.shape + input.shape).contiguous()
        return self._skeleton.like_gradients(blocks)


def _nbytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def size_of(tree: Any) -> int:
    """The bytes that the tree's floating-point tensors take."""
    return sum(_nbytes(t) for t in trees.split(tree)[0] if is_differentiable(t))
