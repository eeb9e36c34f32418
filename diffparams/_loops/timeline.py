"""The data of a loop's steps, of which a replay takes any stretch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from diffparams._model import compare, trees
from diffparams._model.batches.steps import Called, Listed
from diffparams._model.trees import TreeSpec
from diffparams._torch import functorch, internals

Pieces = list[tuple[range, list[Tensor | None]]]
"""Stretches in their order, with the gradients of the tensors that were `cut` for each."""


def each(xs: Any, length: int) -> Iterator[Any]:
    """The `x` of every step."""
    if is_ragged(xs):
        return iter(xs)
    tensors, tree_spec = trees.split(xs)
    columns = [tensor.unbind() for tensor in tensors]
    return (tree_spec.fill([column[time] for column in columns]) for time in range(length))


def is_ragged(xs: Any) -> bool:
    """Whether the steps' data may differ in more than their values."""
    return isinstance(xs, (Listed, Called))


def stacked_if_alike(xs: Listed) -> Any:
    """The batches along a time axis, which one compiled sweep can take; or else `xs` itself."""
    (first, like), *others = rows = [trees.split(batch) for batch in xs]
    if not first or not all(like.mapped(first)) or any(t.layout != torch.strided for t in first):
        return xs
    for tensors, own in others:
        if compare.tree_spec_difference(like, own, "") or compare.tensor_difference(
            first, tensors, own, ""
        ):
            return xs
    return like.fill([torch.stack(column) for column in zip(*(r[0] for r in rows), strict=True)])


class Timeline:
    """Tensors with a time axis. Like its subclasses, it holds none of them."""

    def __init__(self, xs: Any) -> None:
        self._skeleton = trees.split(xs)[1]

    def cut(self, values: list[Any], steps: range) -> list[Any]:
        """The tensors of some steps, from those of all."""
        return [x[steps.start : steps.stop] for x in values]

    def flags(self, values: list[bool], steps: range) -> list[bool]:
        """A flag for each tensor that is `cut`, from those of all."""
        return values

    def fill(self, tensors: list[Tensor], steps: range) -> Any:
        """The `xs` of a loop over `steps`, from the tensors that were `cut` for them."""
        return self._skeleton.fill(tensors)

    def gradients(self, pieces: Pieces, tensors: list[Tensor]) -> list[Tensor | None]:
        """Those of all tensors."""
        found: list[Tensor | None] = []
        for index, x in enumerate(tensors):
            own = [(steps, g) for steps, grads in pieces if (g := grads[index]) is not None]
            found.append(torch.cat(list(_filled(own, x))) if own else None)
        return found

    def check(self) -> None:
        """Raise if a replay has got other data than the first run."""


def _filled(pieces: list[tuple[range, Tensor]], x: Tensor) -> Iterator[Tensor]:
    done = 0
    for steps, grad in pieces:
        yield from (torch.zeros_like(x[done : steps.start]), grad)
        done = steps.stop
    yield torch.zeros_like(x[done:])


class _OfList(Timeline):
    """The tensors of one batch after another."""

    def __init__(self, xs: Listed) -> None:
        split = [trees.split(batch) for batch in xs]
        self._skeletons = [tree_spec for _, tree_spec in split]
        self._edges = [0, *itertools.accumulate(len(tensors) for tensors, _ in split)]

    def cut(self, values: list[Any], steps: range) -> list[Any]:
        return values[self._edges[steps.start] : self._edges[steps.stop]]

    flags = cut

    def fill(self, tensors: list[Tensor], steps: range) -> Listed:
        edges = [
            edge - self._edges[steps.start] for edge in self._edges[steps.start : steps.stop + 1]
        ]
        spans = zip(steps, itertools.pairwise(edges), strict=True)
        return Listed([self._skeletons[time].fill(tensors[a:b]) for time, (a, b) in spans])

    def gradients(self, pieces: Pieces, tensors: list[Tensor]) -> list[Tensor | None]:
        found: list[Tensor | None] = [None] * len(tensors)
        for steps, grads in pieces:
            found[self._edges[steps.start] : self._edges[steps.stop]] = grads
        return found


class _OfFunction(Timeline):
    """Batches that are made again for each replay. Only a checksum of each is kept."""

    def __init__(self, xs: Called, method: str) -> None:
        self._function, self._method = xs.function, method
        self._seen: dict[int, tuple[TreeSpec, list[Any], list[Tensor]]] = {}
        self._doubts: list[tuple[int, Tensor]] = []

    def fill(self, tensors: list[Tensor], steps: range) -> Called:
        return Called(self._batch, steps)

    def _batch(self, time: int) -> Any:
        batch = self._function(time)
        tensors, tree_spec = trees.split(batch)
        if any(map(functorch.needs_grad, tensors)):
            raise RuntimeError(
                f"The function in steps() gave a tensor that requires grad at step {time}, and "
                f"{self._method} would lose its gradient. Pass a list of the batches, or pass the "
                "tensor in args and put its indices in the batch."
            )
        forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        sums = [functorch.on_plain(_checksum, t) for t in tensors if not t.is_meta]
        first = self._seen.setdefault(time, (tree_spec, forms, sums))
        if first[2] is not sums:
            if forms != first[1] or compare.tree_spec_difference(first[0], tree_spec, "batch"):
                raise self._changed(time)
            for new, old in zip(sums, first[2], strict=True):
                self._doubts.append((time, functorch.on_plain(torch.ne, new, old)))
            if all(doubt.is_cpu for _, doubt in self._doubts[-len(sums) :]):
                self.check()
        return batch

    def check(self) -> None:
        doubts, self._doubts = self._doubts, []
        if doubts and functorch.on_plain(_any, *(doubt for _, doubt in doubts)):
            raise self._changed(next(t for t, doubt in doubts if functorch.on_plain(bool, doubt)))

    def _changed(self, time: int) -> RuntimeError:
        return RuntimeError(
            f"The function in steps() gave another batch for step {time} when {self._method} "
            "replayed it for backward(). Make it depend on the step's number and torch's own "
            "generator alone, or pass a list or a DataLoader, whose batches are kept."
        )


def _any(*flags: Tensor) -> bool:
    device = next((flag.device for flag in flags if not flag.is_cpu), flags[0].device)
    return bool(torch.stack([flag.to(device) for flag in flags]).any())


def _checksum(tensor: Tensor) -> Tensor:
    """Of the bits and their places, in integers, whose sum does not depend on its order."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        return 3 * _checksum(tensor.indices()) + _checksum(tensor.values())
    flat = internals.written_out(tensor).clone(memory_format=torch.contiguous_format).view(-1)
    words = flat.view(torch.int32 if flat.element_size() >= 4 else torch.uint8).long()
    mixed = (words + torch.arange(len(words), device=words.device) * _ODD[0]) * _ODD[1]
    return (mixed ^ (mixed >> 29)).sum()


_ODD = (0x1E3779B97F4A7C15, 0x2545F4914F6CDD1D)


def of(xs: Any, method: str) -> Timeline:
    """The timeline for the `xs` of a loop that `method` replays."""
    if isinstance(xs, Called):
        return _OfFunction(xs, method)
    return _OfList(xs) if isinstance(xs, Listed) else Timeline(xs)
