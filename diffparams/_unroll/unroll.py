"""`unroll`: a differentiable scan."""

from __future__ import annotations

from typing import Any

import torch

from diffparams._core import checks, scope, trees
from diffparams._unroll import divergence
from diffparams._unroll.loop import Loop, Method, Step
from diffparams._unroll.reverse import Reverse

DEFAULT_METHOD = Reverse()


def unroll(
    step: Step,
    carry: Any,
    xs: Any = None,
    *,
    args: tuple[Any, ...] = (),
    length: int | None = None,
    method: Method = DEFAULT_METHOD,
    compile: bool = False,
    progress: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x, *args)` over `xs`; return the last carry and the stacked `y`.

    Args:
        step: Returns a carry with the structure, shapes and dtypes of the one it got.
        carry: Any pytree. A module in it becomes a Model.
        xs: A pytree with time along axis 0, or None, which every step then gets as `x`.
        args: What all steps share. Modules run as private copies. With `compile`, every tensor
            that needs a gradient must come in here, in `carry` or in `xs`.
        length: The number of steps, if there is no `xs`. With 0 steps the outputs are None.
        method: How the loop is differentiated.
        compile: Compile the step, once for any length.
        progress: Show a progress bar for each sweep.

    Example:
        >>> rate = torch.tensor(2.0, requires_grad=True)
        >>> def step(total, x, rate):
        ...     return rate * total + x, total
        >>> last, ys = dp.unroll(step, torch.tensor(0.0), torch.ones(3), args=(rate,))
        >>> last.backward()
        >>> ys.tolist(), rate.grad
        ([0.0, 1.0, 3.0], tensor(5.))
    """
    check_method(method)
    loop = checked_loop(step, carry, xs, args, length, "unroll")
    return run(loop._replace(compile=compile, progress=progress), method)


def checked_loop(step: Step, carry: Any, xs: Any, args: Any, length: int | None, verb: str) -> Loop:
    """The uncompiled loop that the arguments of `verb` describe."""
    checks.check_callable(step, "step", "(carry, x) -> (carry, y)")
    checks.check_count(length, "length", least=0)
    args = checks.check_args(args)
    if xs is not None:
        expected = None if length is None else (length, "length")
        length = checks.axis_length(*trees.split(xs), "xs", "steps", expected=expected)
    elif length is None:
        raise ValueError(f"{verb}() needs xs or length, to know how many steps to take.")
    checks.check_devices(carry=carry, xs=xs, args=args)
    tensors, skeleton = trees.split(carry, as_models=True)
    return Loop(step, skeleton.fill(tensors), xs, args, length, compile=False)


def check_method(method: Any) -> None:
    if not isinstance(method, Method):
        raise TypeError(f"method must be an object such as methods.Reverse(), not {method!r}.")


def run(loop: Loop, method: Method) -> tuple[Any, Any]:
    """`unroll` on checked arguments."""
    if loop.length == 0:
        return loop.carry, None
    with scope.Scope(differentiable=True):
        if torch.is_anomaly_enabled() and not scope.tracing():
            return divergence.run_watched(loop, method)
        return method._run(loop)
