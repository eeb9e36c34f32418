"""`step_grads` and `iter_step_grads`: every step's gradient from one forward sweep."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from diffparams._compile import background
from diffparams._compile.background import Compile
from diffparams._loops.jacobian import Basis, size_of
from diffparams._loops.loop import Loop, Step, like_first, take_step
from diffparams._loops.rollout import Rollout
from diffparams._loops.tangents import Dual
from diffparams._loops.unroll import checked_loop
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.verb import verb
from diffparams._torch import functorch
from diffparams._utils import generators, memory, scope

_SURELY_FITS = 2**26


@verb
def step_grads(
    step: Step,
    carry: Any,
    xs: Any = None,
    *,
    args: tuple[Any, ...] = (),
    length: int | None = None,
    wrt: Literal["carry", "args"] = "carry",
    compile: Compile = False,
) -> tuple[Any, Any]:
    """Run the loop of `unroll`; return every step's `y`, and its derivative by the first carry.

    This is forward mode, so the cost is the number of steps times the size of the input. The
    results are differentiable, unless under `torch.no_grad()`.

    Args:
        step: `step(carry, x, *args) -> (carry, y)`.
        carry: Any pytree.
        xs: A pytree with time along axis 0, or None.
        args: What all steps share.
        length: The number of steps, if there is no `xs`. With 0 steps both results are None.
        wrt: Differentiate by the initial `"carry"`, or by the tuple `"args"`.
        compile: Compile the sweep, once for any length.
            With "background", calls run uncompiled until the program is ready.

    Returns:
        `ys`, stacked along axis 0, and `grads`: the tree of `y`, with the tree of the input in
        place of each tensor. Its leaves have the shape `[steps, *y.shape, *input.shape]`. A Model
        or module becomes a dict of its trainable parameters, and an integer or Python value None.

    Raises:
        MemoryError: The result would not fit in the device's memory.

    Example:
        >>> def step(y, _):
        ...     return y**2, y**2
        >>> ys, grads = dp.step_grads(step, torch.tensor(1.0), length=4)
        >>> grads
        tensor([ 2.,  4.,  8., 16.])
    """
    loop, basis = _checked(
        step, carry, xs, args, length, wrt, checks.check_compile(compile), "step_grads"
    )
    if not loop.length:
        return None, None
    with scope.Scope(differentiable=True):
        if basis.count * basis.nbytes > _SURELY_FITS:
            # With this many directions even one step is slow, so ask a plain one for its size.
            _check_result(loop, basis, _first_output(loop))
        blocks = Rollout(loop, basis).blocks(lambda y: _check_result(loop, basis, y))
        return _joined(list(blocks), basis)


def iter_step_grads(
    step: Step,
    carry: Any,
    xs: Any = None,
    *,
    args: tuple[Any, ...] = (),
    length: int | None = None,
    wrt: Literal["carry", "args"] = "carry",
    compile: Compile = False,
) -> Iterator[tuple[Any, Any]]:
    """`step_grads`, yielding each step's `(y, grad)` in constant memory.

    A step runs only when its result is asked for. The results keep no graph, except inside a loop
    of ours, `compile` or a `torch.func` transform.

    Returns:
        An iterator of pairs `(y, grad)`. Each leaf of `grad` has the shape
        `[*y.shape, *input.shape]`.

    Example:
        >>> def step(y, _):
        ...     return y**2, y**2
        >>> sweep = dp.iter_step_grads(step, torch.tensor(1.0), length=10**9)
        >>> next(t for t, (y, grad) in enumerate(sweep) if grad > 1000)
        9
    """
    loop, basis = _checked(
        step, carry, xs, args, length, wrt, compile == background.NAME or compile, "iter_step_grads"
    )
    nested = scope.in_differentiable_scope() or functorch.transforms_active()
    recording = nested and torch.is_grad_enabled()
    with torch.set_grad_enabled(recording):
        rollout = Rollout(loop, basis)

    def results() -> Iterator[tuple[Any, Any]]:
        # No mode of ours is left on at a `yield`, where the caller's code runs.
        for _ in range(loop.length):
            _check_mode("iter_step_grads")
            with (
                torch.set_grad_enabled(recording),
                scope.Scope(differentiable=True, background=compile == background.NAME),
            ):
                stacked, like, slopes = rollout.step()
                ys = [y[0] for y in stacked]
                axis = int(basis.mapped)
                tangents = [None if t is None else t.select(axis, 0) for t in slopes]
                result = like.fill(ys), basis.jacobians(ys, like, tangents)
            yield result

    return results()


def _checked(
    step: Step, carry: Any, xs: Any, args: Any, length: Any, wrt: Any, compile: bool, verb: str
) -> tuple[Loop, Basis]:
    if wrt not in ("carry", "args"):
        raise ValueError(f"wrt must be 'carry' or 'args', not {wrt!r}.")
    _check_mode(verb)
    checks.check_flags(compile=compile)
    loop = checked_loop(step, carry, xs, args, length, verb)._replace(compile=compile)
    basis = Basis(loop.carry if wrt == "carry" else loop.args, wrt)
    if basis.mapped:
        state = size_of(loop.carry) + basis.nbytes
        _check_fits(basis.count * state, loop, f"The derivatives of one carry by {wrt}", basis)
    return loop, basis


def _check_mode(verb: str) -> None:
    if torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"{verb}() cannot run under torch.inference_mode(). Use torch.no_grad() instead."
        )


def _check_result(loop: Loop, basis: Basis, y: Any) -> None:
    # The blocks and the result that joins them exist side by side.
    needed = 2 * loop.length * size_of(y) * (1 + basis.count)
    hint = "Take them one at a time with iter_step_grads(). "
    _check_fits(needed, loop, f"The gradients of {loop.length:,} steps", basis, hint)


def _check_fits(needed: int, loop: Loop, what: str, basis: Basis, hint: str = "") -> None:
    if needed <= _SURELY_FITS:
        return
    tensors, _ = trees.split((loop.carry, loop.args))
    device = max(tensors, key=Tensor.numel).device
    if needed > (total := memory.total(device)):
        raise MemoryError(
            f"{what} need {needed / 1e9:,.1f} GB of memory, for {basis.count:,} input elements, "
            f"but device {device} has {total / 1e9:,.1f} GB. {hint}For one loss's gradient by many "
            "inputs, use unroll() and backward()."
        )


def _first_output(loop: Loop) -> Any:
    """The first `y`, from a trial step that leaves the inputs and the random state alone."""
    tensors, _ = trees.split((loop.carry, loop.args))
    device = max(tensors, key=Tensor.numel).device
    with generators.forked(device):
        carry = trees.map_tensors(torch.clone, loop.carry)
        x = trees.map_tensors(lambda column: column[0], loop.xs)
        step, args = trees.isolated((loop.step, loop.args))
        return take_step(step, trees.split(carry), x, args)[1]


def _joined(blocks: list[Dual], basis: Basis) -> tuple[Any, Any]:
    first = blocks[0]
    ys, like, tangents = first
    if len(blocks) > 1:
        columns = zip(*(_aligned(block, first) for block in blocks), strict=True)
        ys, tangents = [], []
        for column in columns:
            values, slopes = zip(*column, strict=True)
            ys.append(torch.cat(values))
            tangents.append(_joined_tangent(values, slopes, basis))
    return like.fill(ys), basis.jacobians(ys, like, tangents)


def _aligned(block: Dual, first: Dual) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The outputs of `block` with their tangents, which must be like those of `first`."""
    pairs = list(zip(block.tensors, block.tangents, strict=True))
    shapes = [[(y.shape[1:], y.dtype) for y in own.tensors] for own in (block, first)]
    if not any(first.tree_spec.leaves) and (block.tree_spec, shapes[0]) == (
        first.tree_spec,
        shapes[1],
    ):
        return iter(pairs)
    heads = [y[0] for y in block.tensors]
    places = {id(head): place for place, head in enumerate(heads)}
    ordered = like_first(
        block.tree_spec.fill(heads), [y[0] for y in first.tensors], first.tree_spec
    )
    return (pairs[places[id(head)]] for head in ordered)


def _joined_tangent(ys: Sequence[Tensor], slopes: Sequence[Any], basis: Basis) -> Tensor | None:
    if all(slope is None for slope in slopes):
        return None
    lead = (basis.count,) * basis.mapped
    pairs = zip(ys, slopes, strict=True)
    return torch.cat([y.new_zeros(lead + y.shape) if s is None else s for y, s in pairs], len(lead))
