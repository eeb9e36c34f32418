"""`scan`, the one loop over steps: in Python, or by a compiled program for the step."""

from __future__ import annotations

import contextlib
import enum
import functools
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from diffparams._compile import function
from diffparams._compile.sweep import CompiledSweep, find_sweep
from diffparams._loops import timeline
from diffparams._loops.step_checks import CheckedStep, OutputStack, Step, pure_step
from diffparams._model import binding, trees
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.trees import TreeSpec
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree


class StepKind(enum.Enum):
    """How much `scan` must do around a step."""

    USER = enum.auto()
    """It gets private copies of modules and the rewritten ops, and its carry is checked."""
    TRAINING = enum.auto()
    """As `USER`, but it applies the rewrites itself, where it calls the user's code."""
    TRUSTED = enum.auto()
    """It is called as it is."""


class Loop(NamedTuple):
    """The loop `carry, y = step(carry, xs[t], *args)`, for `t` in `range(length)`.

    Attributes:
        xs: A pytree with a time axis, steps that are `ListedSteps` or `CalledSteps`, or None.
        name: What messages call the user's code.
        resizable: The indices of the carry's tensors whose shape a step may change, as a forward
            pass may change that of a buffer.
        takes_release: Whether `step` takes a function as the keyword `release`. It may then return
            `release(tensor)` in place of a tensor of the new carry that it will not read again.
    """

    step: Step
    carry: PyTree
    xs: PyTree
    args: tuple[PyTree, ...]
    length: int
    compile: bool = False
    progress: bool = False
    kind: StepKind = StepKind.USER
    name: str = "step"
    resizable: range = range(0)
    takes_release: bool = False

    def wrap_step(self, wrapper: Step, *args: PyTree) -> Loop:
        """Return the loop whose step is `wrapper(carry, x, self.step, self.args, *args)`."""
        return self._replace(step=wrapper, args=(self.step, self.args, *args), takes_release=False)

    def split(self) -> tuple[list[Tensor], TreeSpec]:
        """Return the tensors of `(carry, xs, step, args)`, and the rest of that tuple."""
        return trees.split((self.carry, self.xs, self.step, self.args))


def scan(loop: Loop) -> tuple[PyTree, PyTree]:
    """Return the last carry of at least one step, and the outputs stacked along axis 0.

    The steps may change the containers of the carry that they get, which are never the caller's.
    """
    if loop.compile and timeline.is_ragged(loop.xs):
        loop = loop.wrap_step(_step_by_its_program, loop.name)
    elif loop.compile:
        tensors, tree_spec = loop.split()
        sweep = compile_step(loop, tensors, tree_spec)
        if sweep is not None:
            return sweep.run(tensors, loop.length)

    carry = trees.map_tensors(_same, loop.carry)
    xs = timeline.each(loop.xs, loop.length)
    outputs = OutputStack()
    with _rewrites_for(loop.kind):
        step, args = _guarded_step(loop)
        if loop.progress:
            xs = iter(tqdm(xs, total=loop.length, desc="forward"))
            step = _BackwardProgress(step, loop.length)
        for x in xs:
            carry, y = step(carry, x, *args)
            outputs.append(y)
    return carry, outputs.stacked()


def compile_step(loop: Loop, tensors: list[Tensor], tree_spec: TreeSpec) -> CompiledSweep | None:
    """Return the compiled form of `scan`, or None if the step must run uncompiled.

    Args:
        tensors, tree_spec: As `loop.split()` gives them.
    """
    traced_step = _trace_pure_step
    if loop.kind is StepKind.TRUSTED:
        traced_step = _trace_trusted_step
    return find_sweep(traced_step, tensors, tree_spec, name=loop.name, progress=loop.progress)


def copy_tensors(tree: PyTree) -> PyTree:
    """Return `tree` with a copy of each tensor, and a Model for each module."""
    tensors, tree_spec = trees.split(tree, as_models=True)
    return tree_spec.fill([tensor.clone() for tensor in tensors])


def _trace_pure_step(carry: PyTree, x: PyTree, step: Step, args: tuple[PyTree, ...]) -> PyTree:
    return copy_tensors(pure_step(carry, x, step, args))


def _trace_trusted_step(carry: PyTree, x: PyTree, step: Step, args: tuple[PyTree, ...]) -> PyTree:
    return copy_tensors(step(carry, x, *args))


def _step_by_its_program(
    carry: PyTree, x: PyTree, step: Step, args: tuple[PyTree, ...], name: str
) -> tuple[PyTree, PyTree]:
    """Take one step by the program for the shapes of its `x`."""
    if isinstance(x, MicroBatches):
        # A program would hold the graphs of all the pieces at once.
        return pure_step(carry, x, step, args)
    return function.compiled(pure_step, carry, x, step, args, name=name)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _rewrites_for(kind: StepKind) -> contextlib.AbstractContextManager[object]:
    if kind is StepKind.USER:
        return binding.rewritten_under_transforms()
    return contextlib.nullcontext()


def _guarded_step(loop: Loop) -> tuple[Step, tuple[PyTree, ...]]:
    if loop.kind is StepKind.TRUSTED:
        return loop.step, loop.args
    step, args = trees.isolated((loop.step, loop.args))
    return CheckedStep(step, loop.carry, resizable=loop.resizable), args


class _BackwardProgress:
    """Wraps a step, so that a bar follows autograd's backward pass by the carries it reaches."""

    def __init__(self, step: Step, length: int) -> None:
        self._step = step
        self._bar = _BackwardBar(length)
        self._time = 0

    def __call__(self, carry: PyTree, x: PyTree, *args: PyTree) -> tuple[PyTree, PyTree]:
        carry, y = self._step(carry, x, *args)
        if call_context.is_eager():
            tensors, _ = trees.split(carry)
            for tensor in tensors:
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(functools.partial(self._bar.reach, self._time))
        self._time += 1
        return carry, y


class _BackwardBar:
    """A bar that appears when the backward pass first reaches a step."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._bar: tqdm | None = None

    def reach(self, time: int, _: object) -> None:
        """Note that the backward pass has reached the carry after step `time`."""
        if self._bar is None:
            self._bar = tqdm(total=self._length, desc="backward")
        self._bar.update(max(0, self._length - time - self._bar.n))
        if time == 0:
            self._bar.close()
