"""Compare a loss's first and second derivatives with central differences, along one direction."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

Params = dict[str, Tensor]
Measure = Callable[[Params, bool], tuple[Tensor, Params]]
"""`(params, keep the graph) -> (loss, gradient)`, with the same random numbers every time."""

TOLERANCE = 1e-5
_TRIALS = ((0.0, 1e-6), (1e-3, 1e-6), (1e-3, 1e-8), (2e-3, 1e-4), (2e-3, 1e-9))
"""`(offset, step)`. The weights may sit on a kink, as of ReLU, which an offset leaves; a step may
cross one, which a shorter step does not. A wrong derivative fails them all."""


class Verdict(NamedTuple):
    """A relative error, NaN if there is none to give; and what is wrong, if anything."""

    error: float
    problem: str | None = None


def direction(params: Params, padding: Mapping[str, int], seed: int) -> Params:
    """Gaussian, at the scale of each parameter, and zero on padding rows."""
    generator = torch.Generator().manual_seed(seed)
    way = {}
    for name, param in params.items():
        noise = torch.randn(param.shape, generator=generator, dtype=param.dtype, device="cpu")
        way[name] = noise.to(param.device) * param.abs().square().mean().sqrt().clamp(min=1e-2)
        if name in padding:
            way[name][padding[name]] = 0
    return way


def _moved(params: Params, way: Params, distance: float) -> Params:
    return {name: p + distance * way[name] if name in way else p for name, p in params.items()}


def _dot(a: Params, b: Params) -> Tensor:
    return torch.stack([(a[name].conj() * b[name]).real.sum().cpu() for name in b]).sum()


def _norm(tensors: Params) -> float:
    return math.sqrt(_dot(tensors, tensors))


def _ratio(difference: float, *scales: float) -> float:
    return difference and difference / max(scales)


def _not_finite(tensors: Params) -> str | None:
    return next((name for name, t in tensors.items() if not t.isfinite().all()), None)


def _slope_error(grads: Params, way: Params, change: Tensor, step: float) -> float:
    expected = float(change) / (2 * step)
    typical = _norm({name: grads[name] * way[name] for name in way})
    return _ratio(abs(float(_dot(grads, way)) - expected), typical, abs(expected))


def _curvature(measure: Measure, params: Params, way: Params) -> Params:
    """The Hessian times `way`, by a backward pass through the gradient."""
    leaves = {name: param.detach().requires_grad_() for name, param in params.items()}
    with torch.enable_grad():
        slope = _dot(measure(leaves, True)[1], way)
    if not slope.requires_grad:
        return {name: torch.zeros_like(param) for name, param in params.items()}
    found = torch.autograd.grad(slope, list(leaves.values()), materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def _culprit(measure: Measure, params: Params, grads: Params, way: Params) -> str:
    """By bisection, a late parameter with a wrong gradient: the fault is close behind it."""
    names, step = list(way), 1e-7
    while len(names) > 1:
        late = {name: way[name] for name in names[len(names) // 2 :]}
        after, before = (measure(_moved(params, late, s), False)[0] for s in (step, -step))
        noise = 1e-14 * abs(float(after))
        wrong = abs(float(after - before - 2 * step * _dot(grads, late))) > noise
        wrong &= _slope_error(grads, late, after - before, step) > TOLERANCE
        names = list(late) if wrong else names[: len(names) // 2]
    return names[0]


def compare(
    measure: Measure, params: Params, way: Params, aside: Params
) -> tuple[Verdict, Verdict]:
    """The verdicts on the gradient and on the second derivative at `params`."""
    first = second = Verdict(math.inf)
    for offset, step in _TRIALS:
        at = _moved(params, aside, offset)
        value, grads = measure(at, False)
        if not offset and (name := _not_finite({"": value} | grads)) is not None:
            what = f"The gradient of {name!r}" if name else "The loss"
            return Verdict(math.nan, f"{what} is not finite."), Verdict(math.nan)
        (after, up), (before, down) = (measure(_moved(at, way, s), False) for s in (step, -step))
        if (error := _slope_error(grads, way, after - before, step)) < first.error:
            first = Verdict(error)
        if second.error > TOLERANCE:
            expected = {name: (up[name] - down[name]) / (2 * step) for name in way}
            found = _second(measure, at, way, expected, _norm(grads))
            second = second if found.error >= second.error else found
        if not (first.error > TOLERANCE or second.error > TOLERANCE):
            return first, second
    if first.error > TOLERANCE:
        problem = (
            f"The gradient of {_culprit(measure, at, grads, way)!r} is not the slope of the loss. "
            "Look for a wrong custom backward; detach(), no_grad() and gradient hooks also do this."
        )
        first = first._replace(problem=problem)
    return first, second


def _second(measure: Measure, at: Params, way: Params, expected: Params, slope: float) -> Verdict:
    try:
        actual = _curvature(measure, at, way)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return Verdict(math.nan, f"There is no second derivative: {str(error).splitlines()[0]}")
    if (name := _not_finite(actual)) is not None:
        problem = (
            f"The second derivative of {name!r} is not finite. A norm, root or power at zero does "
            "this: square the norm, or add an epsilon under the root."
        )
        return Verdict(math.nan, problem)
    errors = {name: actual[name] - expected[name] for name in way}
    # With no curvature, all that differences show is the gradient's rounding error.
    off = _ratio(_norm(errors), _norm(actual), _norm(expected), 1e-3 * slope)
    worst = max(errors, key=lambda name: _norm({name: errors[name]}))
    problem = (
        f"The second derivative of {worst!r} is not the slope of the gradient. Look for a custom "
        "backward that uses a tensor computed in its forward pass, or leaves torch."
    )
    return Verdict(off if math.isfinite(off) else math.inf, None if off <= TOLERANCE else problem)
