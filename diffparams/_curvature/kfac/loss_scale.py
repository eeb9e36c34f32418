"""Find by how much the gradients were divided between the backward pass and the step.

`GradScaler` multiplies the loss, and later divides each `.grad`. The factors come from the backward
pass itself, and must be divided too.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from diffparams._utils.numerics import widen


class ArrivedGradients:
    """Keeps a copy of some weights' gradients as the backward passes gave them."""

    def __init__(self) -> None:
        self._totals: dict[Tensor, Tensor] = {}
        # A weight holds its node only weakly, and a hook goes with the node.
        self._hooks: dict[Tensor, tuple[Node, RemovableHandle]] = {}

    def follow(self, weight: Tensor) -> None:
        """Add up all the gradients that reach `weight` from now on."""
        if weight not in self._hooks:
            node = get_gradient_edge(weight).node
            hook = functools.partial(_add_arrival, self._totals, weight)
            self._hooks[weight] = node, node.register_prehook(hook)

    def clear(self) -> None:
        """Forget the gradients, and follow no weight."""
        for _, handle in self._hooks.values():
            handle.remove()
        self._hooks.clear()
        self._totals.clear()

    def products(self, zero: Tensor) -> Tensor:
        """Return `[<arrived, grad>, <grad, grad>]` over the weights' present `.grad`.

        The sum of these over the ranks is right also if DDP has averaged each `.grad`.

        Args:
            zero: A zero of the result's dtype and device.
        """
        total = zero.expand(2)
        for weight, arrived in self._totals.items():
            if weight.grad is not None:
                grad = widen(weight.grad.to_dense())
                products = torch.stack([(arrived * grad).sum(), (grad * grad).sum()])
                total = total + products.to(total)
        return total


def _add_arrival(
    totals: dict[Tensor, Tensor], weight: Tensor, grads: Sequence[Tensor | None]
) -> None:
    (grad,) = grads
    if grad is None:
        return
    grad = widen(grad.detach().to_dense())
    # `module.zero_grad()` discards a batch without telling the optimiser.
    if weight.grad is None or weight not in totals:
        totals[weight] = grad.clone()
    else:
        totals[weight] += grad


def loss_scale(products: Tensor) -> Tensor:
    """Return the number by which the gradients were divided, from `ArrivedGradients.products`."""
    arrived, present = products.unbind()
    # A gradient that has grown has had something added to it, which says nothing of the scale.
    return (arrived / present).nan_to_num(nan=1, posinf=1).clamp(min=1)
