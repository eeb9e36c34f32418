"""A checked loop, and what every way of differentiating one has in common."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from tqdm import tqdm

from diffparams._core import compare, trees
from diffparams._core.trees import Constant, Skeleton

Step = Callable[..., tuple[Any, Any]]


class Loop(NamedTuple):
    """`length` >= 1 times `carry, y = step(carry, xs[t], *args)`."""

    step: Step
    carry: Any
    xs: Any
    args: tuple[Any, ...]
    length: int
    compile: bool
    progress: bool = False
    name: str = "step"
    """What messages call the user's code."""


def times(length: int, progress: bool, *, backward: bool = False) -> Iterable[int]:
    """The step numbers of one sweep, shown as a progress bar on request."""
    steps = range(length)[:: -1 if backward else 1]
    return tqdm(steps, desc="backward" if backward else "forward") if progress else steps


class Method(abc.ABC):
    """How a loop is differentiated."""

    @abc.abstractmethod
    def _run(self, loop: Loop) -> tuple[Any, Any]:
        """The last carry, and the outputs stacked along axis 0."""


def take_step(
    step: Step, carry: tuple[Sequence[Tensor], Skeleton], x: Any, args: tuple[Any, ...]
) -> tuple[tuple[list[Tensor], Skeleton], Any]:
    """One step on a split carry, which must keep its structure, shapes and dtypes."""
    tensors, skeleton = carry
    out = step(skeleton.fill(tensors), x, *args)
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError("step must return a pair (carry, y). With no output, return (carry, None).")
    new_tensors, new = trees.split_like(out[0], skeleton.spec, as_models=True)
    how = compare.skeleton_difference(_blank(skeleton), _blank(new), "carry")
    if how := how or compare.tensor_difference(tensors, new_tensors, new, "carry"):
        raise ValueError(
            f"step must return a carry like the one it got, but {how}. "
            "Start from a carry of the final structure, shapes and dtypes."
        )
    return (new_tensors, new), out[1]


def _blank(skeleton: Skeleton) -> Skeleton:
    """Python values in a carry may change, but not become tensors."""
    leaves = (_PYTHON_VALUE if isinstance(leaf, Constant) else leaf for leaf in skeleton.leaves)
    return Skeleton(skeleton.spec, tuple(leaves))


_PYTHON_VALUE = Constant(...)
