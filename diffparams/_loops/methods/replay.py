"""A loop of which any segment of steps can be run again, with or without a graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from diffparams._compile.program import single_backward
from diffparams._compile.sweep import CompiledSweep, LoopInputs, SavedSteps, divide_inputs
from diffparams._loops import timeline
from diffparams._loops.method import Method
from diffparams._loops.methods.attach import attach_schedule, refuse_tracing
from diffparams._loops.methods.owned import Owned
from diffparams._loops.methods.step_data import step_data
from diffparams._loops.scan import Loop, compile_step, scan
from diffparams._loops.step_checks import Release, pure_step
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.fingerprint import ReplayGuard
from diffparams._model.trees import Constant, TreeSpec
from diffparams._ops import derivatives, freeing_backward
from diffparams._ops.derivatives import Grads, detached
from diffparams._ops.recompute import BackwardPass, Schedule
from diffparams._ops.replay_check import ReplayCheck, digest
from diffparams._torch import functorch, graphs
from diffparams._utils import call_context
from diffparams._utils.call_context import CallContext
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.progress import ProgressBar
from diffparams._utils.pytrees import PyTree
from diffparams._utils.random_state import RandomState
from diffparams._utils.replay_context import ReplayContext

Item = TypeVar("Item")
Pullback = Callable[[Sequence[Tensor | None]], Grads]
"""Maps the cotangents of a segment's outputs to those of its inputs. It may be called again."""

_LONGEST_SEGMENT = 64
"""The most steps that run in one go where memory must not grow with the length."""


class Outputs(NamedTuple):
    """The tensors of the carry after some steps, and those of their stacked outputs."""

    carry: list[Tensor]
    ys: list[Tensor]


class PulledBack(NamedTuple):
    """What is left of a segment that has been run again, and then backwards.

    Attributes:
        grads: The gradients of its first carry, of its part of `xs`, and of the shared tensors.
        outputs: What it has computed. The carry is there only if it was asked for.
        carry_digests: The digests of the carry after it.
        random_state: The random state after it.
    """

    grads: list[Tensor | None]
    outputs: Outputs
    carry_digests: list[Tensor]
    random_state: RandomState


class Replay:
    """Runs segments of `loop` on flat lists of detached tensors, as its first run did.

    It holds none of the loop's tensors, since under a transform a backward pass gets new wrappers.
    So its methods take the `inputs`, in the order of `loop.split()`. A method calls `advance` until
    the loop has ended, and then `result`. Its backward pass calls `pull_back` or `linearise`.

    Attributes:
        length: The number of steps.
        stride: The most steps that `advance` should be given at a time.
        step_data: Cuts `xs` into segments.
    """

    def __init__(self, loop: Loop, method: Method) -> None:
        refuse_tracing(method)
        inputs, tree_spec = loop.split()
        self._carry_count, self._xs_count, *_ = tree_spec.sizes()
        _, self._carry_and_shared_spec = trees.split((loop.carry, loop.step, loop.args))
        self._result_spec: TreeSpec | None = None
        self._loop = loop._replace(carry=None, xs=None, args=())
        self._method = method
        self._context = ReplayContext(inputs)
        self._is_mapped = functorch.transforms().vmap > 0
        self.length = loop.length
        self.step_data = step_data(loop.xs, type(method).__name__)

        parts = self.divide(inputs)
        self._wanted = LoopInputs(
            carry=[is_differentiable(tensor) for tensor in parts.carry],
            xs=[functorch.needs_grad(tensor) for tensor in parts.xs],
            shared=[functorch.needs_grad(tensor) for tensor in parts.shared],
        )

        # A compiled step has the Python values that it reads in its program.
        self._guard: ReplayGuard | None = None
        if not loop.compile:
            leaves = self._carry_and_shared_spec.leaves
            self._guard = ReplayGuard(leaf.value for leaf in leaves if isinstance(leaf, Constant))
        # With batches of different shapes, each step finds the program for its own.
        self._compiles_each_step = loop.compile and timeline.is_ragged(loop.xs)
        self.stride = 1 if self._compiles_each_step else _LONGEST_SEGMENT
        self._sweep: CompiledSweep | None = None
        if loop.compile and not self._compiles_each_step and not functorch.transforms_active():
            # One program serves the first run and every replay, so that they round alike.
            with self._as_first_run():
                variables = _as_leaves(detached(inputs), self._wanted.flat())
                self._sweep = compile_step(loop._replace(progress=False), variables, tree_spec)
            if self._sweep is not None:
                self._result_spec = self._sweep.program.tree_spec

    def divide(self, items: Sequence[Item]) -> LoopInputs[Item]:
        """Divide a list with an item for each input of the whole loop."""
        return divide_inputs(items, carry_count=self._carry_count, xs_count=self._xs_count)

    def divide_outputs(self, items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
        """Divide a list with an item for each output into those of the carry and of `ys`."""
        return list(items[: self._carry_count]), list(items[self._carry_count :])

    def random_state(self) -> RandomState:
        """Return where the generators of the loop's devices stand."""
        return RandomState.capture(self._context.devices)

    def progress_bar(self, description: str, total: int) -> ProgressBar:
        """Return a bar that is shown if the user has asked for progress."""
        return ProgressBar(total, description, shown=self._loop.progress)

    def result(
        self, inputs: list[Tensor], outputs: Outputs, saved: list[Tensor], schedule: Schedule
    ) -> tuple[PyTree, PyTree]:
        """End the first run: return the last carry and the outputs, with their backward pass."""
        assert self._result_spec is not None
        if self._guard is not None:
            self._guard.first_run_ended()

        def guarded_schedule(backward: BackwardPass) -> Grads:
            if self._guard is not None and self._guard.has_changed():
                raise RuntimeError(self._mismatch_message())
            return schedule(backward)

        tensors = attach_schedule(
            self._method,
            guarded_schedule,
            inputs=inputs,
            outputs=outputs.carry + outputs.ys,
            saved=saved,
            context=self._context,
        )
        return self._result_spec.fill(tensors)

    def new_check(self) -> ReplayCheck:
        """Return a check for `compare` to fill during one backward pass."""
        return ReplayCheck(self._mismatch_message())

    def compare(self, check: ReplayCheck, replayed: list[Tensor], first: list[Tensor]) -> None:
        """Note in `check` whether a replay agrees with the first run, at that run's precision."""
        with self._context.restored(), self._outside_cotangent_vmap():
            check.compare(replayed, first)

    def advance(self, inputs: list[Tensor], carry: list[Tensor], steps: range) -> Outputs:
        """Run `steps` from `carry`, with no graph."""
        with self._outside_cotangent_vmap():
            segment = self._segment_inputs(inputs, carry, steps)
            if self._sweep is not None and not functorch.transforms_active():
                return self._as_outputs(self._sweep.forward(segment, len(steps), None))
            if self._compiles_each_step and call_context.is_eager():
                # With a graph, the step finds the program of its replay, which rounds alike.
                segment = _as_leaves(segment, self._wanted_in(steps).flat())
                outputs = self._run(segment, steps)
                known = {id(tensor) for tensor in segment}
                has_captured = any(id(leaf) not in known for leaf in graphs.leaves(outputs))
            else:
                outputs = self._run(segment, steps)
                has_captured = any(functorch.needs_grad(output) for output in outputs)
            if has_captured:
                raise checks.capture_error(self._loop.name, type(self._method).__name__)
            return self._as_outputs(detached(outputs))

    def pull_back(
        self,
        backward: BackwardPass,
        carry: Owned[list[Tensor]],
        steps: range,
        cotangents: Owned[Grads],
        *,
        keep_carry: bool,
    ) -> PulledBack:
        """Run `steps` again from `carry`, and then backwards from the outputs' `cotangents`."""
        if self._sweep is None and call_context.is_eager() and not functorch.in_legacy_vmap():
            return self._pull_back_and_free(
                backward, carry, steps, cotangents, keep_carry=keep_carry
            )

        random_states = []

        def pull(outputs: list[Tensor], pullback: Pullback) -> tuple[Grads, list[Tensor]]:
            random_states.append(self.random_state())
            return pullback(cotangents.take()), outputs

        grads, outputs = self.linearise(backward.inputs, carry.take(), steps, pull)
        new_carry, ys = self.divide_outputs(outputs)
        return PulledBack(
            grads=grads,
            outputs=Outputs(carry=new_carry if keep_carry else [], ys=ys),
            carry_digests=[digest(tensor) for tensor in new_carry],
            random_state=random_states[0],
        )

    def linearise(
        self,
        inputs: list[Tensor],
        carry: list[Tensor],
        steps: range,
        use: Callable[[list[Tensor], Pullback], PyTree],
    ) -> PyTree:
        """Run `steps` again with a graph, and return `use(outputs, pullback)` without one."""
        segment = self._segment_inputs(inputs, carry, steps)
        flags = self._wanted_in(steps).flat()
        indices = [index for index, is_wanted in enumerate(flags) if is_wanted]

        def run_and_use(variables: list[Tensor]) -> PyTree:
            with self._outside_cotangent_vmap():
                outputs = self._run(trees.put(segment, indices, variables), steps)

            def pullback(cotangents: Sequence[Tensor | None]) -> Grads:
                grads = derivatives.vjp(outputs, variables, cotangents, retain_graph=True)
                by_index = dict(zip(indices, grads, strict=True))
                return [by_index.get(index) for index in range(len(segment))]

            with torch.no_grad():
                return use(outputs, pullback)

        chosen = [segment[index] for index in indices]
        with self._outside_cotangent_vmap():
            if functorch.transforms_active():
                return functorch.through_vjp(run_and_use, chosen, trees.map_tensors)

        # `use` runs inside any `vmap` over the cotangents, and the replay outside it.
        if self._sweep is not None:
            with self._outside_cotangent_vmap():
                outputs, pullback = _linearise_compiled(self._sweep, segment, len(steps))
            return use(outputs, pullback)
        with self._outside_cotangent_vmap():
            leaves = [derivatives.leaf(tensor) for tensor in chosen]
        return trees.map_tensors(Tensor.detach, run_and_use(leaves))

    def _pull_back_and_free(
        self,
        backward: BackwardPass,
        carry: Owned[list[Tensor]],
        steps: range,
        cotangents: Owned[Grads],
        *,
        keep_carry: bool,
    ) -> PulledBack:
        """Do `pull_back` by plain autograd, and free each tensor as soon as it has been used."""
        wanted = self._wanted_in(steps)
        if steps.start == 0 and not self._compiles_each_step:
            # The gradient by the first weights is about half of a training step's backward pass.
            wanted = wanted._replace(carry=self.divide(backward.wanted).carry)
        graph_inputs = freeing_backward.GraphInputs(wanted.flat())
        released = _ReleasedTensors()
        release = None
        if not keep_carry:
            release = released.release
        with torch.enable_grad():
            segment = graph_inputs.take(self._segment_inputs(backward.inputs, carry.take(), steps))
            outputs = self._run(segment, steps, release)
            del segment

        random_state = self.random_state()
        carry_digests = [released.digest(tensor) for tensor in outputs[: self._carry_count]]
        kept = Outputs(carry=[], ys=detached(outputs[self._carry_count :]))
        if keep_carry:
            kept = kept._replace(carry=detached(outputs[: self._carry_count]))
        return PulledBack(
            grads=graph_inputs.gradients(outputs, cotangents.take()),
            outputs=kept,
            carry_digests=carry_digests,
            random_state=random_state,
        )

    def _run(
        self, segment: list[Tensor], steps: range, release: Release | None = None
    ) -> list[Tensor]:
        """Scan the step over a segment's inputs, and return the carry's tensors and then `ys`'s."""
        # The modules' copies are made in grad mode too, since they copy their buffers.
        with self._as_first_run():
            loop = self._segment_loop(segment, steps, release)
            outputs, result_spec = trees.split(scan(loop))
        if self._result_spec is None:
            self._result_spec = result_spec
        return outputs

    def _segment_loop(self, segment: list[Tensor], steps: range, release: Release | None) -> Loop:
        xs_count = len(segment) - self._carry_count - len(self._wanted.shared)
        parts = divide_inputs(segment, carry_count=self._carry_count, xs_count=xs_count)
        carry, step, args = self._carry_and_shared_spec.fill(parts.carry + parts.shared)
        xs = self.step_data.fill(parts.xs, steps)
        loop = Loop(step=step, carry=carry, xs=xs, args=args, length=len(steps))
        if self._compiles_each_step:
            return loop._replace(compile=True, name=self._loop.name)
        if release is not None and self._loop.takes_release and len(steps) == 1:
            loop = loop._replace(step=functools.partial(step, release=release))
        return loop.wrap_step(pure_step)

    def _segment_inputs(
        self, inputs: list[Tensor], carry: list[Tensor], steps: range
    ) -> list[Tensor]:
        parts = self.divide(inputs)
        return [*carry, *self.step_data.tensors_of(parts.xs, steps), *parts.shared]

    def _as_outputs(self, tensors: list[Tensor]) -> Outputs:
        carry, ys = self.divide_outputs(tensors)
        return Outputs(carry=carry, ys=ys)

    def _wanted_in(self, steps: range) -> LoopInputs[bool]:
        return self._wanted._replace(xs=self.step_data.flags_of(self._wanted.xs, steps))

    @contextlib.contextmanager
    def _as_first_run(self) -> Iterator[None]:
        with CallContext(differentiable=True), torch.enable_grad(), self._context.restored():
            yield

    def _outside_cotangent_vmap(self) -> contextlib.AbstractContextManager[object]:
        """Leave a `vmap` that is around the backward pass only.

        It maps nothing but cotangents, so one replay serves them all.
        """
        levels = functorch.transforms()
        if levels.vmap and not (self._is_mapped or levels.grad or levels.jvp):
            return functorch.untransformed()
        return contextlib.nullcontext()

    def _mismatch_message(self) -> str:
        return (
            f"{type(self._method).__name__} replayed the loop for backward() and got other "
            "results. Something that the step reads has changed, such as a loop variable or a "
            "module's mode, or it draws from a generator that is not torch's own. Pass such values "
            "in args, or call backward() before they change."
        )


class _ReleasedTensors:
    """Frees the large results of a step, of which a backward pass needs only the digests."""

    def __init__(self) -> None:
        self._digests: dict[Tensor, Tensor] = {}

    def release(self, tensor: Tensor) -> Tensor:
        """Return what the step is to return in place of a result that it will not read again."""
        summary = digest(tensor)
        if summary is tensor:
            return tensor
        placeholder = freeing_backward.placeholder(tensor)
        self._digests[placeholder] = summary
        return placeholder

    def digest(self, result: Tensor) -> Tensor:
        """Return the digest of a result of the step, whether it was released or not."""
        if result in self._digests:
            return self._digests[result]
        return digest(result.detach())


def _linearise_compiled(
    sweep: CompiledSweep, inputs: list[Tensor], length: int
) -> tuple[list[Tensor], Pullback]:
    tape: list[SavedSteps] = []
    outputs = sweep.forward(inputs, length, tape)

    def pullback(cotangents: Sequence[Tensor | None]) -> Grads:
        return sweep.backward(list(tape), cotangents, length, len(inputs))

    return outputs, functools.partial(single_backward, pullback)


def _as_leaves(tensors: list[Tensor], flags: list[bool]) -> list[Tensor]:
    return [
        derivatives.leaf(tensor) if is_wanted else tensor
        for tensor, is_wanted in zip(tensors, flags, strict=True)
    ]
