"""Push tangents through a function of pytrees, in one direction or in many at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from diffparams._model import trees
from diffparams._model.trees import TreeSpec
from diffparams._torch import functorch
from diffparams._utils.pytrees import PyTree

Tangents = list[Tensor | None]
"""A tangent for each tensor of a pytree, or None for one that does not depend on the inputs.

An absent tangent must not become a zero, which an infinite slope would turn into NaN. With several
directions, each tangent has them along axis 0.
"""
_FlatFunction = Callable[[Sequence[Tensor]], list[Tensor]]


class Dual(NamedTuple):
    """A pytree, and the tangents of its tensors in the order of `trees.split`."""

    value: PyTree
    tangents: Tangents

    def map_tangents(self, function: Callable[[Tensor], Tensor]) -> Dual:
        """Return the same value, with `function` applied to each tangent that is not None."""
        tangents = [None if tangent is None else function(tangent) for tangent in self.tangents]
        return Dual(value=self.value, tangents=tangents)


def time_axis_of_tangents(*, mapped: bool) -> int:
    """Return the time axis of stacked outputs' tangents: after the directions, if `mapped`."""
    return 1 if mapped else 0


def push(
    function: Callable[..., Sequence[PyTree]], inputs: Sequence[Dual], *, mapped: bool
) -> list[Dual]:
    """Return each of the pytrees that `function` makes of the `inputs`, with its tangents.

    Args:
        mapped: Whether the tangents have several directions.
    """
    primals, input_spec = trees.split([dual.value for dual in inputs])
    tangents = [tangent for dual in inputs for tangent in dual.tangents]
    moving = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}
    output_specs: list[tuple[TreeSpec, int]] = []

    def flat_function(variables: Sequence[Tensor]) -> list[Tensor]:
        flat_outputs = []
        for output in function(*input_spec.fill(trees.put(primals, moving, variables))):
            tensors, tree_spec = trees.split(output)
            output_specs.append((tree_spec, len(tensors)))
            flat_outputs += tensors
        return flat_outputs

    # A dual tensor's elements must not overlap, as those of an expanded one do.
    variables = [primals[index].contiguous() for index in moving]
    directions = list(moving.values())
    if not moving:
        values = flat_function([])
        slopes: Tangents = [None] * len(values)
    elif mapped or functorch.transforms_active() or functorch.forward_mode_active():
        values, slopes = _push_by_transforms(flat_function, variables, directions, mapped=mapped)
    else:
        values, slopes = _push_by_dual_tensors(flat_function, variables, directions)

    results = []
    start = 0
    for tree_spec, count in output_specs:
        part = slice(start, start + count)
        results.append(Dual(value=tree_spec.fill(values[part]), tangents=slopes[part]))
        start += count
    return results


def _push_by_dual_tensors(
    function: _FlatFunction, primals: list[Tensor], tangents: list[Tensor]
) -> tuple[list[Tensor], Tangents]:
    """Push one direction without `torch.func`, which makes each op several times cheaper."""
    with forward_ad.dual_level():
        outputs = function(list(map(forward_ad.make_dual, primals, tangents)))
        pairs = [forward_ad.unpack_dual(output) for output in outputs]
    return [pair.primal for pair in pairs], [pair.tangent for pair in pairs]


def _push_by_transforms(
    function: _FlatFunction, primals: list[Tensor], tangents: list[Tensor], *, mapped: bool
) -> tuple[list[Tensor], Tangents]:
    moving_outputs: list[int] = []

    def moving_and_all(*variables: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        outputs = function(variables)
        for index, output in enumerate(outputs):
            if forward_ad.unpack_dual(output).tangent is not None:
                moving_outputs.append(index)
        # `jvp` refuses a function that returns nothing.
        return [variables[0], *(outputs[index] for index in moving_outputs)], outputs

    def along(*direction: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        result = torch.func.jvp(moving_and_all, tuple(primals), direction, has_aux=True)
        _, slopes, values = cast(tuple[object, list[Tensor], list[Tensor]], result)
        return values, slopes[1:]

    if mapped:
        stacked_values, slopes = torch.func.vmap(along, randomness="same")(*tangents)
        # They are the same in every direction, but `out_dims=None` fails inside another `vmap`.
        values = [stacked[0] for stacked in stacked_values]
    else:
        values, slopes = along(*tangents)

    all_slopes: Tangents = [None] * len(values)
    for index, slope in zip(moving_outputs, slopes, strict=True):
        # Under `vmap` a scalar's tangent is a vector, which takes part in type promotion.
        all_slopes[index] = slope.to(values[index].dtype)
    return values, all_slopes
