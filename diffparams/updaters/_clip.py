"""Gradient clipping in front of any updater."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor

from diffparams._model.model import named_tensors
from diffparams._utils.numerics import safe_sqrt
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._base import Tensors, Updater, check_like_params
from diffparams.updaters._formulas import squared_norm, to_dtype
from diffparams.updaters._hypers import NON_NEGATIVE, Scalar, checked, is_mapping
from diffparams.updaters._members import init_by_member, update_by_member
from diffparams.updaters._rule import Rule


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
        self.max_norm = checked(max_norm, "max_norm", NON_NEGATIVE)

    @init_by_member
    def init(self, params: Tensors) -> PyTree:
        return self.inner.init(params)

    @update_by_member
    def update(
        self, grads: Tensors, state: PyTree, params: Tensors, **extra: PyTree
    ) -> tuple[dict[str, Tensor], PyTree]:
        check_like_params(grads, named_tensors(params, "params"), "grads")
        scale = self._scale(grads)
        if _is_built_in_rule(self.inner):
            # The rule scales each gradient when it gets to it, so no copy of them all exists.
            return self.inner._update_copies(grads, state, params, scale)
        if scale is not None:
            grads = {name: to_dtype(scale * grad, grad.dtype) for name, grad in grads.items()}
        return self.inner.update(grads, state, params, **extra)

    def _init(self, params: Tensors, *, writable: bool) -> PyTree:
        """Do as `Rule._init`, for an inner updater that is a rule."""
        assert isinstance(self.inner, Rule)
        return self.inner._init(params, writable=writable)

    def _advance(
        self,
        grads: dict[str, Tensor],
        state: dict[str, PyTree],
        params: dict[str, Tensor],
        *,
        release: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Do as `Rule._advance`, for an inner updater that is a rule."""
        assert isinstance(self.inner, Rule)
        self.inner._advance(grads, state, params, scale=self._scale(grads), release=release)

    def _scale(self, grads: Tensors) -> Tensor | None:
        """Return the factor on every gradient, or None if nothing can be clipped."""
        is_bounded = isinstance(self.max_norm, Tensor) or self.max_norm < math.inf
        if not grads or not is_bounded:
            return None
        first, *others = [squared_norm(grad) for grad in grads.values()]
        norm = safe_sqrt(sum(others, first))
        bound = self.max_norm
        if isinstance(bound, Tensor):
            # One member of a stack may have an infinite bound, which would give a NaN gradient.
            bound = torch.minimum(bound, 2 * norm.detach() + 1)
        return (bound / (norm + 1e-6)).clamp(max=1)


def is_built_in(updater: Updater) -> TypeGuard[Rule | Clip]:
    """Return whether `updater` is one of the library's rules, clipped or not.

    Those have `_init` and `_advance`. They are pure and use no op that needs a rewrite, so they
    need no private copy.
    """
    if type(updater) is Clip:
        return _is_built_in_rule(updater.inner)
    return _is_built_in_rule(updater)


def _is_built_in_rule(updater: Updater) -> TypeGuard[Rule]:
    return isinstance(updater, Rule) and type(updater).__module__.startswith("diffparams.")
