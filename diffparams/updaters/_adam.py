"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams.updaters._rule import Hyper, Rule, Slots, bias_correction, is_on, safe_sqrt


class Adam(Rule):
    """`torch.optim.Adam`, with meta-gradients that stay finite where a gradient is zero.

    Example:
        >>> adam = dp.updaters.Adam(lr=nn.Parameter(torch.tensor(0.25)))
        >>> params = {"w": torch.tensor(1.0)}
        >>> params, state = adam.update({"w": torch.tensor(4.0)}, adam.init(params), params)
        >>> params["w"].backward()
        >>> adam.lr.grad
        tensor(-1.)
    """

    beta1: Hyper
    beta2: Hyper

    def __init__(
        self,
        lr: Hyper = 1e-3,
        betas: tuple[Hyper, Hyper] = (0.9, 0.999),
        eps: Hyper = 1e-8,
        weight_decay: Hyper = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__()
        if len(betas) != 2:
            raise ValueError(f"betas must be a pair, but has {len(betas)} entries.")
        self._hypers(lr=lr, eps=eps, weight_decay=weight_decay)
        self._hypers(beta1=betas[0], beta2=betas[1], below=1)
        self.amsgrad, self.maximize = amsgrad, maximize
        self.decoupled_weight_decay = decoupled_weight_decay

    @property
    def betas(self) -> tuple[Hyper, Hyper]:
        """`(beta1, beta2)`, which are attributes of their own so that each can be a Parameter."""
        return self.beta1, self.beta2

    def _slots(self) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * self.amsgrad)

    def _step(self, param: Tensor, grad: Tensor, state: Slots, h: Any) -> tuple[Tensor, Slots]:
        grad = -grad if self.maximize else grad
        if is_on(h.weight_decay) and self.decoupled_weight_decay:
            param = param * (1 - h.lr * h.weight_decay)
        elif is_on(h.weight_decay):
            grad = grad + h.weight_decay * param
        step = state["step"] + 1
        mean = h.beta1 * state["exp_avg"] + (1 - h.beta1) * grad
        square = h.beta2 * state["exp_avg_sq"] + (1 - h.beta2) * grad * grad
        new = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
        scale = safe_sqrt(square) * bias_correction(h.beta2, step, param).rsqrt() + h.eps
        return param - h.lr / bias_correction(h.beta1, step, param) * mean / scale, new


class AdamW(Adam):
    """`torch.optim.AdamW`: Adam whose weight decay acts on the weights, not on the gradient."""

    def __init__(
        self,
        lr: Hyper = 1e-3,
        betas: tuple[Hyper, Hyper] = (0.9, 0.999),
        eps: Hyper = 1e-8,
        weight_decay: Hyper = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True
        )
