"""Stochastic gradient descent."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams.updaters._rule import Hyper, Rule, Slots, is_on


class SGD(Rule):
    """`torch.optim.SGD`, differentiable by the weights and by any hyperparameter that is a tensor.

    Example:
        >>> sgd = dp.updaters.SGD(lr=0.5)
        >>> params = {"w": torch.tensor(1.0)}
        >>> sgd.update({"w": torch.tensor(4.0)}, sgd.init(params), params)[0]
        {'w': tensor(-1.)}
    """

    momentum: Hyper
    dampening: Hyper

    def __init__(
        self,
        lr: Hyper = 1e-3,
        momentum: Hyper = 0,
        dampening: Hyper = 0,
        weight_decay: Hyper = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__()
        self._hypers(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        if nesterov and (not is_on(momentum) or is_on(dampening)):
            raise ValueError("nesterov=True needs a momentum and no dampening.")
        self.nesterov, self.maximize = nesterov, maximize

    def _slots(self) -> tuple[str, ...]:
        if not is_on(self.momentum):
            return ()
        return ("momentum_buffer", "step") if is_on(self.dampening) else ("momentum_buffer",)

    def _step(self, param: Tensor, grad: Tensor, state: Slots, h: Any) -> tuple[Tensor, Slots]:
        grad = -grad if self.maximize else grad
        if is_on(h.weight_decay):
            grad = grad + h.weight_decay * param
        if not is_on(h.momentum):
            return param - h.lr * grad, {}
        new, push = {}, grad
        if is_on(h.dampening):
            # torch.optim does not dampen the first gradient.
            push = torch.where(state["step"] == 0, grad, (1 - h.dampening) * grad)
            new["step"] = state["step"] + 1
        velocity = new["momentum_buffer"] = h.momentum * state["momentum_buffer"] + push
        return param - h.lr * (grad + h.momentum * velocity if self.nesterov else velocity), new
