"""Push tangents through a block of steps, in one forward sweep."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from diffparams._loops.forward_rules import ForwardRules
from diffparams._loops.loop import Step, like_first, take_step
from diffparams._model import trees
from diffparams._model.trees import TreeSpec
from diffparams._torch import functorch

Tangents = list[Tensor | None]
"""One per tensor; None where it does not depend on the inputs. With several directions, each
tangent has them along a leading axis."""


class Dual(NamedTuple):
    """A split pytree with its tangents."""

    tensors: list[Tensor]
    tree_spec: TreeSpec
    tangents: Tangents


RunSteps = Callable[[Step, tuple[Any, ...], Any, list[Any]], tuple[Any, list[Any]]]


def run_steps(
    step: Step, args: tuple[Any, ...], carry: Any, xs: list[Any]
) -> tuple[Any, list[Any]]:
    """The last carry, and the outputs."""
    split, ys = trees.split(carry), []
    with ForwardRules().applied():
        for x in xs:
            split, y = take_step(step, split, x, args)
            ys.append(_snapshot(y))
    return split[1].fill(split[0]), ys


def advance(
    carry: Dual, xs: Any, shared: Dual, size: int, mapped: bool, steps: RunSteps
) -> list[Dual]:
    """Take `size` steps, on `xs` of that length. `mapped` says that there are several directions.

    `shared` is `(step, args)`. Returns the carry and the stacked outputs; and then `shared`, if it
    holds modules, which may keep state.
    """
    columns, x_skeleton = trees.split(xs)
    rows = zip(*(column.unbind() for column in columns), strict=True)
    inputs = list(map(x_skeleton.fill, rows)) if columns else [xs] * size
    edge = len(carry.tensors)
    parts: list[tuple[list[Tensor], TreeSpec]] = []

    def run(*duals: Tensor) -> list[Tensor]:
        step, args = shared.tree_spec.fill(duals[edge:])
        last, ys = steps(step, args, carry.tree_spec.fill(duals[:edge]), inputs)
        parts[:] = trees.split(last), _stacked(ys)
        if shared.tree_spec.has_modules:
            parts.append(trees.split((step, args)))
        return [tensor for tensors, _ in parts for tensor in tensors]

    primals, tangents = carry.tensors + shared.tensors, carry.tangents + shared.tangents
    values, slopes = _push(run, primals, tangents, mapped)
    results, at = [], 0
    for tensors, tree_spec in parts:
        end = at + len(tensors)
        results.append(Dual(values[at:end], tree_spec, slopes[at:end]))
        at = end
    return results


def _snapshot(y: Any) -> Any:
    """A later step may write to the tensors of `y`."""
    tensors, tree_spec = trees.split(y, as_models=True)
    return tree_spec.fill([tensor.clone() for tensor in tensors])


def _stacked(ys: list[Any]) -> tuple[list[Tensor], TreeSpec]:
    first, like = trees.split(ys[0], as_models=True)
    if isinstance(ys[0], Tensor):
        with contextlib.suppress(TypeError, RuntimeError):
            return [torch.stack(ys)], like
    rows = [first, *(like_first(y, first, like) for y in ys[1:])]
    return [torch.stack(column) for column in zip(*rows, strict=True)], like


def _push(
    fn: Callable[..., list[Tensor]],
    primals: list[Tensor],
    tangents: Tangents,
    mapped: bool,
) -> tuple[list[Tensor], Tangents]:
    """All that `fn(*primals)` returns, and its tangents.

    A tangent that is absent stays so, instead of becoming a zero that `inf` turns into NaN.
    """
    live = [index for index, tangent in enumerate(tangents) if tangent is not None]
    given: list[Any] = [tangents[index] for index in live]

    def with_duals(duals: Sequence[Tensor]) -> list[Tensor]:
        inputs = trees.put(primals, live, duals)
        return fn(*inputs)

    if not live:
        values = with_duals([])
        return values, [None] * len(values)
    # A dual tensor's elements must not overlap, as those of an expanded one do.
    variables = [primals[index].contiguous() for index in live]
    if not (mapped or functorch.transforms_active() or functorch.forward_mode_active()):
        with forward_ad.dual_level():
            outputs = with_duals(list(map(forward_ad.make_dual, variables, given)))
            pairs = [forward_ad.unpack_dual(output) for output in outputs]
        return [pair.primal for pair in pairs], [pair.tangent for pair in pairs]

    moving: list[bool] = []

    def transformed(*duals: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        outputs = with_duals(duals)
        moving[:] = [forward_ad.unpack_dual(output).tangent is not None for output in outputs]
        # `jvp` refuses to return nothing.
        return [duals[0], *(t for t, flag in zip(outputs, moving, strict=True) if flag)], outputs

    def along(*direction: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        found: Any = torch.func.jvp(transformed, tuple(variables), direction, has_aux=True)
        return found[2], found[1][1:]

    if mapped:
        along = torch.func.vmap(along, out_dims=(None, 0), randomness="same")  # type: ignore[arg-type]
    values, slopes = along(*given)
    rest = iter(slopes)
    return values, [next(rest) if flag else None for flag in moving]
