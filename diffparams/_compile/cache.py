"""Find the trace that is valid for a call, or make one."""

from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._compile import accelerator, backends, tracing, trial
from diffparams._compile.program import Program
from diffparams._compile.reads import Reads
from diffparams._model.batches import checks
from diffparams._model.fingerprint import Fingerprint
from diffparams._model.trees import Constant, Opened, TreeSpec
from diffparams._ops import Rewrites
from diffparams._torch import engine, internals
from diffparams._utils import copies, recording, scope
from diffparams._utils.cache import Cache

_MAX_KEYS = 256
_MAX_VARIANTS = 16
"""How many traces are kept for one function and one set of shapes."""

_FACTS = operator.attrgetter(
    "shape", "dtype", "device", "requires_grad", "layout", "__class__.__torch_dispatch__"
)


class BoundProgram(NamedTuple):
    """A program, and the present values of its constants."""

    program: Program
    constants: list[Tensor]


@dataclasses.dataclass
class _Entry:
    """A trace, or why there is none, and the Python state for which that holds."""

    reads: Reads
    facts: list[Any]
    outcome: Program | scope.FallbackReason | None
    constants: list[Tensor | int]
    """Each is the tensor itself, or its index among those that the fingerprint finds."""
    reads_layout: bool = False
    borrowed: dict[int, int] = dataclasses.field(default_factory=dict)
    """For the result's leaves whose blueprint is an argument's, the index of that root. To keep
    the blueprint would keep the user's module alive."""


_entries: Cache[list[_Entry]] = Cache(maxsize=_MAX_KEYS)


def clear() -> None:
    """Forget every trace."""
    _entries.clear()


def can_run_compiled() -> bool:
    """Under a transform, in another trace or in a loss, a function must show its ops one by one."""
    if not scope.is_eager() or trial.is_running.get():
        return False
    return not any(isinstance(mode, Rewrites) for mode in internals.function_modes())


def _torch_state() -> tuple[Any, ...]:
    autocast = engine.any_autocast() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in engine.AUTOCAST_DEVICES
    )
    return (
        autocast,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        internals.default_device(),
        torch.get_num_threads(),
        accelerator.state(),
        torch.are_deterministic_algorithms_enabled(),
    )


def find(
    fn: Callable[..., Any],
    tensors: list[Tensor],
    tree_spec: TreeSpec,
    name: str,
    is_wanted: Callable[[], bool] | None = None,
    *,
    trace: bool = True,
) -> BoundProgram | None:
    """The program for `fn(*skeleton.fill(tensors))`.

    None means that the function must run uncompiled; the running call will warn of it. A caller
    that has another way gives `is_wanted`, which is asked before a trace, and gets no warning.
    """
    roots: list[Any] = [fn]
    kinds = [getattr(fn, "__code__", type(fn))]
    for leaf in tree_spec.leaves:
        if leaf is None:
            kinds.append(None)
        elif isinstance(leaf, Constant):
            roots.append(leaf.value)
            kinds.append(getattr(leaf.value, "__code__", type(leaf.value)))
        else:
            roots.append(leaf.module_spec)
            kinds.append(leaf.is_model)
    if any(hooks := internals.global_module_hooks()):
        roots.append(hooks)
    variants = _variants((tree_spec.spec, *kinds, *map(_FACTS, tensors), _torch_state()))
    for entry in variants:
        state = entry.reads.fingerprint(roots)
        if state.facts == entry.facts:
            break
    else:
        if not trace:
            return None
        if is_wanted and not is_wanted():
            declined = _Entry(reads := Reads(), reads.fingerprint(roots).facts, None, [])
            variants[_MAX_VARIANTS - 1 :] = [declined]
            return None
        with backends.using_compiler(), copies.in_graph(False):
            entry, state = recording.recordable(_new_entry, fn, tensors, tree_spec, roots, name)
            _remember(variants, entry, name)
    outcome = entry.outcome
    if entry.reads_layout and not all(map(_is_laid_out, tensors)):
        reason = "it reads the strides of a tensor that is a slice or is not contiguous."
        outcome = scope.FallbackReason(RuntimeError(reason))
    if not isinstance(outcome, Program):
        if outcome and not is_wanted:
            with scope.Scope() as call:
                call.note(outcome, "uncompiled")
        return None
    copies.refuse()
    outcome = entry.outcome = outcome.refreshed()
    if entry.borrowed:
        outcome = outcome.with_tree_spec(
            _with_module_specs(outcome.tree_spec, entry.borrowed, roots)
        )
    constants = [state.tensors[c] if isinstance(c, int) else c for c in entry.constants]
    return BoundProgram(outcome, constants)


def _is_laid_out(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


def _with_module_specs(tree_spec: TreeSpec, places: dict[int, int], roots: list[Any]) -> TreeSpec:
    leaves: list[Any] = list(tree_spec.leaves)
    for leaf, root in places.items():
        leaves[leaf] = leaves[leaf]._replace(module_spec=roots[root])
    return tree_spec._replace(leaves=tuple(leaves))


def _variants(key: Any) -> list[_Entry]:
    variants = _entries.get(key)
    if variants is None:
        variants = _entries[key] = []
    return variants


def _remember(variants: list[_Entry], entry: _Entry, name: str) -> None:
    variants.insert(0, entry)
    if len(variants) == _MAX_VARIANTS:
        warnings.warn(
            f"diffparams: {name} was traced {_MAX_VARIANTS} times for the same shapes, because a "
            "Python number or object that it reads keeps changing. Pass that value as a tensor.",
            stacklevel=1,
        )
    del variants[_MAX_VARIANTS:]


def _new_entry(
    fn: Callable[..., Any], tensors: list[Tensor], tree_spec: TreeSpec, roots: list[Any], name: str
) -> tuple[_Entry, Fingerprint]:
    reads = Reads()

    def uncompiled(fallback_reason: scope.FallbackReason) -> tuple[_Entry, Fingerprint]:
        state = reads.fingerprint(roots)
        return _Entry(reads, state.facts, fallback_reason, []), state

    try:
        with scope.Scope() as call:
            call.unchecked = unchecked = set[Any]()
            trace = tracing.trace(fn, tensors, tree_spec, reads)
    except tracing.CapturedGradient:
        raise checks.capture_error(name, "compiled code") from None
    except Exception as error:
        # If the fault is the user's, the uncompiled run raises it again.
        scope.raise_interruption(error)
        reads.settle(roots)
        return uncompiled(scope.FallbackReason(error))

    reads.settle(roots)
    if reads.blind:
        return uncompiled(scope.FallbackReason(reads.blind))
    program = Program(trace, name)
    if unchecked and (
        fallback_reason := trial.objection(fn, tensors, tree_spec, program, trace.constants)
    ):
        return uncompiled(fallback_reason)
    streams = reads.fingerprint(roots).streams
    before = reads.positions(streams)
    if (
        tracing.rehearse(fn, tensors, tree_spec) != trace.transcript
        or reads.positions(streams) != before
    ):
        raise RuntimeError(
            f"{name} does something else each time it runs: it advances a counter, an iterator, a "
            "cache or a random generator that is not torch's own. Compiled code would repeat the "
            "first run. Pass what changes in as a tensor. A cache of tensors now holds the trace's "
            "stand-ins: clear it, and fill it with one uncompiled call first."
        )
    state = reads.fingerprint(roots)
    places = {id(tensor): index for index, tensor in enumerate(state.tensors)}
    constants = [places.get(id(tensor), tensor) for tensor in trace.constants]
    given = {id(root): index for index, root in enumerate(roots)}
    borrowed = {
        index: given[id(leaf.module_spec)]
        for index, leaf in enumerate(program.tree_spec.leaves)
        if isinstance(leaf, Opened) and id(leaf.module_spec) in given
    }
    program.tree_spec = _with_module_specs(program.tree_spec, borrowed, [None] * len(roots))
    return _Entry(reads, state.facts, program, constants, trace.reads_layout, borrowed), state


Found = BoundProgram
