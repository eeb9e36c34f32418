"""Find out by differences whether a custom backward pass can itself be differentiated.

One that detaches, leaves torch or uses a tensor computed in the forward pass gives the right
gradient and a wrong second derivative. Nothing marks it, and only the numbers tell. The backward
pass is not compared with the forward one, since it may differ on purpose.
"""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffparams._torch import engine, faking, functorch
from diffparams._utils import generators, pytrees, recording
from diffparams._utils.accelerators import first_line
from diffparams._utils.numerics import is_differentiable

_TRIALS = {
    torch.float64: ((1e-6, 1e-4), (1e-8, 1e-4)),
    torch.float32: ((3e-3, 2e-2), (5e-4, 2e-2)),
}
"""`(step, tolerance)`. A step may cross a kink that another misses; a wrong slope fails all."""
_WRONG = (
    "has a backward pass that autograd cannot differentiate: it detaches, leaves torch, or uses a "
    "tensor that was computed in forward"
)
_verdicts: weakref.WeakKeyDictionary[Any, dict[Any, str | None]] = weakref.WeakKeyDictionary()


def fault(owner: Any, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> str | None:
    """What keeps `run(*args, **kwargs)` from a second derivative. It is found once per `owner`."""
    leaves, spec = pytrees.flatten((args, kwargs))
    wanted = [is_differentiable(leaf) and functorch.needs_grad(leaf) for leaf in leaves]
    if not any(wanted):
        return None
    if any(isinstance(getattr(leaf, "__self__", leaf), nn.Module) for leaf in leaves):
        return "runs a module out of autograd's sight"
    key = (*wanted, *(leaf if isinstance(leaf, bool | str) else None for leaf in leaves))
    known = _verdicts.setdefault(owner, {})
    if key not in known:

        def call(values: list[Any]) -> Any:
            own_args, own_kwargs = spec.unflatten(values)
            return run(*own_args, **own_kwargs)

        try:
            with functorch.aside(), engine.without_autocast(), torch.enable_grad():
                known[key] = contextvars.Context().run(_probed, call, leaves, wanted)
        except Exception as error:
            return f"has a backward pass that could not be tested ({first_line(error)})"
    return known[key]


class _NoBackward(TorchFunctionMode):
    """A trial must not fill anyone's `.grad`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            raise RuntimeError("it calls backward()")
        return func(*args, **(kwargs or {}))


def _sample(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    if not faking.is_fake(functorch.unwrapped(leaf)):
        return functorch.first_sample(leaf)
    made = torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device)
    return made + 0.5 + _noise(made, 0) / 8 if is_differentiable(leaf) else made


def _noise(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    drawn = torch.rand(like.shape, generator=generator, dtype=torch.float64, device="cpu")
    return (2 * drawn - 1).to(like)


@recording.unrecorded
def _probed(call: Callable[..., Any], leaves: list[Any], wanted: list[bool]) -> str | None:
    values = list(map(_sample, leaves))
    try:
        if _agrees(call, values, wanted, torch.float64):
            return None
    except (RuntimeError, TypeError, AssertionError):
        pass  # It takes no float64.
    else:
        if not _rounds(call, values, wanted):
            return _WRONG
    return None if _agrees(call, values, wanted, torch.float32) else _WRONG


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if not is_differentiable(value):
        return value
    return value.to(dtype.to_complex() if value.is_complex() else dtype)


def _slope(call: Callable[..., Any], values: list[Any], wanted: list[bool], shift: Any) -> Tensor:
    """One number made of the backward pass's results, after the inputs and the cotangents have
    moved by `shift[0]` and `shift[1]` along fixed directions."""
    inputs = [
        # Off the given point, which may be a special one such as zero.
        value + (value.abs() + 1e-2) * (1e-2 * _noise(value, 1).abs() + shift[0] * _noise(value, 2))
        if moves
        else value
        for value, moves in zip(values, wanted, strict=True)
    ]
    variables = [value for value, moves in zip(inputs, wanted, strict=True) if moves]
    with generators.forked(variables[0].device):
        found = call([v.clone() if isinstance(v, Tensor) else v for v in inputs])
        leaves = pytrees.flatten(found)[0]
        outputs = [out for out in leaves if isinstance(out, Tensor) and out.requires_grad]
        for out in outputs:
            out.grad_fn.register_prehook(lambda _: _NoBackward().__enter__() and None)  # type: ignore[union-attr]
        seeds = [_noise(out, 3) + shift[1] * _noise(out, 4) for out in outputs]
        grads = outputs and torch.autograd.grad(
            outputs, variables, seeds, create_graph=True, allow_unused=True
        )
    terms = ((g * _noise(g, 5)).real.cpu().double().sum() for g in grads if g is not None)
    return sum(terms, 0 * shift.sum())


def _shift(first: float, second: float) -> Tensor:
    return torch.tensor([first, second], dtype=torch.float64, device="cpu", requires_grad=True)


def _differences(call: Any, values: list[Any], wanted: list[bool], step: float) -> Tensor:
    """The backward pass is linear in the cotangents as a rule, but need not be."""
    ends = [(step, 0), (-step, 0), (0, step), (0, -step)]
    found = torch.stack([_slope(call, values, wanted, _shift(*end)).detach().cpu() for end in ends])
    return (found[::2] - found[1::2]) / (2 * step)


def _agrees(call: Any, values: list[Any], wanted: list[bool], dtype: torch.dtype) -> bool:
    values, shift = [_cast(value, dtype) for value in values], _shift(0, 0)
    slope = _slope(call, values, wanted, shift)
    if not slope.isfinite():
        raise RuntimeError("its gradient is not finite")
    (actual,) = torch.autograd.grad(slope, shift)
    for step, tolerance in _TRIALS[dtype]:
        expected = _differences(call, values, wanted, step)
        noise = 8 * torch.finfo(dtype).eps / step * (abs(slope.item()) + expected[1].abs())
        if ((actual - expected).abs() <= tolerance * expected.abs() + noise).all():
            return True
    return False


def _rounds(call: Any, values: list[Any], wanted: list[bool]) -> bool:
    """Whether it computes in less than the float64 that it is given, so that short steps fail."""
    values = [_cast(value, torch.float64) for value in values]
    coarse, fine = (_differences(call, values, wanted, step) for step, _ in _TRIALS[torch.float64])
    return not torch.allclose(coarse, fine, rtol=1e-3, atol=1e-5 * coarse.abs().max().item())
