"""Hold a loss's noise equal, so that a run under `vmap` can be compared with one in plain torch.

The same seed would not do: `vmap` draws for all clients at once, and a rewrite may draw in another
order. So dropout is turned off, and each sampler gives a fixed pattern that depends on its shape.
A sampler that is not listed here stays random, and the comparison then fails.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffparams._model import trees
from diffparams._model.inspection.sizes import RECURRENT_LAYERS
from diffparams._ops import Rewrites
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import internals
from diffparams._utils.pytrees import PyTree

_DROPOUTS = {
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_dropout",
    "feature_alpha_dropout",
}
_DROPOUT_POSITIONS: dict[TorchFunction, int] = {
    F.scaled_dot_product_attention: 4,
    F.multi_head_attention_forward: 10,
}
"""Where the argument `dropout_p` stands."""
_LOOKED_INTO = {"gumbel_softmax", "fractional_max_pool2d_with_indices"}
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward)
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class HeldNoise(TorchFunctionMode):
    """Replaces the random numbers of torch's default generators by fixed ones."""

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _LOOKED_INTO or (func in _BACKWARD_PASSES and not _is_inside_a_loss()):
            # A checkpointed block draws again in the backward pass.
            with self:
                return internals.see_through(func)(*args, **kwargs)
        if name in _DROPOUTS:
            return _argument(args, kwargs, 0, "input").clone()
        if name == "rrelu":
            return F.leaky_relu(args[0], 0.25, inplace=kwargs.get("inplace", False))
        if func in _DROPOUT_POSITIONS:
            return _without_dropout(func, args, kwargs)
        if func in RECURRENT_LAYERS:
            return func(*[0.0 if isinstance(arg, float) else arg for arg in args], **kwargs)
        if name == "_standard_gamma":
            # Its derivative depends on the sample, so the mean stands in for it, graph and all.
            return args[0].clone()

        result = func(*args, **kwargs)
        sampler = _SAMPLERS.get(name)
        if sampler is None or kwargs.get("generator") is not None:
            return result
        with torch.no_grad():
            return result.copy_(sampler(result, args, kwargs))


def _is_inside_a_loss() -> bool:
    """Return whether `Rewrites` is active, which must then see a gradient being taken."""
    return any(isinstance(mode, Rewrites) for mode in internals.function_modes())


def with_held_noise(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Return `loss` with its noise held, ahead of any rewrite that would draw differently."""

    def held_loss(net: nn.Module, *inputs: PyTree) -> object:
        private_loss = trees.isolated(loss)
        with HeldNoise():
            return private_loss(net, *inputs)

    return held_loss


def _argument(
    args: Arguments, kwargs: Keywords, position: int, name: str, default: Any = None
) -> Any:
    if position < len(args):
        return args[position]
    return kwargs.get(name, default)


def _without_dropout(func: TorchFunction, args: Arguments, kwargs: Keywords) -> object:
    position = _DROPOUT_POSITIONS[func]
    if position < len(args):
        return func(*args[:position], 0.0, *args[position + 1 :], **kwargs)
    return func(*args, **(kwargs | {"dropout_p": 0.0}))


# Each sampler below is given what the real one has drawn, and the real one's arguments.


def _uniform(drawn: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
    """Return numbers that are spread evenly over most of `(0, 1)`."""
    counts = torch.arange(1, drawn.numel() + 1, dtype=torch.float64, device="cpu")
    spread = 0.01 + 0.98 * (counts * _GOLDEN_RATIO).frac()
    return spread.reshape(drawn.shape).float().to(drawn.device)


def _uniform_between(drawn: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
    low = _argument(args, kwargs, 1, "from", default=0)
    high = _argument(args, kwargs, 2, "to", default=1)
    return low + (high - low) * _uniform(drawn, args, kwargs)


def _standard_normal(drawn: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
    return 4 * _uniform(drawn, args, kwargs) - 2


def _normal(drawn: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
    mean = _argument(args, kwargs, 0, "mean", default=0)
    std = _argument(args, kwargs, 1, "std", default=1)
    return mean + std * _standard_normal(drawn, args, kwargs)


def _normal_in_place(drawn: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
    return _normal(drawn, args[1:], kwargs)


def _ones(drawn: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
    return drawn.new_ones(())


def _integers(drawn: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
    bounds = [arg for arg in args if isinstance(arg, int)]
    bounds += [kwargs[name] for name in ("low", "high") if name in kwargs]
    low = bounds[0] if len(bounds) > 1 else 0
    steps = (bounds[-1] - low) * _uniform(drawn, args, kwargs)
    return low + steps.long()


def _permutation(drawn: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
    return _uniform(drawn, args, kwargs).argsort()


def _categories(drawn: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
    """Return the first category that is possible, which rounding cannot change."""
    is_possible = _argument(args, kwargs, 0, "input") > 0
    return is_possible.long().argmax(-1, keepdim=True)


def _parameter(drawn: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
    return _argument(args, kwargs, 0, "input")


def _proportions(drawn: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
    concentration = args[0]
    return concentration / concentration.sum(-1, keepdim=True)


_SAMPLERS: dict[str, Callable[[Tensor, Arguments, Keywords], Tensor]] = {
    "rand": _uniform,
    "rand_like": _uniform,
    "exponential_": _uniform,
    "log_normal_": _uniform,
    "uniform_": _uniform_between,
    "randn": _standard_normal,
    "randn_like": _standard_normal,
    "cauchy_": _standard_normal,
    "normal": _normal,
    "normal_": _normal_in_place,
    "bernoulli": _ones,
    "bernoulli_": _ones,
    "geometric_": _ones,
    "poisson": _ones,
    "binomial": _parameter,
    "randint": _integers,
    "randint_like": _integers,
    "randperm": _permutation,
    "multinomial": _categories,
    "_sample_dirichlet": _proportions,
}
