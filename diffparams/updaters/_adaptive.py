"""Rules that give each weight a step size of its own, without Adam's bias corrections."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from diffparams.updaters._formulas import at_least, at_most, average, decayed, smooth_root
from diffparams.updaters._hypers import (
    FLAG,
    NON_NEGATIVE,
    Domain,
    Flag,
    Hyper,
    Options,
    Scalar,
    is_on,
)
from diffparams.updaters._rule import Coefficients, Rule, Shapes, Slots, Stepped

_UNIT = Domain("in [0, 1]", lambda x: 0 <= x <= 1)
_AT_START = Domain(schedulable=False)


class RMSprop(Rule):
    """`torch.optim.RMSprop`: divide by the root of a running mean square.

    With `v = alpha * v + (1 - alpha) * grad^2`, the step is
    `lr * grad / (sqrt(v + eps_root) + eps)`.
    """

    _OPTIONS: ClassVar = Rule._OPTIONS | {
        "alpha": NON_NEGATIVE,
        "eps": NON_NEGATIVE,
        "eps_root": NON_NEGATIVE,
        "momentum": NON_NEGATIVE,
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

    def _slots(self, shape: tuple[int, ...], options: Options) -> Shapes:
        slots = {"step": (), "square_avg": shape}
        if is_on(options.momentum):
            slots["momentum_buffer"] = shape
        if options.centered:
            slots["grad_avg"] = shape
        return slots

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        param, grad = decayed(param, grad, options)
        spread = average(state["square_avg"], grad * grad, options.alpha)
        new = {"square_avg": spread}
        if options.centered:
            mean = average(state["grad_avg"], grad, options.alpha)
            new["grad_avg"] = mean
            spread = spread - mean * mean
        direction = grad / (smooth_root(spread, options) + options.eps)
        if is_on(options.momentum):
            direction = options.momentum * state["momentum_buffer"] + direction
            new["momentum_buffer"] = direction
        return param - options.lr * direction, new


class Adagrad(Rule):
    """`torch.optim.Adagrad`: divide by the root of the sum of all squared gradients.

    With `s = s + grad^2`, the step is `lr * grad / (sqrt(s + eps_root) + eps)`.
    """

    _OPTIONS: ClassVar = Rule._OPTIONS | {
        "lr_decay": NON_NEGATIVE,
        "initial_accumulator_value": _AT_START,
        "eps": NON_NEGATIVE,
        "eps_root": NON_NEGATIVE,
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

    def _slots(self, shape: tuple[int, ...], options: Options) -> Shapes:
        return {"step": (), "sum": shape}

    def _initial(self, options: Options) -> dict[str, Scalar]:
        return {"sum": options.initial_accumulator_value}

    def _coefficients(self, t: Tensor, options: Options) -> Coefficients:
        return (options.lr / (1 + (t - 1) * options.lr_decay),)

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        param, grad = decayed(param, grad, options)
        total = state["sum"] + grad * grad
        (lr,) = coefs
        return param - lr * (grad / (smooth_root(total, options) + options.eps)), {"sum": total}


class Adadelta(Rule):
    """`torch.optim.Adadelta`: scale by the size of recent steps over that of recent gradients.

    With the running mean squares `u` of the directions and `v` of the gradients, the direction is
    `sqrt(u + eps) / sqrt(v + eps) * grad`, and the step is `lr` times that.
    """

    _OPTIONS: ClassVar = Rule._OPTIONS | {"rho": _UNIT, "eps": NON_NEGATIVE}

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

    def _slots(self, shape: tuple[int, ...], options: Options) -> Shapes:
        return {"step": (), "square_avg": shape, "acc_delta": shape}

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        param, grad = decayed(param, grad, options)
        square = average(state["square_avg"], grad * grad, options.rho)
        delta = (state["acc_delta"] + options.eps).sqrt() / (square + options.eps).sqrt() * grad
        past = average(state["acc_delta"], delta * delta, options.rho)
        return param - options.lr * delta, {"square_avg": square, "acc_delta": past}


class Rprop(Rule):
    """`torch.optim.Rprop`: follow the gradient's sign, with steps that grow while it stays.

    Only signs count, so no meta-gradient flows through the gradients. `lr` is the first step size.
    """

    _OPTIONS: ClassVar = {
        "lr": _AT_START,
        "eta_minus": Domain("in (0, 1)", lambda x: 0 < x < 1),
        "eta_plus": Domain("above 1", lambda x: x > 1),
        "step_size_min": NON_NEGATIVE,
        "step_size_max": NON_NEGATIVE,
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

    def _slots(self, shape: tuple[int, ...], options: Options) -> Shapes:
        return {"step": (), "prev": shape, "step_size": shape}

    def _initial(self, options: Options) -> dict[str, Scalar]:
        return {"step_size": options.lr}

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        trend = grad * state["prev"]
        size = state["step_size"]
        size = torch.where(trend > 0, options.eta_plus * size, size)
        size = torch.where(trend < 0, options.eta_minus * size, size)
        size = at_most(at_least(size, options.step_size_min), options.step_size_max)
        grad = grad.masked_fill(trend < 0, 0)
        return param - size * grad.sign(), {"prev": grad, "step_size": size}
