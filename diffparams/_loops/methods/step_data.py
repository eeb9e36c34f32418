"""The `xs` of a replayed loop as flat lists of tensors, from which a replay takes any segment.

These classes hold none of those tensors, since under a transform a backward pass gets new wrappers.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from diffparams._model import compare, trees
from diffparams._model.batches.steps import CalledSteps, ListedSteps
from diffparams._model.trees import TreeSpec
from diffparams._ops.derivatives import Grads
from diffparams._torch import functorch, internals
from diffparams._utils.pytrees import PyTree

_PLACE_MULTIPLIER = 0x1E3779B97F4A7C15
_MIXING_MULTIPLIER = 0x2545F4914F6CDD1D


class SegmentGrads(NamedTuple):
    """The gradients of the tensors that `StepData.tensors_of` gave for `steps`."""

    steps: range
    grads: Grads


def step_data(xs: PyTree, method_name: str) -> StepData:
    """Return the `StepData` for the `xs` of a loop that the named method replays."""
    if isinstance(xs, CalledSteps):
        return _CalledData(xs, method_name)
    if isinstance(xs, ListedSteps):
        return _ListedData(xs)
    return StepData(xs)


class StepData:
    """Describes a pytree of tensors with a time axis. Its subclasses describe the other forms."""

    def __init__(self, xs: PyTree) -> None:
        _, self._tree_spec = trees.split(xs)

    def tensors_of(self, tensors: list[Tensor], steps: range) -> list[Tensor]:
        """Return the tensors of some steps, given those of all steps."""
        return [tensor[steps.start : steps.stop] for tensor in tensors]

    def flags_of(self, flags: list[bool], steps: range) -> list[bool]:
        """Return a flag for each of `tensors_of` the steps, given those of all tensors."""
        return flags

    def fill(self, tensors: list[Tensor], steps: range) -> PyTree:
        """Return the `xs` of a loop over `steps`, from the `tensors_of` those."""
        return self._tree_spec.fill(tensors)

    def join_grads(self, segments: list[SegmentGrads], tensors: list[Tensor]) -> Grads:
        """Return the gradients of all `tensors`, from those of some segments in their order."""
        grads: Grads = []
        for index, tensor in enumerate(tensors):
            pieces = []
            time = 0
            for segment in segments:
                grad = segment.grads[index]
                if grad is not None:
                    pieces += [torch.zeros_like(tensor[time : segment.steps.start]), grad]
                    time = segment.steps.stop
            if pieces:
                grads.append(torch.cat([*pieces, torch.zeros_like(tensor[time:])]))
            else:
                grads.append(None)
        return grads

    def verify(self) -> None:
        """Raise if a replay has got other data than the first run."""


class _ListedData(StepData):
    """The tensors of one batch after another."""

    def __init__(self, xs: ListedSteps) -> None:
        self._tree_specs = []
        self._starts = [0]
        for batch in xs:
            tensors, tree_spec = trees.split(batch)
            self._tree_specs.append(tree_spec)
            self._starts.append(self._starts[-1] + len(tensors))

    def _span(self, steps: range) -> slice:
        return slice(self._starts[steps.start], self._starts[steps.stop])

    def tensors_of(self, tensors: list[Tensor], steps: range) -> list[Tensor]:
        return tensors[self._span(steps)]

    def flags_of(self, flags: list[bool], steps: range) -> list[bool]:
        return flags[self._span(steps)]

    def fill(self, tensors: list[Tensor], steps: range) -> ListedSteps:
        remaining = iter(tensors)
        batches = []
        for time in steps:
            count = self._starts[time + 1] - self._starts[time]
            batches.append(self._tree_specs[time].fill(list(itertools.islice(remaining, count))))
        return ListedSteps(batches)

    def join_grads(self, segments: list[SegmentGrads], tensors: list[Tensor]) -> Grads:
        grads: Grads = [None] * len(tensors)
        for segment in segments:
            grads[self._span(segment.steps)] = segment.grads
        return grads


class _BatchSummary(NamedTuple):
    tree_spec: TreeSpec
    forms: list[tuple[torch.Size, torch.dtype, torch.device]]
    checksums: list[Tensor]


class _CalledData(StepData):
    """Batches that a function makes again for each replay. Only a checksum of each is kept."""

    def __init__(self, xs: CalledSteps, method_name: str) -> None:
        self._function = xs.function
        self._method_name = method_name
        self._first_run: dict[int, _BatchSummary] = {}
        self._mismatches: list[tuple[int, Tensor]] = []
        """Steps, each with a flag that has not been read because it is on an accelerator."""

    def fill(self, tensors: list[Tensor], steps: range) -> CalledSteps:
        return CalledSteps(self._checked_batch, steps)

    def verify(self) -> None:
        mismatches = self._mismatches
        self._mismatches = []
        if mismatches and functorch.on_plain(_any_true, *(flag for _, flag in mismatches)):
            self._refuse(next(time for time, flag in mismatches if functorch.on_plain(bool, flag)))

    def _checked_batch(self, time: int) -> PyTree:
        batch = self._function(time)
        tensors, tree_spec = trees.split(batch)
        if any(functorch.needs_grad(tensor) for tensor in tensors):
            raise RuntimeError(
                f"The function in steps() gave a tensor that requires grad at step {time}, and "
                f"{self._method_name} would lose its gradient. Pass a list of the batches, or pass "
                "the tensor in args and put its indices in the batch."
            )
        real_tensors = [tensor for tensor in tensors if not tensor.is_meta]
        summary = _BatchSummary(
            tree_spec=tree_spec,
            forms=[(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors],
            checksums=[functorch.on_plain(_checksum, tensor) for tensor in real_tensors],
        )
        if time in self._first_run:
            self._compare(time, summary)
        else:
            self._first_run[time] = summary
        return batch

    def _compare(self, time: int, summary: _BatchSummary) -> None:
        first = self._first_run[time]
        difference = compare.tree_spec_difference(first.tree_spec, summary.tree_spec, "batch")
        if difference is not None or summary.forms != first.forms:
            self._refuse(time)
        for new, old in zip(summary.checksums, first.checksums, strict=True):
            self._mismatches.append((time, functorch.on_plain(torch.ne, new, old)))
        if all(checksum.is_cpu for checksum in summary.checksums):
            self.verify()

    def _refuse(self, time: int) -> NoReturn:
        raise RuntimeError(
            f"The function in steps() gave another batch for step {time} when {self._method_name} "
            "replayed it for backward(). Make it depend on the step's number and torch's own "
            "generator alone, or pass a list or a DataLoader, whose batches are kept."
        )


def _any_true(*flags: Tensor) -> bool:
    device = next((flag.device for flag in flags if not flag.is_cpu), flags[0].device)
    return bool(torch.stack([flag.to(device) for flag in flags]).any())


def _checksum(tensor: Tensor) -> Tensor:
    """Hash the bits and their places in integers, whose sum does not depend on its order."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        return 3 * _checksum(tensor.indices()) + _checksum(tensor.values())
    flat = internals.written_out(tensor).clone(memory_format=torch.contiguous_format).view(-1)
    words = flat.view(torch.int32 if flat.element_size() >= 4 else torch.uint8).long()
    places = torch.arange(len(words), device=words.device)
    mixed = (words + places * _PLACE_MULTIPLIER) * _MIXING_MULTIPLIER
    return (mixed ^ (mixed >> 29)).sum()
