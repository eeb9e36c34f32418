"""Check a loop's arguments, and run it by a method."""

from __future__ import annotations

from typing import Any

import torch

from diffparams._loops import divergence, frozen, timeline
from diffparams._loops.loop import Loop, Method, Step
from diffparams._loops.reverse import Reverse
from diffparams._model import trees
from diffparams._model.batches import checks, steps
from diffparams._model.batches.micro_batches import has_pieces
from diffparams._utils import scope

DEFAULT_METHOD = Reverse()


def checked_loop(step: Step, carry: Any, xs: Any, args: Any, length: int | None, verb: str) -> Loop:
    """The uncompiled loop that the arguments of `verb` describe."""
    checks.check_callable(step, "step", "(carry, x) -> (carry, y)")
    checks.check_count(length, "length", least=0)
    args = checks.check_args(args)
    if verb == "unroll" and isinstance(xs, steps.Steps):
        xs = steps.read(xs)
        length = steps.count_steps(xs, "xs", length, "length")
    elif xs is not None:
        expected = None if length is None else (length, "length")
        length = checks.axis_length(*trees.split(xs), "xs", "steps", expected=expected)
    elif length is None:
        raise ValueError(f"{verb}() needs xs or length, to know how many steps to take.")
    checks.check_devices(carry=carry, xs=xs, args=args)
    tensors, tree_spec = trees.split(carry, as_models=True)
    return Loop(step, tree_spec.fill(tensors), xs, args, length, compile=False)


def check_method(method: Any) -> None:
    if not isinstance(method, Method):
        raise TypeError(f"method must be an object such as methods.Reverse(), not {method!r}.")


def run(loop: Loop, method: Method) -> tuple[Any, Any]:
    """`unroll` on checked arguments."""
    if loop.length == 0:
        return loop.carry, None
    if loop.compile and isinstance(loop.xs, steps.Listed) and not has_pieces(loop.xs):
        loop = loop._replace(xs=timeline.stacked_if_alike(loop.xs))
    with scope.Scope(differentiable=True):
        if torch.is_anomaly_enabled() and not scope.tracing():
            return divergence.run_watched(loop, method)
        return frozen.run(loop, method)
