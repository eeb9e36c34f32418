"""A backward pass that frees each input, output and cotangent as soon as it has been used.

`torch.autograd.grad` holds all three until it returns: the inputs as leaves, and the others as its
arguments. Everything here is for plain autograd only.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from diffparams._ops.derivatives import Grads, seeded_root
from diffparams._torch.engine import FunctionContext


class GraphInputs:
    """The start of a graph that holds an input only where an op has saved it.

    Args:
        wanted: For each input, whether its gradient is wanted.
    """

    def __init__(self, wanted: Sequence[bool]) -> None:
        self._wanted = wanted
        self._only_leaf = torch.zeros((), device="cpu", requires_grad=True)
        self._grads: Grads = []

    def take(self, inputs: list[Tensor]) -> list[Tensor]:
        """Return `inputs`, of which the wanted ones now require grad, and empty the list."""
        tensors = list(inputs)
        inputs.clear()
        places = list(itertools.compress(range(len(tensors)), self._wanted))
        if places:
            chosen = [tensors[place] for place in places]
            variables = _CollectGrads.apply(self._grads, self._only_leaf, *chosen)
            for place, variable in zip(places, variables, strict=True):
                tensors[place] = variable
        return tensors

    def gradients(self, outputs: list[Tensor], cotangents: Grads) -> Grads:
        """Return a gradient or None for each input. It empties both lists and frees the graph."""
        self._grads.clear()
        root = seeded_root(outputs, cotangents)
        if root is not None:
            torch.autograd.grad(root, self._only_leaf, allow_unused=True)
        collected = iter(self._grads)
        grads = [next(collected, None) if is_wanted else None for is_wanted in self._wanted]
        self._grads.clear()
        return grads


def placeholder(tensor: Tensor) -> Tensor:
    """Return a tensor with the same place in the graph, and one NaN in place of its memory."""
    return _Placeholder.apply(tensor)


class _CollectGrads(torch.autograd.Function):
    """The identity, whose backward pass puts the gradients into a list."""

    @staticmethod
    def forward(
        ctx: FunctionContext, grads: Grads, leaf: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.grads = grads
        ctx.set_materialize_grads(False)
        # Autograd refuses a write to an input that comes back as it is, as it does to a leaf.
        return tuple(
            tensor if tensor.layout == torch.strided else tensor.detach() for tensor in tensors
        )

    @staticmethod
    def backward(ctx: FunctionContext, *grads: Tensor | None) -> tuple[None, ...]:
        ctx.grads[:] = grads
        return (None,) * (2 + len(grads))


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionContext, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_full((), torch.nan).expand(tensor.shape)

    @staticmethod
    def backward(ctx: FunctionContext, *grads: Tensor | None) -> Tensor | None:
        return grads[0]
