"""A loop that carries its Jacobian along, and runs a block of steps at a time."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._compile import cache
from diffparams._compile.program import Program, laid_out
from diffparams._loops.jacobian import Basis
from diffparams._loops.loop import Loop, Step, check_stateless
from diffparams._loops.tangents import Dual, RunSteps, Tangents, advance, run_steps
from diffparams._model import compare, trees
from diffparams._model.trees import TreeSpec
from diffparams._torch import engine
from diffparams._utils import scope
from diffparams._utils.accelerators import BARE_STEPS

_EAGER_BLOCK = 256
"""A tensor object takes far more memory than a scalar, so outputs are stacked this often."""
_COMPILED_BLOCK = 64
_COMPILED_NODES = 1024
"""Steps are joined into graphs of about this size, which bounds the time to compile."""
_SMALL = 2**16
_MAX_SIZES = 256
_sizes: dict[Any, int] = {}


class _Bound(NamedTuple):
    program: Program
    shared: list[Tensor]
    constants: list[Tensor]


class Rollout:
    """The state of a forward sweep between blocks of steps."""

    def __init__(self, loop: Loop, basis: Basis) -> None:
        self._loop, self._mapped = loop, basis.mapped
        tensors, tree_spec = trees.split(loop.carry)
        # A step that writes in place must not reach the caller's tensors.
        tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        held, shared = trees.split((loop.step, loop.args))
        units = basis.tangents()
        by_carry = basis.name == "carry"
        self._carry = Dual(tensors, tree_spec, units if by_carry else [None] * len(tensors))
        # `step` may itself be a module, whose tensors come first.
        constant: Tangents = [None] * (len(held) - (0 if by_carry else len(units)))
        self._shared = Dual(held, shared, constant if by_carry else constant + units)
        self._settled = by_carry and basis.count * basis.nbytes <= _SMALL
        self._xs = trees.split(loop.xs)
        self._time = 0
        self._compile = loop.compile
        self._programs: dict[Any, _Bound] = {}

    def blocks(self, inspect: Callable[[Any], None]) -> Iterator[Dual]:
        """The stacked outputs of the whole loop, in pieces. `inspect` gets the first step's."""
        # The first step runs alone if it may be large, or may give the carry more tangents.
        alone = not self._settled
        size = self._block_size(self._loop.length - alone) if self._compile else 1
        while self._compile and (left := self._loop.length - self._time):
            first = not self._time
            # Two graphs serve every length.
            if (ys := self._compiled(1 if left % size or (first and alone) else size)) is None:
                break
            if first:
                inspect([y[0] for y in ys.tensors])
            yield ys
        if self._time < self._loop.length:
            steps = self._uncompiled()
            inspected = functools.partial(_inspected, steps, inspect)
            while left := self._loop.length - self._time:
                yield self._eager(min(left, _EAGER_BLOCK), steps if self._time else inspected)

    def step(self) -> Dual:
        """One step's output, for a caller whose own code may have changed what the step does."""
        self._programs.clear()
        return (self._compile and self._compiled(1)) or self._eager(1, run_steps)

    def _slices(self, size: int) -> list[Tensor]:
        return [column[self._time : self._time + size] for column in self._xs[0]]

    def _uncompiled(self) -> RunSteps:
        # A rule may depend on a Python number in the carry.
        if any(self._carry.tree_spec.leaves) or not scope.is_eager():
            return run_steps
        if (bare := BARE_STEPS.get()) is None:
            return run_steps
        loop = self._loop
        return BARE_STEPS.attempt(
            lambda: bare.runner((loop.step, loop.xs, loop.args)), lambda: run_steps
        )

    def _eager(self, size: int, steps: RunSteps) -> Dual:
        xs = self._xs[1].fill(self._slices(size))
        results = advance(self._carry, xs, self._shared, size, self._mapped, steps)
        if not torch.is_grad_enabled():
            # Steps run in grad mode, so captured parameters leave a graph even under `no_grad`.
            results = [Dual(_cut(d.tensors), d.tree_spec, _cut(d.tangents)) for d in results]
        self._carry, ys, self._shared = (*results, self._shared)[:3]
        self._time += size
        return ys

    def _block_size(self, length: int) -> int:
        """How many steps to compile as one: if it can be, a divisor of the first length met."""
        step = self._loop.step
        shapes = [tensor.shape for tensor in (*self._carry.tensors, *self._shared.tensors)]
        key = (getattr(step, "__code__", type(step)), self._settled, *shapes)
        if key not in _sizes:
            if (found := self._program(self._slices(1), 1)) is None:
                return 1
            most = max(1, min(_COMPILED_BLOCK, _COMPILED_NODES // found.program.size))
            if 2 * length <= most:
                return 1
            if len(_sizes) >= _MAX_SIZES:
                _sizes.clear()
            divisors = (size for size in range(most, most // 2, -1) if length % size == 0)
            _sizes[key] = next(divisors, most // 2 + 1)
        return _sizes[key]

    def _program(self, xs: list[Tensor], size: int) -> _Bound | None:
        """None if the step must run uncompiled."""
        tensors, _, tangents = self._carry
        key = (size, *[None if t is None else t.requires_grad for t in (*tensors, *tangents)])
        if key not in self._programs and not self._find(key, xs, size):
            self._compile = False
        return self._programs.get(key)

    def _compiled(self, size: int) -> Dual | None:
        """None if the step must run uncompiled."""
        carry, xs = self._carry, self._slices(size)
        state = [*carry.tensors, *(tangent for tangent in carry.tangents if tangent is not None)]
        if (found := self._program(xs, size)) is None:
            return None
        program, shared, constants = found
        results = _run(program, [*state, *laid_out(xs), *shared], constants)
        places, edge = _places(program, results), len(carry.tensors)
        parts = [None if index is None else results[index] for index in places.indices]
        self._carry = Dual(parts[:edge], carry.tree_spec, parts[edge : 2 * edge])  # type: ignore[arg-type]
        self._time += size
        middle = (len(parts) + 2 * edge) // 2
        return Dual(parts[2 * edge : middle], places.ys, parts[middle:])  # type: ignore[arg-type]

    def _find(self, key: Any, xs: list[Tensor], size: int) -> bool:
        if not cache.can_run_compiled():
            return False
        carry, shared = self._carry, self._shared
        state = (carry.tree_spec.fill(carry.tensors), carry.tangents, self._xs[1].fill(xs))
        # As a length, the size is part of the cache's key and costs no search among its entries.
        rest = ((self._loop.step, self._loop.args), shared.tangents, (None,) * size, self._mapped)
        tensors, tree_spec = trees.split((*state, *rest))
        if found := cache.find(_traced, tensors, tree_spec, self._loop.name):
            count = len(shared.tensors) + sum(tangent is not None for tangent in shared.tangents)
            held = laid_out(tensors[len(tensors) - count :])
            self._programs[key] = _Bound(found.program, held, laid_out(found.constants))
        return bool(found)


def _cut(tensors: Sequence[Any]) -> list[Any]:
    return [t.detach() if t is not None and t.requires_grad else t for t in tensors]


def _traced(
    carry: Any, tangents: Tangents, xs: Any, shared: Any, units: Tangents, steps: Any, mapped: bool
) -> tuple[Any, ...]:
    """`advance` on pytrees. A trace cannot return a change of Python state."""
    before, held = Dual(*trees.split(carry), tangents), Dual(*trees.split(shared), units)
    after, ys, *_ = advance(before, xs, held, len(steps), mapped, _stateless)
    if how := compare.tree_spec_difference(before.tree_spec, after.tree_spec, "carry"):
        raise RuntimeError(f"a Python value changes ({how}); carry it as a tensor.")
    return after.tensors, after.tangents, ys.tree_spec.fill(ys.tensors), ys.tangents


def _stateless(step: Step, args: Any, carry: Any, xs: list[Any]) -> tuple[Any, list[Any]]:
    held, tree_spec = trees.split((step, args))
    versions = list(map(engine.version, held))
    result = run_steps(step, args, carry, xs)
    if tree_spec.has_modules:
        check_stateless((step, args), held, tree_spec, versions)
    return result


def _inspected(
    steps: RunSteps, inspect: Callable[[Any], None], step: Step, args: Any, carry: Any, xs: Any
) -> tuple[Any, list[Any]]:
    carry, first = steps(step, args, carry, xs[:1])
    inspect(first[0])
    carry, rest = steps(step, args, carry, xs[1:])
    return carry, first + rest


def _run(program: Program, inputs: list[Tensor], constants: list[Tensor]) -> list[Tensor]:
    """The tensors of `_traced`'s result; for a scalar step, building its tree would dominate."""
    if program.differentiable:
        return trees.split(program(inputs, constants))[0]
    with engine.without_autocast(), torch.no_grad():
        available = [*inputs, *program.forward(inputs + constants)[0]]
    return [available[source] for source in program.sources]


class _Places(NamedTuple):
    indices: list[int | None]
    """For the carry, its tangents, the outputs and theirs: the index in the result, if present."""
    ys: TreeSpec


_known_places: weakref.WeakKeyDictionary[Program, _Places] = weakref.WeakKeyDictionary()


def _places(program: Program, results: list[Tensor]) -> _Places:
    if (known := _known_places.get(program)) is None:
        carry, tangents, ys, y_tangents = program.tree_spec.fill(results)
        tensors, tree_spec = trees.split(ys)
        indices = iter(range(len(results)))
        parts = [*carry, *tangents, *tensors, *y_tangents]
        places = [None if part is None else next(indices) for part in parts]
        known = _known_places[program] = _Places(places, tree_spec)
    return known
