"""Compare a loss's first and second derivatives with central differences, along one direction."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Params = dict[str, Tensor]

TOLERANCE = 1e-5
_ATTEMPTS = ((0.0, 1e-6), (1e-3, 1e-6), (1e-3, 1e-8), (2e-3, 1e-4), (2e-3, 1e-9))
"""Each is how far to move the weights first, and then the step. The weights may sit on a kink, as
of ReLU, which the move leaves. A step may cross one, which a shorter step does not. A wrong
derivative fails every attempt."""
_BISECTION_STEP = 1e-7


class Measurement(NamedTuple):
    """A loss and its gradient."""

    loss: Tensor
    grads: Params


class Measure(Protocol):
    """Measures the loss at some parameters, with the same random numbers every time."""

    def __call__(self, params: Params, *, create_graph: bool = False) -> Measurement: ...


class Finding(NamedTuple):
    """A relative error, which is NaN if there is none to give; and what is wrong, if anything."""

    error: float
    problem: str | None = None


def random_direction(params: Params, padding_rows: Mapping[str, int], *, seed: int) -> Params:
    """Return Gaussian noise at the scale of each parameter, with zeros in the padding rows."""
    generator = torch.Generator().manual_seed(seed)
    direction = {}
    for name, param in params.items():
        noise = torch.randn(param.shape, generator=generator, dtype=param.dtype, device="cpu")
        scale = param.abs().square().mean().sqrt().clamp(min=1e-2)
        direction[name] = noise.to(param.device) * scale
        if name in padding_rows:
            direction[name][padding_rows[name]] = 0
    return direction


def compare(
    measure: Measure, params: Params, direction: Params, offset: Params
) -> tuple[Finding, Finding]:
    """Return the findings on the gradient and on the second derivative at `params`.

    Args:
        direction: The direction along which the derivatives are taken.
        offset: The direction in which the parameters move to leave a kink.
    """
    first_error = math.inf
    second = Finding(math.inf)
    for distance, step in _ATTEMPTS:
        point = _moved(params, offset, distance)
        centre = measure(point)
        if distance == 0:
            problem = _nonfinite_problem(centre)
            if problem is not None:
                return Finding(math.nan, problem), Finding(math.nan)

        ahead = measure(_moved(point, direction, step))
        behind = measure(_moved(point, direction, -step))
        slope = float(ahead.loss - behind.loss) / (2 * step)
        first_error = min(first_error, _slope_error(centre.grads, direction, slope))
        if second.error > TOLERANCE:
            change = {
                name: (ahead.grads[name] - behind.grads[name]) / (2 * step) for name in params
            }
            finding = _second_order_finding(measure, point, direction, change, centre.grads)
            if math.isnan(finding.error) or finding.error < second.error:
                second = finding
        # An error of NaN ends the attempts too, since no other step would mend it.
        if first_error <= TOLERANCE and not second.error > TOLERANCE:
            break

    if first_error <= TOLERANCE:
        return Finding(first_error), second
    culprit = _culprit(measure, point, centre.grads, direction)
    problem = (
        f"The gradient of {culprit!r} is not the slope of the loss. Look for a wrong custom "
        "backward; detach(), no_grad() and gradient hooks also do this."
    )
    return Finding(first_error, problem), second


def _nonfinite_problem(measured: Measurement) -> str | None:
    if not measured.loss.isfinite():
        return "The loss is not finite."
    name = _first_nonfinite(measured.grads)
    if name is not None:
        return f"The gradient of {name!r} is not finite."
    return None


def _slope_error(grads: Params, direction: Params, slope: float) -> float:
    """Return the relative error of the gradient along `direction`, given the true `slope`."""
    typical = _norm({name: grads[name] * direction[name] for name in direction})
    error = abs(float(_dot(grads, direction)) - slope)
    return _relative(error, max(typical, abs(slope)))


def _culprit(measure: Measure, params: Params, grads: Params, direction: Params) -> str:
    """Find a late parameter with a wrong gradient by bisection. The fault is close behind it."""
    names = list(direction)
    while len(names) > 1:
        middle = len(names) // 2
        late_part = {name: direction[name] for name in names[middle:]}
        ahead = measure(_moved(params, late_part, _BISECTION_STEP)).loss
        behind = measure(_moved(params, late_part, -_BISECTION_STEP)).loss
        slope = float(ahead - behind) / (2 * _BISECTION_STEP)
        rounding = 1e-14 * abs(float(ahead)) / (2 * _BISECTION_STEP)
        is_visible = abs(slope - float(_dot(grads, late_part))) > rounding
        if is_visible and _slope_error(grads, late_part, slope) > TOLERANCE:
            names = names[middle:]
        else:
            names = names[:middle]
    return names[0]


def _second_order_finding(
    measure: Measure, params: Params, direction: Params, expected: Params, grads: Params
) -> Finding:
    try:
        actual = _hessian_product(measure, params, direction)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return Finding(math.nan, f"There is no second derivative: {str(error).splitlines()[0]}")
    name = _first_nonfinite(actual)
    if name is not None:
        problem = (
            f"The second derivative of {name!r} is not finite. A norm, root or power at zero does "
            "this: square the norm, or add an epsilon under the root."
        )
        return Finding(math.nan, problem)

    errors = {name: actual[name] - expected[name] for name in direction}
    # With no curvature, all that differences show is the gradient's rounding error.
    scale = max(_norm(actual), _norm(expected), 1e-3 * _norm(grads))
    relative_error = _relative(_norm(errors), scale)
    if relative_error <= TOLERANCE:
        return Finding(relative_error)
    worst = max(errors, key=lambda name: _norm({name: errors[name]}))
    problem = (
        f"The second derivative of {worst!r} is not the slope of the gradient. Look for a custom "
        "backward that uses a tensor computed in its forward pass, or leaves torch."
    )
    return Finding(nan_as_inf(relative_error), problem)


def nan_as_inf(error: float) -> float:
    """Return `error` as a number that can be ordered."""
    if math.isnan(error):
        return math.inf
    return error


def _hessian_product(measure: Measure, params: Params, direction: Params) -> Params:
    """Return the Hessian times `direction`, by a backward pass through the gradient."""
    leaves = {name: param.detach().requires_grad_() for name, param in params.items()}
    with torch.enable_grad():
        slope = _dot(measure(leaves, create_graph=True).grads, direction)
    if not slope.requires_grad:
        return {name: torch.zeros_like(param) for name, param in params.items()}
    products = torch.autograd.grad(slope, list(leaves.values()), materialize_grads=True)
    return dict(zip(leaves, products, strict=True))


def _moved(params: Params, direction: Params, distance: float) -> Params:
    return params | {name: params[name] + distance * direction[name] for name in direction}


def _dot(a: Params, b: Params) -> Tensor:
    """Return the real inner product over the names that `b` has."""
    return torch.stack([(a[name].conj() * b[name]).real.sum().cpu() for name in b]).sum()


def _norm(tensors: Params) -> float:
    return math.sqrt(_dot(tensors, tensors))


def _relative(error: float, scale: float) -> float:
    if error == 0:
        return 0.0
    return error / scale


def _first_nonfinite(tensors: Params) -> str | None:
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)
