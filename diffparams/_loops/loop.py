"""A checked loop, and what every way of differentiating one has in common."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from tqdm import tqdm

from diffparams._model import compare, trees
from diffparams._model.trees import Constant, TreeSpec
from diffparams._torch import engine

Step = Callable[..., tuple[Any, Any]]

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""Updating these does not change what a module computes while it is training."""


class Loop(NamedTuple):
    """`length` >= 1 times `carry, y = step(carry, xs[t], *args)`.

    `xs` is a pytree with a time axis, or steps that are `Listed` or `Called`.
    """

    step: Step
    carry: Any
    xs: Any
    args: tuple[Any, ...]
    length: int
    compile: bool
    progress: bool = False
    name: str = "step"
    """What messages call the user's code."""
    is_ours: bool = False
    """Whether the step applies the rewrites itself, where it calls the user's code."""
    hands_over: bool = False
    """Whether `step` takes a keyword `done`, a function. It may then return `done(tensor)` in place
    of a tensor of the new carry, as soon as it has no more use for that."""


def times(length: int, progress: bool, *, backward: bool = False) -> Iterable[int]:
    """The step numbers of one sweep, shown as a progress bar on request."""
    steps = range(length)[:: -1 if backward else 1]
    return tqdm(steps, desc="backward" if backward else "forward") if progress else steps


class Method(abc.ABC):
    """How a loop is differentiated."""

    _by_programs = False
    """Whether it goes back through a compiled loop by the programs that it ran forwards."""

    def _cuts_start(self, length: int) -> bool:
        """Whether the last carry of so many steps gives the first carry no gradient."""
        return False

    @abc.abstractmethod
    def _run(self, loop: Loop) -> tuple[Any, Any]:
        """The last carry, and the outputs stacked along axis 0."""


def take_step(
    step: Step,
    carry: tuple[Sequence[Tensor], TreeSpec],
    x: Any,
    args: tuple[Any, ...],
    *,
    resizes: bool = False,
) -> tuple[tuple[list[Tensor], TreeSpec], Any]:
    """One step on a split carry, which must keep its structure, shapes and dtypes.

    With `resizes`, the carry's field `buffers` is exempt: a forward pass may give those a size.
    """
    tensors, tree_spec = carry
    out = step(tree_spec.fill(tensors), x, *args)
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError("step must return a pair (carry, y). With no output, return (carry, None).")
    new_tensors, new = trees.split_like(out[0], tree_spec.spec, as_models=True)
    how = compare.tree_spec_difference(_blank(tree_spec), _blank(new), "carry")
    how = how or compare.tensor_difference(tensors, new_tensors, new, "carry")
    if how and not (resizes and how.startswith("carry.buffers") and " has shape " in how):
        raise ValueError(
            f"step must return a carry like the one it got, but {how}. "
            "Start from a carry of the final structure, shapes and dtypes."
        )
    return (new_tensors, new), out[1]


def like_first(y: Any, first: Sequence[Tensor], like: TreeSpec, when: str = "") -> list[Tensor]:
    """The tensors of a step's output, which must match those of the first step."""
    tensors, tree_spec = trees.split_like(y, like.spec, as_models=True)
    how = compare.tree_spec_difference(like, tree_spec, "y")
    if how := how or compare.tensor_difference(first, tensors, tree_spec, "y"):
        raise ValueError(
            f"The outputs of step cannot be stacked: {when}{how}. "
            "Return tensors of the same shapes at every step."
        )
    return tensors


def pure_step(carry: Any, x: Any, step: Step, args: tuple[Any, ...]) -> tuple[Any, Any]:
    """One step, all of whose memory must be in the carry's tensors: it is compiled or replayed."""
    before = trees.split(carry)
    held, modules = trees.split((step, args))
    versions = list(map(engine.version, held))
    (tensors, tree_spec), y = take_step(step, before, x, args)
    if how := compare.tree_spec_difference(before[1], tree_spec, "carry"):
        raise RuntimeError(f"a Python value changes ({how}); carry it as a tensor.")
    if modules.has_modules:
        check_stateless((step, args), held, modules, versions)
    return tree_spec.fill(tensors), y


def check_stateless(tree: Any, held: list[Tensor], old: TreeSpec, versions: Any) -> None:
    """Refuse a step that changed the modules in `tree`, whose tensors were `held`."""
    tensors, new = trees.split(tree)
    changed = compare.tree_spec_difference(old, new, "") or any(
        (now is not was or engine.version(now) != version)
        and not old.paths("")[index].endswith(_STATISTICS)
        for index, (now, was, version) in enumerate(zip(tensors, held, versions, strict=True))
    )
    if changed:
        raise RuntimeError("a module in args keeps state between steps; put that in the carry.")


def _blank(tree_spec: TreeSpec) -> TreeSpec:
    """Python values in a carry may change, but not become tensors."""
    leaves = (_PYTHON_VALUE if isinstance(leaf, Constant) else leaf for leaf in tree_spec.leaves)
    return TreeSpec(tree_spec.spec, tuple(leaves))


_PYTHON_VALUE = Constant(...)
