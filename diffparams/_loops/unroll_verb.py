"""`unroll`: a differentiable scan."""

from __future__ import annotations

from typing import Any

from diffparams._compile.background import Compile
from diffparams._loops.loop import Method, Step
from diffparams._loops.unroll import DEFAULT_METHOD, check_method, checked_loop, run
from diffparams._model.batches import checks
from diffparams._model.batches.mistakes import explaining_lists
from diffparams._model.verb import forward_verb


@forward_verb
def unroll(
    step: Step,
    carry: Any,
    xs: Any = None,
    *,
    args: tuple[Any, ...] = (),
    length: int | None = None,
    method: Method = DEFAULT_METHOD,
    compile: Compile = False,
    progress: bool = False,
) -> tuple[Any, Any]:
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
    checks.check_flags(compile=compile, progress=progress)
    loop = checked_loop(step, carry, xs, args, length, "unroll")
    with explaining_lists(xs, "xs"):
        return run(loop._replace(compile=bool(compile), progress=progress), method)
