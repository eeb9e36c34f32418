"""What a step needs for forward mode to agree with backpropagation."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from diffparams._ops import Rewrites
from diffparams._torch import engine, functorch

_BY_NUMBER = {
    getattr(Tensor, name): getattr(torch.ops.aten, name).Scalar
    for name in ("add", "sub", "mul", "div")
}
"""Torch wraps a Python number in a tensor, whose absent tangent then costs far more than the op."""


class ForwardRules(Rewrites):
    """The rewrites, and a `torch.no_grad()` that stops tangents, which torch's own does not."""

    def __init__(self) -> None:
        super().__init__(int(torch.is_grad_enabled()))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        # With grad mode off, the end of a `no_grad` block would look like its start.
        with torch.enable_grad(), functorch.forward_grad(True), super().applied():
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.by_number(func, args, kwargs):
            func = _BY_NUMBER[func]
        elif func is engine.SET_GRAD_ENABLED and _called_by_user():
            functorch.set_forward_grad(args[0])
        return super().__torch_function__(func, types, args, kwargs)

    def by_number(self, func: Any, args: Any, kwargs: dict[str, Any] | None) -> bool:
        binary = func in _BY_NUMBER and not kwargs and len(args) == 2 and not self.traced
        return binary and type(args[1]) in (int, float) and args[0].is_floating_point()


def _called_by_user() -> bool:
    """The transforms and our own verbs switch grad mode too, and rely on tangents passing."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" or frame.f_globals.get("__name__") in (
        "torch.autograd.grad_mode",
        "torch.utils._contextlib",
    ):
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith(("diffparams.", "torch._functorch"))
