"""Gradient clipping in front of any updater."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from diffparams._model.model import named_tensors
from diffparams._utils.numerics import safe_sqrt
from diffparams.updaters._base import Tensors, Updater, check_like_params
from diffparams.updaters._formulas import cast, squares
from diffparams.updaters._hypers import RATE, Scalar, checked, is_mapping
from diffparams.updaters._rule import Rule, Slots


class Clip(Updater):
    """Bound the joint norm of all gradients, as `clip_grad_norm_` does, then run `inner`.

    The norm stays in the graph, so meta-gradients are exact. The state is that of `inner`.

    Every gradient is multiplied by `min(1, max_norm / (norm + 1e-6))`.

    Args:
        inner: Any updater.
        max_norm: A number, or a 0-d tensor or Parameter.

    Example:
        >>> clipped = dp.updaters.Clip(dp.updaters.SGD(lr=1.0), max_norm=0.5)
        >>> params = {"w": torch.zeros(2)}
        >>> clipped.update({"w": torch.tensor([3.0, 4.0])}, clipped.init(params), params)[0]
        {'w': tensor([-0.3000, -0.4000])}
    """

    def __init__(self, inner: Updater, max_norm: Scalar) -> None:
        super().__init__()
        if not isinstance(inner, Updater):
            raise TypeError(f"inner must be an Updater, not {type(inner).__name__}.")
        if callable(max_norm) or is_mapping(max_norm):
            raise TypeError(
                f"max_norm must be a number or a tensor, not {type(max_norm).__name__}."
            )
        self.inner = inner
        self.max_norm = checked(max_norm, "max_norm", RATE)

    def init(self, params: Tensors) -> Any:
        return self.inner.init(params)

    def update(
        self, grads: Tensors, state: Any, params: Tensors, **extra: Any
    ) -> tuple[dict[str, Tensor], Any]:
        check_like_params(grads, named_tensors(params, "params"), "grads")
        if is_ours(self):
            new_params = dict(params)
            new_state = dict(state) if isinstance(state, Mapping) else state
            self._advance(dict(grads), new_state, new_params)
            return new_params, new_state
        if (scale := self._scale(grads)) is not None:
            grads = {name: cast(scale * grad, grad.dtype) for name, grad in grads.items()}
        return self.inner.update(grads, state, params, **extra)

    def _init(self, params: Tensors, *, writable: bool) -> Any:
        return self.inner._init(params, writable=writable)  # type: ignore[operator]

    def _advance(self, grads: Slots, state: Any, params: Slots, **options: Any) -> None:
        """As `Rule._advance`, if `is_ours`. The rule scales each gradient when it gets to it."""
        self.inner._advance(grads, state, params, scale=self._scale(grads), **options)  # type: ignore[operator]

    def _scale(self, grads: Tensors) -> Tensor | None:
        if not grads or not (isinstance(self.max_norm, Tensor) or self.max_norm < math.inf):
            return None
        total: Any = sum(map(squares, grads.values()))
        return (self.max_norm / (safe_sqrt(total) + 1e-6)).clamp(max=1)


def is_ours(updater: Updater) -> bool:
    """Whether it is one of our own rules, clipped or not, and so has `_init` and `_advance`.

    Those are pure and use no op that needs a rewrite, so they need no private copy.
    """
    rule = updater.inner if type(updater) is Clip else updater
    return isinstance(rule, Rule) and type(rule).__module__.startswith("diffparams.")
