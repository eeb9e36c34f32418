"""The `xs` of a loop: a pytree with a time axis, a list of batches, or a function of the step."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from diffparams._model import compare, trees
from diffparams._model.batches.steps import CalledSteps, ListedSteps
from diffparams._utils.pytrees import PyTree


def is_ragged(xs: PyTree) -> bool:
    """Return whether the steps' data may differ in more than their values."""
    return isinstance(xs, (ListedSteps, CalledSteps))


def each(xs: PyTree, length: int) -> Iterator[PyTree]:
    """Return an iterator over the `x` of every step."""
    if xs is None:
        return itertools.repeat(None, length)
    if is_ragged(xs):
        return iter(xs)
    tensors, tree_spec = trees.split(xs)
    columns = [tensor.unbind() for tensor in tensors]
    return (tree_spec.fill([column[time] for column in columns]) for time in range(length))


def segment(xs: PyTree, steps: range) -> PyTree:
    """Return the `xs` of some consecutive steps. A function's batches are made at once."""
    if isinstance(xs, ListedSteps):
        return ListedSteps(xs.batches[steps.start : steps.stop])
    if isinstance(xs, CalledSteps):
        return ListedSteps([xs.function(xs.times[time]) for time in steps])
    return trees.map_tensors(lambda tensor: tensor[steps.start : steps.stop], xs)


def stacked_if_alike(xs: ListedSteps) -> PyTree:
    """Return the batches along a time axis, as one compiled sweep takes them, or else `xs`."""
    first, first_spec = trees.split(xs.batches[0])
    if not first or not all(first_spec.mapped(first)):
        return xs
    if any(tensor.layout != torch.strided for tensor in first):
        return xs
    rows = []
    for batch in xs:
        tensors, tree_spec = trees.split(batch)
        if compare.tree_spec_difference(first_spec, tree_spec, "") is not None:
            return xs
        if compare.tensor_difference(first, tensors, tree_spec, "") is not None:
            return xs
        rows.append(tensors)
    return first_spec.fill([torch.stack(column) for column in zip(*rows, strict=True)])
