"""The check of a new loss and model, once, on one client, against plain torch.

It refuses what no path would get right, and sends to the loop what `vmap` would get wrong.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from diffparams._model import trees
from diffparams._model.inspection import known, reference
from diffparams._model.inspection.reference import Run, sample
from diffparams._model.model import Model, parts
from diffparams._model.module_spec import ModuleSpec
from diffparams._ops.protection import refuse_write
from diffparams._torch import engine, functorch
from diffparams._utils import objects, recording, scope
from diffparams._utils.numerics import is_differentiable

_MOST_KNOWN = 4096
_COPIED_BYTES = 2**26
"""A model up to this size runs on copies of its parameters, to which any write then shows."""
_COMPARED = 2**12
"""So many entries of each parameter's gradient are kept for the comparison."""

Verdicts = dict[Any, scope.FallbackReason | None]
_verdicts: Verdicts = {}
_by_module = WeakIdKeyDictionary()
"""For the modules that hold other objects, and so may differ where their blueprints are equal."""


def clear() -> None:
    """Forget every verdict."""
    _verdicts.clear()
    _by_module.clear()


def _kind(value: Any, depth: int = 3) -> Any:
    """Equal for functions that are made alike, such as a lambda in a loop."""
    cls = type(value)
    if cls is types.FunctionType:
        if value.__closure__ is None or not depth:
            return value.__code__
        cells = map(objects.cell_value, value.__closure__)
        return value.__code__, *[_kind(cell, depth - 1) for cell in cells]
    if cls is types.MethodType:
        return value.__func__, type(value.__self__)
    if cls is functools.partial:
        held = value.func, *value.args, *value.keywords.values()
        return tuple(_kind(item, max(depth - 1, 0)) for item in held)
    if depth == 3 and callable(value) and objects.is_plain_instance(value):
        functions = filter(callable, objects.attributes_of(value).values())
        return cls.__call__, *(_kind(item, 2) for item in functions)
    return value if cls is bool or cls is str else cls


def _untapped(method: Any) -> Any:
    """The user's loss, if this is the method of a `Probe` that wraps it."""
    is_ours = type(method.__self__).__module__.startswith("diffparams.")
    return getattr(method.__self__, "untapped", method) if is_ours else method


def _table(module_spec: ModuleSpec) -> Verdicts:
    if (module_spec.is_plain and not module_spec.has_history) or not module_spec.sources:
        return _verdicts
    first = module_spec.sources[0]()
    return _verdicts if first is None else _by_module.setdefault(first, {})


def begin(
    loss: Any, model: Model, batch: Any, args: tuple[Any, ...], *, grads: str = ""
) -> Review | None:
    """Check the loss if it is new. What is then computed must be shown to the result, if any.

    `grads` names the way in which gradients will be taken, if they will.
    """
    loss, module_spec = _untapped(loss) if type(loss) is types.MethodType else loss, parts(model)[0]
    transformed, call = functorch.transforms_active(), scope.running()
    trains = call is not None and call.trains
    route = transformed and (grads, functorch.innermost_level())
    key = _kind(loss), hash(module_spec), torch.is_grad_enabled(), route, trains, *map(_kind, args)
    table = _table(module_spec)
    if key not in table:
        if len(table) >= _MOST_KNOWN:
            table.clear()
        if known.is_known(loss, module_spec, args) or parts(model)[1][0].is_meta:
            table[key] = None
        elif call is not None and call.tracing:
            call.unchecked.add(key)
            return None
        else:
            problem = loss, model, batch, args
            run = recording.recordable(_audit, *problem, transformed and bool(grads), trains)
            review = Review(run, functools.partial(table.__setitem__, key), loss)
            if not (run and run.fallback_reason and functorch.transforms().vmap):
                return review
            table[key] = run.fallback_reason
    if (fallback_reason := table[key]) is not None:
        raise scope.Unsafe(fallback_reason)
    return None


class Review:
    """Holds a little of the plain result, until the real one is there."""

    def __init__(self, run: Run | None, settle: Callable[[Any], None], loss: Any) -> None:
        self._settle, self._loss = settle, loss
        self._expected: list[Tensor | None] = []
        wanted = (
            run and (functorch.transforms_active() or run.fallback_reason) and not run.is_random
        )
        if run and wanted:
            self._epsilon, self._fallback_reason = run.epsilon, run.fallback_reason
            with functorch.aside():
                self._expected = list(map(_entries, [run.value, *run.grads]))

    def compare(self, value: Tensor, grads: Iterable[Tensor | None] | None = ()) -> None:
        """Raise if the first client's results are not those of plain torch.

        With None for `grads`, the result will be thrown away, and is not judged.
        """
        fallback_reason = None
        if self._expected and grads is not None:
            with functorch.aside(), torch.no_grad(), engine.without_autocast():
                found = list(map(_entries, [value, *grads]))
                floor = self._epsilon**0.66 * max(1.0, abs(float(self._expected[0])))  # type: ignore[arg-type]
                pairs = list(zip(found, self._expected, strict=False))
                if any(self._differ(some, floor) for some in (pairs[:1], pairs[1:])):
                    reason = "on first use, one client's result was not that of plain torch."
                    fallback_reason = self._fallback_reason or scope.FallbackReason(
                        RuntimeError(reason), self._loss
                    )
        self._settle(fallback_reason)
        if fallback_reason:
            raise scope.Unsafe(fallback_reason)

    def _differ(self, pairs: Sequence[tuple[Any, Any]], floor: float) -> bool:
        error = size = 0.0
        for found, expected in pairs:
            if expected is not None and not expected.isfinite().all():
                return False
            if found is not None or expected is not None:
                gap = found if expected is None else expected if found is None else found - expected
                error += float(gap.abs().square().sum())
                size += 0.0 if expected is None else float(expected.abs().square().sum())
        return not error**0.5 <= min(0.5, 4 * self._epsilon ** (1 / 3)) * size**0.5 + floor


def _entries(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    flat = functorch.first_sample(tensor).to_dense().flatten()
    some = flat[:: (len(flat) // _COMPARED) | 1].cpu()
    return some.to(torch.complex128 if some.is_complex() else torch.float64, copy=True)


@recording.unrecorded
def _audit(
    loss: Any, model: Model, batch: Any, args: tuple[Any, ...], backward: bool, trains: bool
) -> Run | None:
    """None if the loss raises, as it is about to do again, or cannot run outside a transform."""
    module_spec, given = parts(model)
    with functorch.aside():
        try:
            inputs = trees.map_tensors(sample, (batch, *args))
            values = list(map(functorch.first_sample, given))
            tensors = _variables(module_spec, values)
            run = reference.run(loss, module_spec, tensors, inputs, backward=backward)
        except Exception:
            return None
        parameters = tensors[: module_spec.frozen.stop]
        for name, old, new in zip(module_spec.names, values, parameters, strict=False):
            if functorch.storage_id(old) != functorch.storage_id(new) and not _equal(old, new):
                refuse_write("An op in the loss", name)
        held = list(objects.reachable([loss, args]))
        _check_paths(run, module_spec, held)
        _check_identity(run, loss, module_spec, values, inputs, held)
        if trains:
            _check_carried(run, loss, module_spec, values, inputs)
    return run


def _equal(a: Tensor, b: Tensor) -> bool:
    a, b = a.detach().to_dense(), b.detach().to_dense()
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _variables(module_spec: ModuleSpec, values: Sequence[Tensor]) -> list[Tensor]:
    tensors, parameters = list(values), values[: module_spec.frozen.stop]
    small = sum(p.numel() * p.itemsize for p in parameters) <= _COPIED_BYTES
    for index, value in enumerate(parameters):
        copied = small and type(value) is Tensor
        tensors[index] = value.clone() if copied else value.detach()
        tensors[index].requires_grad_(index < module_spec.params.stop)
    for index in range(module_spec.frozen.stop, len(module_spec.sources)):
        # A buffer that the module computed from its parameters keeps its graph.
        source: Any = module_spec.sources[index]()
        stale = source is not None and source.grad_fn is not None
        if stale and functorch.storage_id(source) == functorch.storage_id(values[index]):
            tensors[index] = source
    return tensors


def _own_parameters(module_spec: ModuleSpec) -> list[Any]:
    return [source() for source in module_spec.sources[: module_spec.frozen.stop]]


def _named(held: list[Any]) -> list[Tensor]:
    """The tensors that the loss itself refers to. To read the original module is its right."""
    modules = (value for value in held if isinstance(value, nn.Module))
    tensors = [value for value in held if isinstance(value, Tensor)]
    return tensors + [p for module in modules for p in module.parameters()]


def _check_paths(run: Run, module_spec: ModuleSpec, held: list[Any]) -> None:
    """Look in the graph for a way to the module's own parameters that the copy has missed."""
    own = dict(zip(map(id, _own_parameters(module_spec)), module_spec.names, strict=False))
    named = _named(held)
    allowed, seen = set(map(id, named)), {None, *(t.grad_fn for t in named)}
    pending: list[Any] = [(run.value.grad_fn, False)] if isinstance(run.value, Tensor) else []
    while pending:
        node, is_old = pending.pop()
        if node in seen:
            continue
        if node.next_functions:
            seen.add(node)
            is_old |= engine.node_number(node) < run.start
            pending += [(parent, is_old) for parent, _ in node.next_functions]
        elif (key := id(node.variable)) in own and (is_old or key not in allowed):
            how = "a tensor that was computed from it earlier" if is_old else "another object"
            raise RuntimeError(
                f"The loss reaches the parameter {own[key]!r} of your own module through {how}, "
                "such as a view or a distribution made in __init__, or a global table. The call "
                "runs on a copy, and would lose that part of the gradient. Read it from self in "
                "forward(), or detach() it if it is meant as a constant."
            )


def _check_identity(
    run: Run, loss: Any, module_spec: ModuleSpec, values: list[Tensor], inputs: Any, held: list[Any]
) -> None:
    """A copy's parameters are other objects, which `id(p)` or `p in decayed` can tell."""
    own = _own_parameters(module_spec)
    reached = not set(map(id, own)).isdisjoint(map(id, _named(held)))
    if not (reached or "id" in run.names) or any(p is None for p in own) or not own:
        return
    rest = values[module_spec.frozen.stop :]
    try:
        copies = [p.detach().requires_grad_(p.requires_grad) for p in own]
        ours, again, theirs = (
            reference.run(loss, module_spec, [*parameters, *rest], inputs, own=parameters is own)
            for parameters in (copies, copies, own)
        )
    except Exception:
        return
    if ours.transcript == again.transcript != theirs.transcript:
        raise RuntimeError(
            "The loss tells parameters apart by their identity, as with id(p) or a set of them, "
            "but it runs on a copy of the module. Go by the names from net.named_parameters(), or "
            "by an attribute of the parameter."
        )


def _check_carried(
    run: Run, loss: Any, module_spec: ModuleSpec, values: list[Tensor], inputs: tuple[Any, ...]
) -> None:
    """A buffer that starts as None is not passed from step to step, so it may only be a cache."""
    names = module_spec.names[module_spec.buffers]
    pairs = zip(names, values[module_spec.buffers], run.buffers, strict=True)
    changed = [name for name, old, new in pairs if old.ndim != new.ndim]
    if run.filled:

        def other(tensor: Tensor) -> Tensor:
            return tensor * 0.9 + 0.01 if is_differentiable(tensor) else tensor

        moved = [*map(other, values[module_spec.params]), *values[module_spec.params.stop :]]
        inputs = trees.map_tensors(other, inputs[0]), *inputs[1:]
        try:
            later = reference.run(
                loss, module_spec, _variables(module_spec, moved), inputs, times=2
            )
        except Exception:
            return
        changed += [n for n, t in run.filled.items() if not _equal(t, later.filled.get(n, t[None]))]
    if changed:
        raise ValueError(
            f"The buffer {changed[0]!r} gets its value or its axes only in the first forward pass, "
            "so the steps could not pass it on. Run the module on one batch first, or register the "
            "buffer with its final shape."
        )
