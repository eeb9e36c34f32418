"""Rules that give each weight a step size of its own, without Adam's bias corrections."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from diffparams.updaters._formulas import at_least, at_most, average, decayed, smooth_root
from diffparams.updaters._hypers import FLAG, RATE, Domain, Flag, Hyper, Scalar, is_on
from diffparams.updaters._rule import Rule, Shapes, Slots, Stepped

_UNIT = Domain("in [0, 1]", lambda x: 0 <= x <= 1)
_AT_START = Domain(schedulable=False)


class RMSprop(Rule):
    """`torch.optim.RMSprop`: divide by the root of a running mean square.

    With `v = alpha * v + (1 - alpha) * grad^2`, the step is
    `lr * grad / (sqrt(v + eps_root) + eps)`.
    """

    _OPTIONS: ClassVar = Rule._OPTIONS | {
        "alpha": RATE,
        "eps": RATE,
        "eps_root": RATE,
        "momentum": RATE,
        "centered": FLAG,
    }

    def __init__(
        self,
        lr: Hyper = 1e-2,
        alpha: Hyper = 0.99,
        eps: Hyper = 1e-8,
        weight_decay: Hyper = 0,
        momentum: Hyper = 0,
        centered: Flag = False,
        *,
        maximize: Flag = False,
        eps_root: Hyper = 0.0,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            switches,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
            eps_root=eps_root,
        )

    def _slots(self, shape: tuple[int, ...], h: Any) -> Shapes:
        optional = ["momentum_buffer"] * is_on(h.momentum) + ["grad_avg"] * h.centered
        return {"step": (), "square_avg": shape} | dict.fromkeys(optional, shape)

    def _step(self, param: Tensor, grad: Tensor, state: Slots, h: Any, factors: Any) -> Stepped:
        param, grad = decayed(param, grad, h)
        spread = average(state["square_avg"], grad * grad, h.alpha)
        new = {"square_avg": spread}
        if h.centered:
            mean = new["grad_avg"] = average(state["grad_avg"], grad, h.alpha)
            spread = spread - mean * mean
        direction = grad / (smooth_root(spread, h) + h.eps)
        if is_on(h.momentum):
            direction = new["momentum_buffer"] = h.momentum * state["momentum_buffer"] + direction
        return param - h.lr * direction, new


class Adagrad(Rule):
    """`torch.optim.Adagrad`: divide by the root of the sum of all squared gradients.

    With `s = s + grad^2`, the step is `lr * grad / (sqrt(s + eps_root) + eps)`.
    """

    _OPTIONS: ClassVar = Rule._OPTIONS | {
        "lr_decay": RATE,
        "initial_accumulator_value": _AT_START,
        "eps": RATE,
        "eps_root": RATE,
    }

    def __init__(
        self,
        lr: Hyper = 1e-2,
        lr_decay: Hyper = 0,
        weight_decay: Hyper = 0,
        initial_accumulator_value: Hyper = 0,
        eps: Hyper = 1e-10,
        *,
        maximize: Flag = False,
        eps_root: Hyper = 0.0,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            switches,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
            eps_root=eps_root,
        )

    def _slots(self, shape: tuple[int, ...], h: Any) -> Shapes:
        return {"step": (), "sum": shape}

    def _initial(self, h: Any) -> dict[str, Scalar]:
        return {"sum": h.initial_accumulator_value}

    def _factors(self, t: Tensor, h: Any) -> tuple[Tensor, ...]:
        return (h.lr / (1 + (t - 1) * h.lr_decay),)

    def _step(self, param: Tensor, grad: Tensor, state: Slots, h: Any, factors: Any) -> Stepped:
        param, grad = decayed(param, grad, h)
        total = state["sum"] + grad * grad
        (lr,) = factors
        return param - lr * (grad / (smooth_root(total, h) + h.eps)), {"sum": total}


class Adadelta(Rule):
    """`torch.optim.Adadelta`: scale by the size of recent steps over that of recent gradients.

    With the running mean squares `u` of the directions and `v` of the gradients, the direction is
    `sqrt(u + eps) / sqrt(v + eps) * grad`, and the step is `lr` times that.
    """

    _OPTIONS: ClassVar = Rule._OPTIONS | {"rho": _UNIT, "eps": RATE}

    def __init__(
        self,
        lr: Hyper = 1.0,
        rho: Hyper = 0.9,
        eps: Hyper = 1e-6,
        weight_decay: Hyper = 0,
        *,
        maximize: Flag = False,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            switches, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize
        )

    def _slots(self, shape: tuple[int, ...], h: Any) -> Shapes:
        return {"step": (), "square_avg": shape, "acc_delta": shape}

    def _step(self, param: Tensor, grad: Tensor, state: Slots, h: Any, factors: Any) -> Stepped:
        param, grad = decayed(param, grad, h)
        square = average(state["square_avg"], grad * grad, h.rho)
        delta = (state["acc_delta"] + h.eps).sqrt() / (square + h.eps).sqrt() * grad
        past = average(state["acc_delta"], delta * delta, h.rho)
        return param - h.lr * delta, {"square_avg": square, "acc_delta": past}


class Rprop(Rule):
    """`torch.optim.Rprop`: follow the gradient's sign, with steps that grow while it stays.

    Only signs count, so no meta-gradient flows through the gradients. `lr` is the first step size.
    """

    _OPTIONS: ClassVar = {
        "lr": _AT_START,
        "eta_minus": Domain("in (0, 1)", lambda x: 0 < x < 1),
        "eta_plus": Domain("above 1", lambda x: x > 1),
        "step_size_min": RATE,
        "step_size_max": RATE,
        "maximize": FLAG,
    }
    _TUPLES: ClassVar = {
        "etas": ("eta_minus", "eta_plus"),
        "step_sizes": ("step_size_min", "step_size_max"),
    }

    def __init__(
        self,
        lr: Hyper = 1e-2,
        etas: tuple[Hyper, Hyper] = (0.5, 1.2),
        step_sizes: tuple[Hyper, Hyper] = (1e-6, 50),
        *,
        maximize: Flag = False,
        **switches: bool | None,
    ) -> None:
        super().__init__(switches, lr=lr, etas=etas, step_sizes=step_sizes, maximize=maximize)

    def _slots(self, shape: tuple[int, ...], h: Any) -> Shapes:
        return {"step": (), "prev": shape, "step_size": shape}

    def _initial(self, h: Any) -> dict[str, Scalar]:
        return {"step_size": h.lr}

    def _step(self, param: Tensor, grad: Tensor, state: Slots, h: Any, factors: Any) -> Stepped:
        trend, size = grad * state["prev"], state["step_size"]
        size = torch.where(trend > 0, h.eta_plus * size, size)
        size = torch.where(trend < 0, h.eta_minus * size, size)
        size = at_most(at_least(size, h.step_size_min), h.step_size_max)
        grad = grad.masked_fill(trend < 0, 0)
        return param - size * grad.sign(), {"prev": grad, "step_size": size}
