"""`unroll`: a differentiable scan."""

from __future__ import annotations

import torch

from diffparams._compile.background import Compile
from diffparams._loops import divergence, frozen, timeline
from diffparams._loops.method import DEFAULT_METHOD, Method, check_method
from diffparams._loops.scan import Loop
from diffparams._loops.step_checks import Step
from diffparams._model import trees
from diffparams._model.batches import checks, steps
from diffparams._model.batches.micro_batches import has_pieces
from diffparams._model.batches.mistakes import explaining_lists
from diffparams._model.verb import forward_verb
from diffparams._utils import call_context
from diffparams._utils.call_context import CallContext
from diffparams._utils.pytrees import PyTree


@forward_verb
def unroll(
    step: Step,
    carry: PyTree,
    xs: PyTree = None,
    *,
    args: tuple[PyTree, ...] = (),
    length: int | None = None,
    method: Method = DEFAULT_METHOD,
    compile: Compile = False,
    progress: bool = False,
) -> tuple[PyTree, PyTree]:
    """Run `carry, y = step(carry, x, *args)` for each `x` of `xs`, differentiably.

    Args:
        step: Returns a carry with the structure, shapes and dtypes of the one it got.
        carry: Any pytree. A module in it becomes a Model.
        xs: A pytree with time along axis 0, `steps(source)`, or None, which every step then gets
            as `x`.
        args: What all steps share. Modules run as private copies. With `compile`, every tensor
            that needs a gradient must come in here, in `carry` or in `xs`.
        length: The number of steps, if there is no `xs`. With 0 steps the outputs are None.
        method: How the loop is differentiated.
        compile: Compile the step, once for any length.
            With "background", calls run uncompiled until the program is ready.
        progress: Show a progress bar for each sweep.

    Returns:
        The last carry, and the steps' outputs `y`, each tensor of which has the shape
        `[steps, ...]`.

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
    checks.check_flags(progress=progress)
    is_compiled = checks.check_compile(compile)
    loop = checked_loop(step, carry, xs, args, length, verb="unroll", takes_steps=True)
    with explaining_lists(xs, "xs"):
        return run_loop(loop._replace(compile=is_compiled, progress=progress), method)


def checked_loop(
    step: Step,
    carry: PyTree,
    xs: PyTree,
    args: tuple[PyTree, ...],
    length: int | None,
    *,
    verb: str,
    takes_steps: bool = False,
) -> Loop:
    """Check the arguments of `verb`, and return the uncompiled loop that they describe.

    Args:
        takes_steps: Whether `xs` may be `steps(source)`.
    """
    checks.check_callable(step, "step", "(carry, x) -> (carry, y)")
    checks.check_count(length, "length", least=0)
    args = checks.check_args(args)
    if takes_steps and isinstance(xs, steps.Steps):
        xs = steps.read(xs)
        length = steps.count_steps(xs, "xs", length, "length")
    elif xs is not None:
        expected = None
        if length is not None:
            expected = (length, "length")
        length = checks.axis_length(*trees.split(xs), "xs", "steps", expected=expected)
    elif length is None:
        raise ValueError(f"{verb}() needs xs or length, to know how many steps to take.")
    checks.check_devices(carry=carry, xs=xs, args=args)
    tensors, tree_spec = trees.split(carry, as_models=True)
    return Loop(step=step, carry=tree_spec.fill(tensors), xs=xs, args=args, length=length)


def run_loop(loop: Loop, method: Method) -> tuple[PyTree, PyTree]:
    """Return the last carry and the stacked outputs, to be differentiated by `method`."""
    if loop.length == 0:
        return loop.carry, None
    if loop.compile and isinstance(loop.xs, steps.ListedSteps) and not has_pieces(loop.xs):
        loop = loop._replace(xs=timeline.stacked_if_alike(loop.xs))
    with CallContext(differentiable=True):
        if torch.is_anomaly_enabled() and not call_context.is_tracing():
            return divergence.run_and_warn(loop, method)
        return frozen.run_without_frozen_weights(loop, method)
