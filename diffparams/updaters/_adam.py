"""Adam and its variants."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from diffparams._utils.numerics import safe_sqrt
from diffparams.updaters._formulas import average, decayed, smooth_root
from diffparams.updaters._hypers import (
    DECAY,
    FLAG,
    NON_NEGATIVE,
    Flag,
    Hyper,
    Options,
    Scalar,
    is_on,
    per_tensor,
)
from diffparams.updaters._rule import Coefficients, Rule, Shapes, Slots, Stepped


class _MomentRule(Rule):
    """A rule on running averages of the gradient and of its size."""

    _OPTIONS: ClassVar = Rule._OPTIONS | {"beta1": DECAY, "beta2": DECAY, "eps": NON_NEGATIVE}
    _TUPLES: ClassVar = {"betas": ("beta1", "beta2")}

    def _slots(self, shape: tuple[int, ...], options: Options) -> Shapes:
        return {"step": (), "exp_avg": shape, "exp_avg_sq": shape}


def _moments(grad: Tensor, state: Slots, options: Options) -> tuple[Tensor, Tensor, Slots]:
    mean = average(state["exp_avg"], grad, options.beta1)
    square = average(state["exp_avg_sq"], grad * grad, options.beta2)
    return mean, square, {"exp_avg": mean, "exp_avg_sq": square}


class Adam(_MomentRule):
    """`torch.optim.Adam`, with meta-gradients that stay finite where a gradient is zero.

    With the bias-corrected moments `m` and `v`, the step is `lr * m / (sqrt(v + eps_root) + eps)`.
    An `eps_root` above zero, which torch lacks, makes training smoother; see `smoothness`.

    Example:
        >>> adam = dp.updaters.Adam(lr=nn.Parameter(torch.tensor(0.25)))
        >>> params = {"w": torch.tensor(1.0)}
        >>> params, state = adam.update({"w": torch.tensor(4.0)}, adam.init(params), params)
        >>> params["w"].backward()
        >>> adam.lr.grad
        tensor(-1.0000)
    """

    _OPTIONS: ClassVar = _MomentRule._OPTIONS | {
        "eps_root": NON_NEGATIVE,
        "amsgrad": FLAG,
        "decoupled_weight_decay": FLAG,
    }

    def __init__(
        self,
        lr: Hyper = 1e-3,
        betas: tuple[Hyper, Hyper] = (0.9, 0.999),
        eps: Hyper = 1e-8,
        weight_decay: Hyper = 0,
        amsgrad: Flag = False,
        *,
        maximize: Flag = False,
        eps_root: Hyper = 0.0,
        decoupled_weight_decay: Flag = False,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            switches,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            eps_root=eps_root,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _slots(self, shape: tuple[int, ...], options: Options) -> Shapes:
        slots = super()._slots(shape, options)
        if options.amsgrad:
            slots["max_exp_avg_sq"] = shape
        return slots

    def _coefficients(self, t: Tensor, options: Options) -> Coefficients:
        # Both bias corrections are folded into the rate and `eps`.
        correction = (1 - options.beta2**t).sqrt()
        lr = options.lr * correction / (1 - options.beta1**t)
        eps = options.eps * correction
        if is_on(options.eps_root):
            return lr, eps, correction
        return lr, eps

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        param, grad = decayed(param, grad, options, decoupled=options.decoupled_weight_decay)
        mean, square, new = _moments(grad, state, options)
        if options.amsgrad:
            square = torch.maximum(state["max_exp_avg_sq"], square)
            new["max_exp_avg_sq"] = square
        # The correction is among them only if `eps_root` needs it.
        lr, eps, *correction = coefs
        return param - lr * (mean / (smooth_root(square, options, *correction) + eps)), new


class AdamW(Adam):
    """`torch.optim.AdamW`: Adam whose weight decay acts on the weights, not on the gradient.

    The weights are multiplied by `1 - lr * weight_decay`, and then take Adam's step.
    """

    def __init__(
        self,
        lr: Hyper = 1e-3,
        betas: tuple[Hyper, Hyper] = (0.9, 0.999),
        eps: Hyper = 1e-8,
        weight_decay: Hyper = 1e-2,
        amsgrad: Flag = False,
        *,
        maximize: Flag = False,
        eps_root: Hyper = 0.0,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            eps_root=eps_root,
            decoupled_weight_decay=True,
            **switches,
        )


class Adamax(_MomentRule):
    """`torch.optim.Adamax`: Adam with a running maximum in place of the mean square.

    With `u = max(beta2 * u, |grad| + eps)` and Adam's `m`, the step is `lr * m / u`.
    """

    def __init__(
        self,
        lr: Hyper = 2e-3,
        betas: tuple[Hyper, Hyper] = (0.9, 0.999),
        eps: Hyper = 1e-8,
        weight_decay: Hyper = 0,
        *,
        maximize: Flag = False,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            switches, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize
        )

    def _slots(self, shape: tuple[int, ...], options: Options) -> Shapes:
        return {"step": (), "exp_avg": shape, "exp_inf": shape}

    def _coefficients(self, t: Tensor, options: Options) -> Coefficients:
        return (options.lr / (1 - options.beta1**t),)

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        param, grad = decayed(param, grad, options)
        mean = average(state["exp_avg"], grad, options.beta1)
        peak = torch.maximum(options.beta2 * state["exp_inf"], grad.abs() + options.eps)
        (lr,) = coefs
        return param - lr * (mean / peak), {"exp_avg": mean, "exp_inf": peak}


class NAdam(_MomentRule):
    """`torch.optim.NAdam`: Adam with Nesterov momentum that warms up.

    The rule is that of Dozat (2016), as torch has it.
    """

    _OPTIONS: ClassVar = _MomentRule._OPTIONS | {
        "eps_root": NON_NEGATIVE,
        "beta1": per_tensor(DECAY),
        "momentum_decay": per_tensor(),
        "decoupled_weight_decay": FLAG,
    }

    def __init__(
        self,
        lr: Hyper = 2e-3,
        betas: tuple[Hyper, Hyper] = (0.9, 0.999),
        eps: Hyper = 1e-8,
        weight_decay: Hyper = 0,
        momentum_decay: Hyper = 4e-3,
        decoupled_weight_decay: Flag = False,
        *,
        maximize: Flag = False,
        eps_root: Hyper = 0.0,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            switches,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
            eps_root=eps_root,
        )

    def _slots(self, shape: tuple[int, ...], options: Options) -> Shapes:
        return super()._slots(shape, options) | {"mu_product": ()}

    def _initial(self, options: Options) -> dict[str, Scalar]:
        return {"mu_product": 1}

    def _coefficients(self, t: Tensor, options: Options) -> Coefficients:
        mu = options.beta1 * (1 - 0.5 * 0.96 ** (t * options.momentum_decay))
        mu_next = options.beta1 * (1 - 0.5 * 0.96 ** ((t + 1) * options.momentum_decay))
        return mu, mu_next, (1 - options.beta2**t).rsqrt()

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        param, grad = decayed(param, grad, options, decoupled=options.decoupled_weight_decay)
        mean, square, new = _moments(grad, state, options)
        mu, mu_next, unbias = coefs
        product = state["mu_product"] * mu
        new["mu_product"] = product
        ahead = (1 - mu) / (1 - product) * grad + mu_next / (1 - product * mu_next) * mean
        if is_on(options.eps_root):
            root = smooth_root(square, options, 1 / unbias)
        else:
            root = safe_sqrt(square)
        return param - options.lr * (ahead / (root * unbias + options.eps)), new


class RAdam(_MomentRule):
    """`torch.optim.RAdam`: momentum SGD until the mean square is reliable, then rectified Adam.

    The rule is that of Liu et al. (2019, arXiv 1908.03265), as torch has it.
    """

    _OPTIONS: ClassVar = _MomentRule._OPTIONS | {
        "eps_root": NON_NEGATIVE,
        "decoupled_weight_decay": FLAG,
    }

    def __init__(
        self,
        lr: Hyper = 1e-3,
        betas: tuple[Hyper, Hyper] = (0.9, 0.999),
        eps: Hyper = 1e-8,
        weight_decay: Hyper = 0,
        decoupled_weight_decay: Flag = False,
        *,
        maximize: Flag = False,
        eps_root: Hyper = 0.0,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            switches,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
            eps_root=eps_root,
        )

    def _coefficients(self, t: Tensor, options: Options) -> Coefficients:
        power = options.beta2**t
        limit = 2 / (torch.ones_like(t) - options.beta2) - 1
        rho = limit - 2 * t * power / (1 - power)
        early = rho <= 5
        # Any value above 4 keeps the unused branch, and so its derivative, finite.
        rho = rho.masked_fill(early, 5)
        limit = limit.masked_fill(early, 5)
        rectifier = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        lr = options.lr / (1 - options.beta1**t)
        # One of the two rates is zero.
        plain_lr = lr * early
        adaptive_lr = lr * ~early * (rectifier * (1 - power)).sqrt()
        if is_on(options.eps_root):
            return plain_lr, adaptive_lr, (1 - power).sqrt()
        return plain_lr, adaptive_lr

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        param, grad = decayed(param, grad, options, decoupled=options.decoupled_weight_decay)
        mean, square, new = _moments(grad, state, options)
        plain_lr, adaptive_lr, *correction = coefs
        root = smooth_root(square, options, *correction)
        return param - plain_lr * mean - adaptive_lr * (mean / (root + options.eps)), new
