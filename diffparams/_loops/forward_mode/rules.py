"""What a step needs for forward mode to agree with backpropagation."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor

from diffparams._loops.scan import copy_tensors
from diffparams._loops.step_checks import CheckedStep, Step
from diffparams._ops import Rewrites
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import engine, functorch
from diffparams._utils.pytrees import PyTree

_SCALAR_OVERLOADS = {
    getattr(Tensor, name): getattr(torch.ops.aten, name).Scalar
    for name in ("add", "sub", "mul", "div")
}
"""Torch wraps a Python number in a tensor, whose absent tangent then costs far more than the op."""
_GRAD_MODE_MODULES = ("torch.autograd.grad_mode", "torch.utils._contextlib")


class ForwardRules(Rewrites):
    """The rewrites, and a `torch.no_grad()` that stops tangents, unlike torch's."""

    def __init__(self) -> None:
        super().__init__(passes=1 if torch.is_grad_enabled() else 0)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Enter the mode."""
        # With grad mode off, the end of a `no_grad` block would look like its start.
        with torch.enable_grad(), functorch.forward_grad(True), super().applied():
            yield

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        if self.has_scalar_overload(func, args, kwargs):
            func = _SCALAR_OVERLOADS[func]
        elif func is engine.SET_GRAD_ENABLED and _is_called_by_user():
            functorch.set_forward_grad(args[0])
        return super().__torch_function__(func, types, args, kwargs)

    def has_scalar_overload(
        self, func: TorchFunction, args: Arguments, kwargs: Keywords | None
    ) -> bool:
        """Return whether the call is arithmetic of a real tensor with a Python number."""
        if func not in _SCALAR_OVERLOADS or kwargs or len(args) != 2 or self.traced:
            return False
        tensor, other = args
        return type(other) in (int, float) and tensor.is_floating_point()


def under_rules(step: Step, carry: PyTree, rules: ForwardRules) -> Step:
    """Wrap `step` for a scan from `carry`, so that it runs under `rules` and is checked."""

    def ruled_step(carry: PyTree, x: PyTree, *args: PyTree) -> tuple[PyTree, PyTree]:
        with rules.applied():
            return step(carry, x, *args)

    checked = CheckedStep(ruled_step, carry)

    def step_with_copied_output(carry: PyTree, x: PyTree, *args: PyTree) -> tuple[PyTree, PyTree]:
        carry, y = checked(carry, x, *args)
        # A later step may write to the tensors of `y`.
        return carry, copy_tensors(y)

    return step_with_copied_output


def _is_called_by_user() -> bool:
    """Return whether the user's code is switching grad mode.

    The transforms and our verbs switch it too, and rely on tangents passing.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name != "__torch_function__" and module not in _GRAD_MODE_MODULES:
            return not module.startswith(("diffparams.", "torch._functorch"))
        frame = frame.f_back
    return False
