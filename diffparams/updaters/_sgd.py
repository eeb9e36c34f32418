"""Stochastic gradient descent and its averaged form."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from diffparams.updaters._formulas import at_least, average, decayed, minus, plus
from diffparams.updaters._hypers import (
    FLAG,
    NON_NEGATIVE,
    REAL,
    Flag,
    Hyper,
    Options,
    Scalar,
    is_mapping,
    is_on,
    per_tensor,
)
from diffparams.updaters._rule import Coefficients, Rule, Shapes, Slots, Stepped


class SGD(Rule):
    """`torch.optim.SGD`, differentiable by the weights and by any hyperparameter that is a tensor.

    In every optimiser here, a hyperparameter may be a number, a 0-d tensor or Parameter, a mapping
    from parameter names, or a function of the step.

    With `v = momentum * v + grad`, the step is `lr * v`.

    Example:
        >>> sgd = dp.updaters.SGD(lr=0.5)
        >>> params = {"w": torch.tensor(1.0)}
        >>> sgd.update({"w": torch.tensor(4.0)}, sgd.init(params), params)[0]
        {'w': tensor(-1.)}
    """

    _OPTIONS: ClassVar = Rule._OPTIONS | {
        "momentum": NON_NEGATIVE,
        "dampening": REAL,
        "nesterov": FLAG,
    }
    _LINEAR: ClassVar = True

    def __init__(
        self,
        lr: Hyper = 1e-3,
        momentum: Hyper = 0,
        dampening: Hyper = 0,
        weight_decay: Hyper = 0,
        nesterov: Flag = False,
        *,
        maximize: Flag = False,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            switches,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )
        if nesterov is True and not is_mapping(dampening):
            _check_nesterov(self)

    def _slots(self, shape: tuple[int, ...], options: Options) -> Shapes:
        if options.nesterov:
            _check_nesterov(options)
        if not is_on(options.momentum):
            return {}
        if is_on(options.dampening):
            return {"momentum_buffer": shape, "step": ()}
        return {"momentum_buffer": shape}

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        param, grad = decayed(param, grad, options)
        if not is_on(options.momentum):
            return minus(param, options.lr, grad), {}
        push = grad
        if is_on(options.dampening):
            # torch.optim dampens neither the first gradient, nor any if there is no momentum.
            is_whole = state["step"] == 0
            if isinstance(options.momentum, Tensor):
                is_whole = is_whole | (options.momentum == 0)
            push = torch.where(is_whole, grad, (1 - options.dampening) * grad)
        velocity = plus(push, options.momentum, state["momentum_buffer"])
        direction = velocity
        if options.nesterov:
            direction = plus(grad, options.momentum, velocity)
        return minus(param, options.lr, direction), {"momentum_buffer": velocity}


def _check_nesterov(options: Options | SGD) -> None:
    if not is_on(options.momentum) or is_on(options.dampening):
        raise ValueError("nesterov=True needs a momentum and no dampening.")


class ASGD(Rule):
    """`torch.optim.ASGD`. The averaged weights are `state[name]["ax"]`.

    Step `t`, counted from 0, has the rate `lr / (1 + lambd * lr * t)^alpha`.

    Example:
        >>> asgd = dp.updaters.ASGD(lr=0.5, lambd=0)
        >>> params = {"w": torch.tensor(1.0)}
        >>> asgd.update({"w": torch.tensor(4.0)}, asgd.init(params), params)[1]["w"]["ax"]
        tensor(-1.)
    """

    _OPTIONS: ClassVar = Rule._OPTIONS | {
        "lr": per_tensor(),
        "lambd": per_tensor(REAL),
        "alpha": per_tensor(REAL),
        "t0": per_tensor(),
    }

    def __init__(
        self,
        lr: Hyper = 1e-2,
        lambd: Hyper = 1e-4,
        alpha: Hyper = 0.75,
        t0: Hyper = 1e6,
        weight_decay: Hyper = 0,
        *,
        maximize: Flag = False,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            switches,
            lr=lr,
            lambd=lambd,
            alpha=alpha,
            t0=t0,
            weight_decay=weight_decay,
            maximize=maximize,
        )

    def _slots(self, shape: tuple[int, ...], options: Options) -> Shapes:
        return {"step": (), "eta": (), "mu": (), "ax": shape}

    def _initial(self, options: Options) -> dict[str, Scalar]:
        return {"eta": options.lr, "mu": 1}

    def _coefficients(self, t: Tensor, options: Options) -> Coefficients:
        eta = options.lr / (1 + t * options.lambd * options.lr) ** options.alpha
        mu = 1 / at_least(t - options.t0, 1)
        return eta, mu

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        param, grad = decayed(param, grad, options)
        param = param * (1 - options.lambd * state["eta"]) - state["eta"] * grad
        eta, mu = coefs
        return param, {"eta": eta, "mu": mu, "ax": average(state["ax"], param, 1 - state["mu"])}
