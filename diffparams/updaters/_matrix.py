"""Rules that treat a parameter as a matrix."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from diffparams._utils.numerics import safe_sqrt
from diffparams.updaters._formulas import (
    NEWTON_SCHULZ,
    at_least,
    at_most,
    average,
    decayed,
    orthogonal,
    squared_norm,
)
from diffparams.updaters._hypers import (
    FLAG,
    NON_NEGATIVE,
    REAL,
    Domain,
    Flag,
    Hyper,
    Options,
    is_on,
    per_tensor,
)
from diffparams.updaters._rule import Coefficients, Rule, Shapes, Slots, Stepped

_LR_ADJUSTMENTS = (None, "original", "match_rms_adamw")


class Adafactor(Rule):
    """`torch.optim.Adafactor`: a matrix's mean square is kept as a row times a column.

    The rule is that of Shazeer and Stern (2018, arXiv 1804.04235), as torch has it.
    """

    _ELEMENTWISE: ClassVar = False
    _OPTIONS: ClassVar = Rule._OPTIONS | {
        "beta2_decay": per_tensor(Domain("at most 0", lambda x: x <= 0)),
        "eps1": per_tensor(Domain(optional=True)),
        "eps2": NON_NEGATIVE,
        "eps_root": NON_NEGATIVE,
        "d": per_tensor(Domain("at least 1", lambda x: x >= 1)),
    }
    _TUPLES: ClassVar = {"eps": ("eps1", "eps2")}

    def __init__(
        self,
        lr: Hyper = 1e-2,
        beta2_decay: Hyper = -0.8,
        eps: tuple[Hyper | None, Hyper] = (None, 1e-3),
        d: Hyper = 1.0,
        weight_decay: Hyper = 0.0,
        *,
        maximize: Flag = False,
        eps_root: Hyper = 0.0,
        **switches: bool | None,
    ) -> None:
        super().__init__(
            switches,
            lr=lr,
            beta2_decay=beta2_decay,
            eps=eps,
            d=d,
            weight_decay=weight_decay,
            maximize=maximize,
            eps_root=eps_root,
        )

    def _shapes(self, name: str, param: Tensor, options: Options) -> Shapes:
        if param.is_complex():
            raise TypeError(f"Adafactor cannot update the complex parameter {name!r}.")
        if param.ndim < 2:
            return {"step": (), "variance": param.shape}
        *stack, rows, columns = param.shape
        return {"step": (), "row_var": (*stack, rows, 1), "col_var": (*stack, 1, columns)}

    def _coefficients(self, t: Tensor, options: Options) -> Coefficients:
        return 1 - t**options.beta2_decay, at_most(t.rsqrt(), options.lr)

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        decay, relative_lr = coefs
        eps = options.eps1
        if eps is None:
            eps = torch.finfo(param.dtype).eps
        square = grad * grad
        if param.ndim < 2:
            variance = average(state["variance"], square, decay)
            new = {"variance": variance}
        else:
            rows = average(state["row_var"], square.mean(-1, keepdim=True), decay)
            columns = average(state["col_var"], square.mean(-2, keepdim=True), decay)
            variance = rows * columns / at_least(rows.mean(-2, keepdim=True), eps)
            new = {"row_var": rows, "col_var": columns}
        if is_on(options.eps_root):
            variance = variance + options.eps_root
        direction = grad / at_least(variance, eps * eps).sqrt()
        lr = relative_lr * at_least(_rms(param), options.eps2)
        lr = lr / at_least(_rms(direction) / options.d, 1)
        param, _ = decayed(param, grad, options, decoupled=True)
        return param - lr * direction, new


def _rms(x: Tensor) -> Tensor:
    return safe_sqrt(squared_norm(x) / x.numel())


class Muon(Rule):
    """`torch.optim.Muon`: momentum, made nearly orthogonal by Newton-Schulz steps.

    torch takes those steps in bfloat16, whose rounding has no useful derivative. Here they run in
    the parameter's precision, at least float32, so the two differ by about 1% of each update.

    It updates matrices only. Give the other parameters a rate of None.

    Example:
        >>> muon = dp.updaters.Muon(lr={"weight": 0.02, "bias": None})
        >>> muon.init(dp.functional(nn.Linear(1, 1)).params)
        {'weight': {'momentum_buffer': tensor([[0.]])}, 'bias': {}}
    """

    _ELEMENTWISE: ClassVar = False
    _OPTIONS: ClassVar = {
        "lr": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "momentum": NON_NEGATIVE,
        "nesterov": FLAG,
        **dict.fromkeys(("ns_a", "ns_b", "ns_c"), per_tensor(REAL)),
        "eps": per_tensor(),
        "ns_steps": Domain(
            "an int in [0, 100)", lambda x: type(x) is int and 0 <= x < 100, continuous=False
        ),
        "adjust_lr_fn": Domain(
            f"one of {_LR_ADJUSTMENTS}", lambda x: x in _LR_ADJUSTMENTS, continuous=False
        ),
    }
    _TUPLES: ClassVar = {"ns_coefficients": ("ns_a", "ns_b", "ns_c")}

    def __init__(
        self,
        lr: Hyper = 1e-3,
        weight_decay: Hyper = 0.1,
        momentum: Hyper = 0.95,
        nesterov: Flag = True,
        ns_coefficients: tuple[Hyper, Hyper, Hyper] = NEWTON_SCHULZ,
        eps: Hyper = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(
            {},
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )

    def _shapes(self, name: str, param: Tensor, options: Options) -> Shapes:
        if param.ndim != 2 or param.is_complex():
            raise ValueError(
                f"Muon updates real matrices only, but {name!r} is {param.dtype} with shape "
                f"{tuple(param.shape)}. Leave it out with lr={{{name!r}: None, ...}}."
            )
        return {"momentum_buffer": param.shape}

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        velocity = average(state["momentum_buffer"], grad, options.momentum)
        ahead = velocity
        if options.nesterov:
            ahead = average(velocity, grad, options.momentum)
        direction = orthogonal(
            ahead, (options.ns_a, options.ns_b, options.ns_c), int(options.ns_steps), options.eps
        )
        rows, columns = param.shape
        if options.adjust_lr_fn == "match_rms_adamw":
            lr = options.lr * (0.2 * max(rows, columns) ** 0.5)
        else:
            lr = options.lr * max(1, rows / columns) ** 0.5
        param, _ = decayed(param, grad, options, decoupled=True)
        return param - lr * direction, {"momentum_buffer": velocity}
