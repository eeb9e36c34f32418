"""`step_grads` and `iter_step_grads`: every step's gradient from one forward sweep."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from diffparams._compile import background
from diffparams._compile.background import Compile
from diffparams._loops import timeline
from diffparams._loops.forward_mode.basis import TangentBasis
from diffparams._loops.forward_mode.rollout import Rollout, join_blocks
from diffparams._loops.forward_mode.tangents import Dual, Tangents, time_axis_of_tangents
from diffparams._loops.scan import Loop
from diffparams._loops.step_checks import Step, checked_step
from diffparams._loops.unroll import checked_loop
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.trees import TreeSpec
from diffparams._model.verb import verb
from diffparams._torch import functorch
from diffparams._utils import call_context, memory, random_state
from diffparams._utils.call_context import CallContext
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import PyTree

_BYTES_THAT_SURELY_FIT = 2**26
_SMALL_JACOBIAN_BYTES = 2**16


@verb
def step_grads(
    step: Step,
    carry: PyTree,
    xs: PyTree = None,
    *,
    args: tuple[PyTree, ...] = (),
    length: int | None = None,
    wrt: Literal["carry", "args"] = "carry",
    compile: Compile = False,
) -> tuple[PyTree, PyTree]:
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
    loop = checked_loop(step, carry, xs, args, length, verb="step_grads")
    loop = loop._replace(compile=checks.check_compile(compile))
    variables = _choose_variables(loop, wrt)
    if loop.length == 0:
        return None, None

    jacobian_bytes = variables.basis.count * variables.basis.nbytes
    with CallContext(differentiable=True):
        if jacobian_bytes > _BYTES_THAT_SURELY_FIT:
            # With this many directions even one step is slow, so ask a plain one for its size.
            _check_result_fits(loop, variables, _differentiable_bytes(_first_output(loop)))
        rollout = _rollout(loop, variables)
        blocks: list[Dual] = []
        for block in rollout.blocks(single_first_step=jacobian_bytes > _SMALL_JACOBIAN_BYTES):
            if not blocks:
                step_bytes = _differentiable_bytes(block.value) // rollout.time
                _check_result_fits(loop, variables, step_bytes)
            blocks.append(block)
        return _with_jacobians(join_blocks(blocks, mapped=variables.basis.mapped), variables)


def iter_step_grads(
    step: Step,
    carry: PyTree,
    xs: PyTree = None,
    *,
    args: tuple[PyTree, ...] = (),
    length: int | None = None,
    wrt: Literal["carry", "args"] = "carry",
    compile: Compile = False,
) -> Iterator[tuple[PyTree, PyTree]]:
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
    _refuse_inference_mode()
    in_background = compile == background.NAME
    loop = checked_loop(step, carry, xs, args, length, verb="iter_step_grads")
    loop = loop._replace(compile=in_background or checks.check_compile(compile))
    variables = _choose_variables(loop, wrt)
    is_nested = call_context.keeps_graphs() or functorch.transforms_active()
    keeps_graph = is_nested and torch.is_grad_enabled()
    with torch.set_grad_enabled(keeps_graph):
        rollout = _rollout(loop, variables)

    def results() -> Iterator[tuple[PyTree, PyTree]]:
        while rollout.time < loop.length:
            _refuse_inference_mode()
            context = CallContext(differentiable=True, background=in_background)
            with torch.set_grad_enabled(keeps_graph), context:
                y = _only_step(rollout.advance(1), variables.basis)
                result = _with_jacobians(y, variables)
            # No mode of ours may be left on here, where the caller's code runs.
            yield result

    return results()


class _Variables(NamedTuple):
    """The tree that a loop is differentiated by: `name` is "carry" or "args"."""

    name: str
    tree_spec: TreeSpec
    basis: TangentBasis


def _choose_variables(loop: Loop, wrt: str) -> _Variables:
    """Give a direction to each floating-point number; of a model, to the trainable parameters."""
    if wrt == "carry":
        tensors, tree_spec = trees.split(loop.carry)
        other = "args"
    elif wrt == "args":
        tensors, tree_spec = trees.split(loop.args)
        other = "carry"
    else:
        raise ValueError(f"wrt must be 'carry' or 'args', not {wrt!r}.")
    indices = []
    for index, is_varied in enumerate(tree_spec.in_group("params", outside=True)):
        if is_varied and tensors[index].is_complex():
            raise TypeError(
                f"{tree_spec.paths(wrt)[index]} is complex. "
                "Pass torch.view_as_real() of it, to differentiate by both parts."
            )
        if is_varied and tensors[index].is_floating_point():
            indices.append(index)

    count = sum(tensors[index].numel() for index in indices)
    if count == 0:
        raise ValueError(
            f"{wrt} holds no floating-point tensor or trainable parameter to differentiate by. "
            f"Make it one, as in torch.tensor(1.0), or pass wrt={other!r}."
        )
    basis = TangentBasis(tensors, indices, mapped=count > 1)
    if basis.mapped:
        needed = count * (_differentiable_bytes(loop.carry) + basis.nbytes)
        _check_fits(needed, loop, basis, what=f"The derivatives of one carry by {wrt}")
    return _Variables(name=wrt, tree_spec=tree_spec, basis=basis)


def _rollout(loop: Loop, variables: _Variables) -> Rollout:
    carry_tensors, carry_spec = trees.split(loop.carry)
    shared_tensors, _ = trees.split((loop.step, loop.args))
    carry_tangents: Tangents = [None] * len(carry_tensors)
    shared_tangents: Tangents = [None] * len(shared_tensors)
    units = variables.basis.unit_tangents()
    if variables.name == "carry":
        carry_tangents = units
    else:
        # `step` may itself be a module, whose tensors come first.
        shared_tangents[-len(units) :] = units

    # A step that writes in place must not reach the caller's tensors.
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in carry_tensors]
    loop = loop._replace(carry=carry_spec.fill(copies))
    return Rollout(loop, carry_tangents, shared_tangents, mapped=variables.basis.mapped)


def _only_step(ys: Dual, basis: TangentBasis) -> Dual:
    """Drop the time axis from the stacked outputs of one step."""
    time_axis = time_axis_of_tangents(mapped=basis.mapped)
    y = trees.map_tensors(lambda tensor: tensor[0], ys.value)
    return ys._replace(value=y).map_tangents(lambda tangent: tangent.select(time_axis, 0))


def _with_jacobians(ys: Dual, variables: _Variables) -> tuple[PyTree, PyTree]:
    """Return `ys.value`, and its tree with a tree of Jacobians in place of each tensor."""
    tensors, tree_spec = trees.split(ys.value)
    jacobians = []
    for tensor, tangent in zip(tensors, ys.tangents, strict=True):
        if is_differentiable(tensor):
            blocks = variables.basis.jacobians(tensor, tangent)
            jacobians.append(variables.tree_spec.like_gradients(blocks))
        else:
            jacobians.append(None)
    return ys.value, tree_spec.like_gradients(jacobians)


def _refuse_inference_mode() -> None:
    if torch.is_inference_mode_enabled():
        raise RuntimeError(
            "iter_step_grads() cannot run under torch.inference_mode(). "
            "Use torch.no_grad() instead."
        )


def _first_output(loop: Loop) -> PyTree:
    """Return the first `y`, from a trial that leaves the inputs and the random state alone."""
    carry = trees.map_tensors(torch.clone, loop.carry)
    x = next(timeline.each(timeline.segment(loop.xs, range(1)), 1))
    step, args = trees.isolated((loop.step, loop.args))
    with random_state.preserved([_main_device(loop)]):
        _, y = checked_step(carry, x, step, args)
    return y


def _differentiable_bytes(tree: PyTree) -> int:
    tensors, _ = trees.split(tree)
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors if is_differentiable(tensor))


def _main_device(loop: Loop) -> torch.device:
    tensors, _ = trees.split((loop.carry, loop.args))
    return max(tensors, key=Tensor.numel).device


def _check_result_fits(loop: Loop, variables: _Variables, output_bytes: int) -> None:
    """Refuse a result that is too large, given the size of one step's output."""
    # The blocks and the result that joins them exist side by side.
    needed = 2 * loop.length * output_bytes * (1 + variables.basis.count)
    what = f"The gradients of {loop.length:,} steps"
    hint = "Take them one at a time with iter_step_grads(). "
    _check_fits(needed, loop, variables.basis, what=what, hint=hint)


def _check_fits(needed: int, loop: Loop, basis: TangentBasis, *, what: str, hint: str = "") -> None:
    if needed <= _BYTES_THAT_SURELY_FIT:
        return
    device = _main_device(loop)
    total = memory.total(device)
    if needed > total:
        raise MemoryError(
            f"{what} need {needed / 1e9:,.1f} GB of memory, for {basis.count:,} input elements, "
            f"but device {device} has {total / 1e9:,.1f} GB. {hint}For one loss's gradient by many "
            "inputs, use unroll() and backward()."
        )
