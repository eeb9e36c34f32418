"""A backward pass that frees each input, output and cotangent as soon as it is spent.

`torch.autograd.grad` holds all three until it returns: the first as leaves, the others as its
arguments. These are for plain autograd alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Grads = list[Tensor | None]


class Variables:
    """The start of a graph, which holds an input only where an op has saved it."""

    def __init__(self, wanted: Sequence[bool]) -> None:
        self._wanted = wanted
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._found: Grads = []

    def take(self, inputs: list[Tensor]) -> list[Tensor]:
        """`inputs`, of which the wanted ones now require grad. It empties the list."""
        chosen = [tensor for tensor, wanted in zip(inputs, self._wanted, strict=True) if wanted]
        made = iter(_Source.apply(self._found, self._anchor, *chosen) if chosen else ())
        own = [next(made) if wanted else t for t, wanted in zip(inputs, self._wanted, strict=True)]
        inputs.clear()
        return own

    def gradients(self, root: Tensor | None) -> Grads:
        """Those of `root` by the inputs. It uses the graph up."""
        self._found.clear()
        if root is not None:
            torch.autograd.grad(root, self._anchor, allow_unused=True)
        found = iter(self._found)
        grads = [next(found, None) if wanted else None for wanted in self._wanted]
        self._found.clear()
        return grads


def root(outputs: list[Any], cotangents: Grads) -> Tensor | None:
    """A scalar whose backward pass gives each output its cotangent. It empties both lists."""
    pairs = zip(outputs, cotangents, strict=True)
    used = [(out, c) for out, c in pairs if c is not None and out is not None and out.requires_grad]
    outputs.clear()
    cotangents.clear()
    with torch.enable_grad():
        return _Seed.apply([c for _, c in used], *(out for out, _ in used)) if used else None


def hollow(tensor: Tensor) -> Tensor:
    """A stand-in with the tensor's place in the graph, and NaN in place of its memory."""
    return _Hollow.apply(tensor)


class _Source(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, found: Grads, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.found = found
        ctx.set_materialize_grads(False)
        # Autograd refuses a write to an input that comes back as it is, as it does to a leaf.
        return tuple(t if t.layout == torch.strided else t.detach() for t in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        ctx.found[:] = grads
        return (None,) * (2 + len(grads))


class _Seed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cotangents: Grads, *outputs: Tensor) -> Tensor:
        ctx.cotangents = cotangents
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        cotangents, ctx.cotangents = ctx.cotangents, None
        return None, *cotangents


class _Hollow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_full((), torch.nan).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensor | None:
        return grads[0]
