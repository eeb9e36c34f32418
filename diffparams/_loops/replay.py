"""Stretches of a loop that can be run again, for the methods that keep no graph.

The forward pass runs outside autograd's sight, on detached tensors. So a step that closes over a
tensor which needs a gradient is noticed, and refused.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from diffparams._compile.program import single_backward
from diffparams._loops import digests, sweep, timeline
from diffparams._loops.loop import Loop, pure_step
from diffparams._loops.reverse import compiled_step, plain_loop
from diffparams._loops.surroundings import Surroundings
from diffparams._loops.sweep import Sweep
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._ops.derivatives import leaf
from diffparams._torch import engine, functorch, graphs
from diffparams._utils import handover, scope
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.replay_context import ReplayContext

Tensors = list[Tensor]
Grads = list[Tensor | None]


def inputs_of(loop: Loop) -> Tensors:
    """The tensors of the carry, of `xs`, then those that the steps share."""
    return trees.split((loop.carry, loop.xs, loop.step, loop.args))[0]


def detached(tensors: Sequence[Tensor]) -> Tensors:
    return [tensor.detach() for tensor in tensors]


class Linearised(NamedTuple):
    """A stretch with its graph. What is to outlive it goes through `release`."""

    outputs: Tensors
    pullback: Callable[[Sequence[Tensor | None]], Grads]
    """From the outputs' cotangents to the inputs'. It may be called again."""
    release: Callable[[Sequence[Any]], list[Any]]


class Pulled(NamedTuple):
    """A stretch that has been run again, and then backwards."""

    grads: Grads
    """Those of its carry, of its own `xs`, then of what the steps share."""
    carry: Tensors
    digests: Tensors
    ys: Tensors
    random: Tensors


class Replay:
    """A loop on the flat lists of `inputs_of`.

    It holds none of those tensors, since under a transform a backward pass gets other wrappers.

    Attributes:
        carried, scanned: How many tensors the carry and `xs` have.
        result: The skeleton of the last carry and the stacked outputs, once a stretch has run.
    """

    def __init__(self, loop: Loop, method: object) -> None:
        if scope.tracing():
            raise RuntimeError(f"{method} cannot be traced. Pass compile=True to the loop instead.")
        inputs, self.tree_spec = trees.split((loop.carry, loop.xs, loop.step, loop.args))
        self.carried, self.scanned = self.tree_spec.sizes()[:2]
        self.length, self.method = loop.length, method
        self.timeline, self.replay_context = (
            timeline.of(loop.xs, type(method).__name__),
            ReplayContext(inputs),
        )
        self._rest = trees.split((loop.carry, loop.step, loop.args))[1]
        self.surroundings = None if loop.compile else Surroundings(self._rest)
        """A compiled step has its values in its program."""
        self._stepwise = loop.compile and timeline.is_ragged(loop.xs)
        """Whether each step finds a program of its own, since no one sweep serves them all."""
        self.result: Any = None
        self.asked: list[bool] | None = None
        """The inputs whose gradients the running backward pass has a use for, if that is known."""
        self._sweep: Sweep | None = None
        self._wanted = [is_differentiable(tensor) for tensor in inputs[: self.carried]]
        self._wanted += map(functorch.needs_grad, inputs[self.carried :])
        compiled = loop.compile and not functorch.transforms_active()
        self._loop = loop._replace(carry=None, xs=None, args=(), compile=compiled)
        self._is_mapped = bool(functorch.transforms().vmap)

    def parts(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The entries for the carry, for `xs` and for the rest."""
        edge = self.carried + self.scanned
        return list(inputs[: self.carried]), list(inputs[self.carried : edge]), list(inputs[edge:])

    def _stretch(self, inputs: Tensors, carry: Tensors, steps: range) -> Tensors:
        """The inputs of some steps, from those of the loop."""
        _, xs, shared = self.parts(inputs)
        return [*carry, *self.timeline.cut(xs, steps), *shared]

    def _wanted_in(self, steps: range) -> list[bool]:
        carry, xs, shared = self.parts(self._wanted)
        return [*carry, *self.timeline.flags(xs, steps), *shared]

    @contextlib.contextmanager
    def _as_first_run(self) -> Iterator[None]:
        with scope.Scope(differentiable=True), torch.enable_grad(), self.replay_context.restored():
            yield

    def _unmapped(self) -> contextlib.AbstractContextManager[Any]:
        """A `vmap` around the backward pass alone maps only cotangents: one replay serves all."""
        vmap, *others = functorch.transforms()
        late = vmap and not (self._is_mapped or any(others))
        return functorch.untransformed() if late else contextlib.nullcontext()

    def _run(self, own: Tensors, steps: range, receipts: digests.Receipts | None = None) -> Tensors:
        """The carry after a stretch, then its stacked outputs, from the step's own code."""
        edge = len(own) - (len(self._wanted) - self.carried - self.scanned)
        carry, step, args = self._rest.fill(own[: self.carried] + own[edge:])
        xs = self.timeline.fill(own[self.carried : edge], steps)
        if self._stepwise:
            loop = Loop(compiled_step, carry, xs, (step, args, self._loop.name), len(steps), False)
        else:
            if receipts and self._loop.hands_over and len(steps) == 1:
                step = functools.partial(step, release=receipts.take)
            loop = Loop(pure_step, carry, xs, (step, args), len(steps), compile=False)
        with self._as_first_run():
            outputs, self.result = trees.split(plain_loop(loop))
        return outputs

    def _compiled(self, inputs: Tensors) -> Sweep | None:
        """One program serves every stretch and every replay, so that they round alike."""
        if self._stepwise or functorch.transforms_active():
            return None
        if self._loop.compile:
            with self._as_first_run():
                quiet = self._loop._replace(progress=False)
                self._sweep = sweep.find(_made(leaf, inputs, self._wanted), self.tree_spec, quiet)
            self._loop = self._loop._replace(compile=False)
        if self._sweep:
            self.result = self._sweep.program.tree_spec
        return self._sweep

    def advance(self, inputs: Tensors, carry: Tensors, steps: range) -> Tensors:
        """The carry after a stretch, then its stacked outputs. All tensors are detached."""
        with self._unmapped():
            return self._advance(inputs, carry, steps)

    def _advance(self, inputs: Tensors, carry: Tensors, steps: range) -> Tensors:
        if self._stepwise and scope.is_eager():
            return self._advance_stepwise(inputs, carry, steps)
        own = self._stretch(inputs, carry, steps)
        if compiled := self._compiled(own):
            with torch.no_grad(), engine.without_autocast():
                return compiled.forward(own, len(steps), None)
        outputs = self._run(own, steps)
        if any(map(functorch.needs_grad, outputs)):
            raise self.capture_error()
        return detached(outputs)

    def _advance_stepwise(self, inputs: Tensors, carry: Tensors, steps: range) -> Tensors:
        """With a graph, so that each step finds the program of its replay, which rounds alike."""
        ys = []
        for one in (range(time, time + 1) for time in steps):
            own = _made(leaf, self._stretch(inputs, carry, one), self._wanted_in(one))
            outputs = self._run(own, one)
            if not set(map(id, own)).issuperset(map(id, graphs.leaves(outputs))):
                raise self.capture_error()
            outputs = detached(outputs)
            carry = outputs[: self.carried]
            ys.append(outputs[self.carried :])
        return [*carry, *map(torch.cat, zip(*ys, strict=True))]

    def check_surroundings(self) -> None:
        """Before a backward pass replays any step."""
        if self.surroundings and self.surroundings.have_changed():
            digests.refuse_replay(self.method)

    def differences(self, replayed: Tensors, first: Tensors) -> Tensors:
        """`digests.differ`, by the precision of the first run."""
        with self.replay_context.restored(), self._unmapped():
            return digests.differ(replayed, first)

    def capture_error(self) -> RuntimeError:
        return checks.capture_error(self._loop.name, type(self.method).__name__)

    def pull_back(
        self, inputs: Tensors, carry: Tensors, steps: range, cotangents: Grads, *, onward: bool
    ) -> Pulled:
        """Run a stretch again and backwards, once. With `onward`, keep the carry after it.

        It empties `carry` and `cotangents`, so that each tensor can be freed when it is spent.
        """
        size = self.carried
        if self._sweep or not scope.is_eager() or functorch.in_legacy_vmap():
            with self.linearised(inputs, carry, steps) as stretch:
                random = self.replay_context.random_state()
                grads = stretch.release(stretch.pullback(cotangents))
                outputs = stretch.release(stretch.outputs)
            carry.clear()
            cotangents.clear()
            found = list(map(digests.digest, outputs[:size]))
            return Pulled(grads, outputs[:size] if onward else [], found, outputs[size:], random)
        wanted = self._wanted_in(steps)
        if not (steps.start or self._stepwise or self.asked is None):
            # The gradient by the first weights is about half of a training step's backward pass.
            wanted[:size] = self.asked[:size]
        variables, receipts = handover.Variables(wanted), digests.Receipts()
        with torch.enable_grad():
            own = variables.take(self._stretch(inputs, carry, steps))
            carry.clear()
            outputs = self._run(own, steps, None if onward else receipts)
            del own
        random, found = (
            self.replay_context.random_state(),
            list(map(receipts.digest, outputs[:size])),
        )
        after, ys = detached(outputs[:size]) if onward else [], detached(outputs[size:])
        grads = variables.gradients(handover.root(outputs, cotangents))
        return Pulled(grads, after, found, ys, random)

    @contextlib.contextmanager
    def linearised(self, inputs: Tensors, carry: Tensors, steps: range) -> Iterator[Linearised]:
        """Run a stretch again, on detached tensors, with its graph."""
        inputs, flags = self._stretch(inputs, carry, steps), self._wanted_in(steps)
        with self._unmapped():
            compiled, transformed = self._compiled(inputs), functorch.transforms_active()
            taped = compiled and _taped(compiled, inputs, len(steps))
        if taped:
            yield taped
            return
        with contextlib.ExitStack() as stack:
            make: Any = leaf
            unwrap: Any = Tensor.detach
            if transformed:
                level = stack.enter_context(functorch.grad_level())
                make, unwrap = level.variable, level.unwrap
            with torch.enable_grad(), self._unmapped():
                variables = _made(make, inputs, flags)
                outputs = self._run(variables, steps)
            chosen = [v for v, wanted in zip(variables, flags, strict=True) if wanted]

            def pullback(cotangents: Sequence[Tensor | None]) -> Grads:
                pairs = zip(outputs, cotangents, strict=True)
                used = [(out, c) for out, c in pairs if c is not None and out.requires_grad]
                if not used:
                    return [None] * len(inputs)
                roots, seeds = zip(*used, strict=True)
                options: Any = {"retain_graph": True, "allow_unused": True}
                found = iter(torch.autograd.grad(roots, chosen, seeds, **options))
                return [next(found) if wanted else None for wanted in flags]

            yield Linearised(
                outputs, pullback, lambda ts: [t if t is None else unwrap(t) for t in ts]
            )

    def bar(self, sweep: str) -> Any:
        """A progress bar over the steps, shown on request."""
        return tqdm(total=self.length, desc=sweep, disable=not self._loop.progress)


def _taped(compiled: Sweep, inputs: Tensors, steps: int) -> Linearised:
    tape: sweep.Tape = []
    with torch.no_grad(), engine.without_autocast():
        outputs = compiled.forward(inputs, steps, tape)

    def backward(cotangents: Sequence[Tensor | None]) -> Grads:
        return compiled.backward(list(tape), cotangents, steps, len(inputs))

    return Linearised(outputs, functools.partial(single_backward, backward), list)


def _made(make: Callable[[Tensor], Tensor], inputs: Tensors, flags: list[bool]) -> Tensors:
    return [make(t) if wanted else t for t, wanted in zip(inputs, flags, strict=True)]
