"""Find out by differences whether a custom backward pass can itself be differentiated.

One that detaches, leaves torch or uses a tensor computed in the forward pass gives the right
gradient and a wrong second derivative. Nothing marks it, and only the numbers tell. The backward
pass is not compared with the forward one, since it may differ on purpose.
"""

from __future__ import annotations

import contextvars
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffparams._ops.watch import Arguments, Keywords, TorchFunction, Watch
from diffparams._torch import engine, faking, functorch, samples
from diffparams._utils import pytrees, random_state, recording
from diffparams._utils.cache import Cache
from diffparams._utils.fallbacks import FallbackReason
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import PyTree


class _StepSize(NamedTuple):
    """The step of a central difference, and the relative error that is then allowed."""

    step: float
    tolerance: float


_STEP_SIZES = {
    torch.float64: (_StepSize(step=1e-6, tolerance=1e-4), _StepSize(step=1e-8, tolerance=1e-4)),
    torch.float32: (_StepSize(step=3e-3, tolerance=2e-2), _StepSize(step=5e-4, tolerance=2e-2)),
}
"""One step may cross a kink that the other misses. A wrong derivative fails with both."""
_NOT_DIFFERENTIABLE = (
    "has a backward pass that autograd cannot differentiate: it detaches, leaves torch, or uses a "
    "tensor that was computed in forward"
)
_verdicts: Cache[bool] = Cache(maxsize=1024)
"""Whether a Function or an op passed, by itself and by the kind of its arguments."""


def fault(owner: object, run: TorchFunction, args: Arguments, kwargs: Keywords) -> str | None:
    """Return what keeps `run(*args, **kwargs)` from a second derivative, as a predicate.

    Args:
        owner: The Function or the op that `run` applies. The test is made once for it.
    """
    leaves, spec = pytrees.flatten((args, kwargs))
    is_variable = [is_differentiable(leaf) and functorch.needs_grad(leaf) for leaf in leaves]
    if not any(is_variable):
        return None
    if any(isinstance(getattr(leaf, "__self__", leaf), nn.Module) for leaf in leaves):
        return "runs a module out of autograd's sight"

    def run_flat(values: list[PyTree]) -> PyTree:
        new_args, new_kwargs = spec.unflatten(values)
        return run(*new_args, **new_kwargs)

    switches = [leaf if isinstance(leaf, bool | str) else None for leaf in leaves]
    key = (weakref.ref(owner), *is_variable, *switches)
    passes = _verdicts.get(key)
    if passes is None:
        try:
            with functorch.aside(), engine.without_autocast(), torch.enable_grad():
                passes = contextvars.Context().run(_passes, run_flat, leaves, is_variable)
        except Exception as error:
            return f"has a backward pass that could not be tested ({FallbackReason(error).text})"
        _verdicts[key] = passes
    if passes:
        return None
    return _NOT_DIFFERENTIABLE


@recording.unrecorded
def _passes(
    run_flat: Callable[[list[object]], PyTree], leaves: list[object], is_variable: list[bool]
) -> bool:
    """Test in float64 if the code really computes in it, and otherwise in float32."""
    values = [_plain_sample(leaf) for leaf in leaves]

    def in_dtype(dtype: torch.dtype) -> _BackwardProbe:
        return _BackwardProbe(
            run_flat=run_flat,
            values=[_cast(value, dtype) for value in values],
            is_variable=is_variable,
            dtype=dtype,
        )

    try:
        precise = in_dtype(torch.float64)
        if precise.agrees_with_differences():
            return True
    except (RuntimeError, TypeError, AssertionError):
        pass  # It takes no float64.
    else:
        if not precise.rounds_coarsely():
            return False
    return in_dtype(torch.float32).agrees_with_differences()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BackwardProbe:
    """A backward pass as a scalar function of two shifts: of its inputs, and of its cotangents.

    The backward pass is linear in the cotangents as a rule, but need not be.
    """

    run_flat: Callable[[list[object]], PyTree]
    values: list[Any]
    is_variable: list[bool]
    dtype: torch.dtype

    def agrees_with_differences(self) -> bool:
        """Return whether autograd's derivative by the shifts is that of central differences."""
        shifts = _shifts(0, 0)
        value = self._evaluate(shifts)
        if not value.isfinite():
            raise RuntimeError("its gradient is not finite")
        (actual,) = torch.autograd.grad(value, shifts)
        for step, tolerance in _STEP_SIZES[self.dtype]:
            expected = self._differences(step)
            _, by_cotangents = expected
            size = abs(value.item()) + by_cotangents.abs()
            rounding = 8 * torch.finfo(self.dtype).eps / step * size
            if ((actual - expected).abs() <= tolerance * expected.abs() + rounding).all():
                return True
        return False

    def rounds_coarsely(self) -> bool:
        """Return whether the code computes in less than `dtype`, so that short steps fail."""
        coarse, fine = (self._differences(size.step) for size in _STEP_SIZES[self.dtype])
        return not torch.allclose(coarse, fine, rtol=1e-3, atol=1e-5 * coarse.abs().max().item())

    def _differences(self, step: float) -> Tensor:
        def at(input_shift: float, cotangent_shift: float) -> Tensor:
            return self._evaluate(_shifts(input_shift, cotangent_shift)).detach().cpu()

        by_inputs = at(step, 0) - at(-step, 0)
        by_cotangents = at(0, step) - at(0, -step)
        return torch.stack([by_inputs, by_cotangents]) / (2 * step)

    def _evaluate(self, shifts: Tensor) -> Tensor:
        """Return the gradients' dot product with a fixed direction."""
        input_shift, cotangent_shift = shifts
        inputs = list(self.values)
        variables = []
        for index, is_variable in enumerate(self.is_variable):
            if is_variable:
                inputs[index] = _shifted(inputs[index], input_shift)
                variables.append(inputs[index])

        total = 0 * shifts.sum()
        with random_state.preserved([variables[0].device]):
            copies = [value.clone() if isinstance(value, Tensor) else value for value in inputs]
            results, _ = pytrees.flatten(self.run_flat(copies))
            outputs = [out for out in results if isinstance(out, Tensor) and out.requires_grad]
            if not outputs:
                return total
            cotangents = []
            for output in outputs:
                assert output.grad_fn is not None
                output.grad_fn.register_prehook(_forbid_backward_in_node)
                cotangents.append(_noise(output, seed=3) + cotangent_shift * _noise(output, seed=4))
            grads = torch.autograd.grad(
                outputs, variables, cotangents, create_graph=True, allow_unused=True
            )
        for grad in grads:
            if grad is not None:
                total = total + (grad * _noise(grad, seed=5)).real.cpu().double().sum()
        return total


def _shifts(of_inputs: float, of_cotangents: float) -> Tensor:
    shifts = [of_inputs, of_cotangents]
    return torch.tensor(shifts, dtype=torch.float64, device="cpu", requires_grad=True)


def _shifted(value: Tensor, shift: Tensor) -> Tensor:
    # The offset leaves the given point, which may be a special one such as zero.
    offset = 1e-2 * _noise(value, seed=1).abs()
    return value + (value.abs() + 1e-2) * (offset + shift * _noise(value, seed=2))


def _forbid_backward_in_node(cotangents: object) -> None:
    """Keep the node that is about to run from filling anyone's `.grad`."""
    # The engine restores the thread's modes when the node is done.
    Watch(before=_refuse_backward).__enter__()


def _refuse_backward(func: TorchFunction, args: Arguments, kwargs: Keywords) -> None:
    if func in (Tensor.backward, torch.autograd.backward):
        raise RuntimeError("it calls backward()")


def _plain_sample(leaf: object) -> object:
    """Return one client's value of a tensor, or a made-up one if it is a trace's stand-in."""
    if not isinstance(leaf, Tensor):
        return leaf
    if not faking.is_fake(functorch.unwrapped(leaf)):
        return samples.sample_at(leaf, 0)
    zeros = torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device)
    if not is_differentiable(leaf):
        return zeros
    return 0.5 + _noise(zeros, seed=0) / 8


def _noise(template: Tensor, *, seed: int) -> Tensor:
    """Return fixed numbers between -1 and 1, with the shape, dtype and device of `template`."""
    generator = torch.Generator("cpu").manual_seed(seed)
    uniform = torch.rand(template.shape, generator=generator, dtype=torch.float64, device="cpu")
    return (2 * uniform - 1).to(template)


def _cast(value: object, dtype: torch.dtype) -> object:
    if not (isinstance(value, Tensor) and is_differentiable(value)):
        return value
    if value.is_complex():
        return value.to(dtype.to_complex())
    return value.to(dtype)
