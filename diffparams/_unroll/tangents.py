"""Push tangents through a block of steps, in one forward sweep."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from diffparams._core import compare, private, trees
from diffparams._core.trees import Skeleton
from diffparams._unroll.forward_rules import ForwardRules
from diffparams._unroll.loop import Step, take_step

Tangents = list[Tensor | None]
"""One per tensor; None where it does not depend on the inputs. With several directions, each
tangent has them along a leading axis."""


class Dual(NamedTuple):
    """A split pytree with its tangents."""

    tensors: list[Tensor]
    skeleton: Skeleton
    tangents: Tangents


class Stepper:
    """Runs steps under `ForwardRules`, for as long as those may be needed.

    Args:
        repeats: Whether every step calls the ops that the first one does.
        inspect: Gets the first step's output.
    """

    def __init__(self, repeats: bool = False, inspect: Callable[[Any], None] | None = None) -> None:
        self._repeats, self._inspect = repeats, inspect
        self._bare = False

    def run(
        self, step: Step, args: tuple[Any, ...], carry: Any, xs: list[Any]
    ) -> tuple[Any, list[Any]]:
        """The last carry, and the outputs."""
        ys: list[Any] = []
        if self._repeats or self._inspect:
            rules = ForwardRules(needed=not self._repeats)
            with rules.applied():
                out = step(carry, xs[0], *args)
            self._bare, self._repeats = not rules.needed, False
            carry, ys = self._loop(lambda *_: out, (), carry, [None])
            if self._inspect:
                self._inspect(ys[0])
                self._inspect = None
        with contextlib.nullcontext() if self._bare else ForwardRules().applied():
            carry, rest = self._loop(step, args, carry, xs[len(ys) :])
        return carry, ys + rest

    def _loop(
        self, step: Step, args: tuple[Any, ...], carry: Any, xs: list[Any]
    ) -> tuple[Any, list[Any]]:
        ys = []
        if self._bare and isinstance(carry, Tensor):
            # Taking a pytree apart costs more than a scalar step. Nothing here writes in place.
            first, shape, dtype = carry, carry.shape, carry.dtype
            for x in xs:
                out = step(carry, x, *args)
                carry = out[0] if isinstance(out, tuple) and len(out) == 2 else None
                if not isinstance(carry, Tensor) or carry.shape != shape or carry.dtype != dtype:
                    take_step(lambda *_, out=out: out, trees.split(first), x, args)
                ys.append(out[1])
            return carry, ys
        split = trees.split(carry)
        for x in xs:
            split, y = take_step(step, split, x, args)
            ys.append(y if self._bare else _snapshot(y))
        return split[1].fill(split[0]), ys


def advance(
    carry: Dual, xs: Any, shared: Dual, size: int, mapped: bool, stepper: Stepper
) -> list[Dual]:
    """Take `size` steps, on `xs` of that length. `mapped` says that there are several directions.

    `shared` is `(step, args)`. Returns the carry and the stacked outputs; and then `shared`, if it
    holds modules, which may keep state.
    """
    columns, x_skeleton = trees.split(xs)
    rows = zip(*(column.unbind() for column in columns), strict=True)
    inputs = list(map(x_skeleton.fill, rows)) if columns else [xs] * size
    edge = len(carry.tensors)
    parts: list[tuple[list[Tensor], Skeleton]] = []

    def run(*duals: Tensor) -> list[Tensor]:
        step, args = shared.skeleton.fill(duals[edge:])
        last, ys = stepper.run(step, args, carry.skeleton.fill(duals[:edge]), inputs)
        parts[:] = trees.split(last), _stacked(ys)
        if shared.skeleton.has_modules:
            parts.append(trees.split((step, args)))
        return [tensor for tensors, _ in parts for tensor in tensors]

    primals, tangents = carry.tensors + shared.tensors, carry.tangents + shared.tangents
    values, slopes = _push(run, primals, tangents, mapped)
    results, at = [], 0
    for tensors, skeleton in parts:
        end = at + len(tensors)
        results.append(Dual(values[at:end], skeleton, slopes[at:end]))
        at = end
    return results


def _snapshot(y: Any) -> Any:
    """A later step may write to the tensors of `y`."""
    tensors, skeleton = trees.split(y, as_models=True)
    return skeleton.fill([tensor.clone() for tensor in tensors])


def _stacked(ys: list[Any]) -> tuple[list[Tensor], Skeleton]:
    first, like = trees.split(ys[0], as_models=True)
    if isinstance(ys[0], Tensor):
        with contextlib.suppress(TypeError, RuntimeError):
            return [torch.stack(ys)], like
    rows = [first, *(like_first(y, first, like) for y in ys[1:])]
    return [torch.stack(column) for column in zip(*rows, strict=True)], like


def like_first(y: Any, first: Sequence[Tensor], like: trees.Skeleton) -> list[Tensor]:
    """The tensors of a step's output, which must match those of the first step."""
    tensors, skeleton = trees.split_like(y, like.spec, as_models=True)
    how = compare.skeleton_difference(like, skeleton, "y")
    if how := how or compare.tensor_difference(first, tensors, skeleton, "y"):
        raise ValueError(
            f"The outputs of step cannot be stacked: {how}. "
            "Return tensors of the same shapes at every step."
        )
    return tensors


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
        inputs = list(primals)
        for index, dual in zip(live, duals, strict=True):
            inputs[index] = dual
        return fn(*inputs)

    if not live:
        values = with_duals([])
        return values, [None] * len(values)
    # A dual tensor's elements must not overlap, as those of an expanded one do.
    variables = [primals[index].contiguous() for index in live]
    if not (mapped or private.transforms_active() or private.forward_mode_active()):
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
