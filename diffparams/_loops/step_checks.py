"""Check that a step returns a carry like the one it got, and outputs that can be stacked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._model import compare, trees
from diffparams._model.compare import Form
from diffparams._model.trees import TreeSpec
from diffparams._torch import engine
from diffparams._utils.pytrees import PyTree

Step = Callable[..., tuple[PyTree, PyTree]]
"""The body of a loop: `step(carry, x, *args) -> (carry, y)`."""
Release = Callable[[Tensor], Tensor]
"""Frees a result that a step will not read again, and gives what to return in its place."""

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""Updating these does not change what a module computes while it is training."""


class CheckedStep:
    """Wraps a step, for successive calls that each pass on the carry of the one before.

    The carry must keep its structure, shapes, dtypes and devices. Its Python values may change, but
    not become tensors. It comes back in new containers, with a Model for each module.

    Args:
        carry: The carry that the first call will get. None of its tensors is kept.
        resizable: The indices of the carry's tensors whose shape may change.
    """

    def __init__(self, step: Step, carry: PyTree, *, resizable: range = range(0)) -> None:
        tensors, tree_spec = trees.split(carry)
        self._step = step
        self._resizable = resizable
        self._structure = tree_spec.without_python_values()
        self._forms = compare.forms(tensors)

    def __call__(self, carry: PyTree, x: PyTree, *args: PyTree) -> tuple[PyTree, PyTree]:
        result = self._step(carry, x, *args)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(
                "step must return a pair (carry, y). With no output, return (carry, None)."
            )
        carry, y = result
        tensors, tree_spec = trees.split_like(carry, self._structure.spec, as_models=True)
        structure = tree_spec.without_python_values()
        forms = compare.forms(tensors)
        difference = compare.tree_spec_difference(self._structure, structure, "carry")
        if difference is None and forms != self._forms:
            difference = self._form_difference(forms, tree_spec)
        if difference is not None:
            raise ValueError(
                f"step must return a carry like the one it got, but {difference}. "
                "Start from a carry of the final structure, shapes and dtypes."
            )
        self._structure = structure
        self._forms = forms
        return tree_spec.fill(tensors), y

    def _form_difference(self, forms: list[tuple[Any, ...]], tree_spec: TreeSpec) -> str | None:
        for index, (old_fields, new_fields) in enumerate(zip(self._forms, forms, strict=True)):
            old, new = Form(*old_fields), Form(*new_fields)
            if index in self._resizable:
                old = old._replace(shape=new.shape)
            change = new.difference_from(old)
            if change is not None:
                return f"{tree_spec.paths('carry')[index]} has {change}"
        return None


def checked_step(
    carry: PyTree, x: PyTree, step: Step, args: tuple[PyTree, ...]
) -> tuple[PyTree, PyTree]:
    """Take a single step, with the checks of `CheckedStep`."""
    return CheckedStep(step, carry)(carry, x, *args)


def pure_step(
    carry: PyTree, x: PyTree, step: Step, args: tuple[PyTree, ...]
) -> tuple[PyTree, PyTree]:
    """Take a step that is compiled or replayed, so that all its state must be carried tensors."""
    _, old_carry_spec = trees.split(carry)
    shared_state = ModuleState((step, args))
    carry, y = checked_step(carry, x, step, args)

    _, new_carry_spec = trees.split(carry)
    difference = compare.tree_spec_difference(old_carry_spec, new_carry_spec, "carry")
    if difference is not None:
        raise RuntimeError(f"a Python value changes ({difference}); carry it as a tensor.")
    if shared_state.has_changed():
        raise RuntimeError("a module in args keeps state between steps; put that in the carry.")
    return carry, y


class ModuleState:
    """Remembers the tensors and attributes that the modules in a pytree have at this moment."""

    def __init__(self, tree: PyTree) -> None:
        self._tree = tree
        self._tensors, self._tree_spec = trees.split(tree)
        self._has_modules = self._tree_spec.has_modules
        if self._has_modules:
            self._versions = [engine.version(tensor) for tensor in self._tensors]

    def has_changed(self) -> bool:
        """Return whether any of them has been replaced or written to since."""
        if not self._has_modules:
            return False
        tensors, tree_spec = trees.split(self._tree)
        if compare.tree_spec_difference(self._tree_spec, tree_spec, "") is not None:
            return True
        for index, tensor in enumerate(tensors):
            if tensor is self._tensors[index] and engine.version(tensor) == self._versions[index]:
                continue
            if not tree_spec.paths("")[index].endswith(_RUNNING_STATISTICS):
                return True
        return False


class OutputStack:
    """Gathers the `y` of every step, and refuses one that is unlike the first."""

    def __init__(self) -> None:
        self._rows: list[list[Tensor]] = []
        self._tensor_form: tuple[torch.Size, torch.dtype, torch.device] | None = None

    def append(self, y: PyTree) -> None:
        """Add the output of the next step."""
        # For a scalar step, the general comparison would cost as much as the step itself.
        if type(y) is Tensor and (y.shape, y.dtype, y.device) == self._tensor_form:
            self._rows.append([y])
        elif self._rows:
            where = f"at step {len(self._rows)}, "
            self._rows.append(match_first_output(y, self._rows[0], self._tree_spec, where))
        else:
            self._start(y)

    def _start(self, y: PyTree) -> None:
        tensors, tree_spec = trees.split(y, as_models=True)
        self._rows.append(tensors)
        self._tree_spec: TreeSpec = tree_spec
        if type(y) is Tensor:
            self._tensor_form = (y.shape, y.dtype, y.device)

    def stacked(self) -> PyTree:
        """Return the tree of `y`, with the steps along axis 0 of each tensor."""
        columns = zip(*self._rows, strict=True)
        return self._tree_spec.fill([torch.stack(column) for column in columns])


def match_first_output(
    y: PyTree, first: Sequence[Tensor], first_spec: TreeSpec, where: str = ""
) -> list[Tensor]:
    """Return the tensors of the output `y` in the order of the `first` step's, which they match."""
    tensors, tree_spec = trees.split_like(y, first_spec.spec, as_models=True)
    difference = compare.tree_spec_difference(first_spec, tree_spec, "y")
    if difference is None:
        difference = compare.tensor_difference(first, tensors, tree_spec, "y")
    if difference is not None:
        raise ValueError(
            f"The outputs of step cannot be stacked: {where}{difference}. "
            "Return tensors of the same shapes at every step."
        )
    return tensors
