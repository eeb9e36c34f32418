"""Find the program that is valid for a call, or trace the function to make one.

A call is looked up in two steps. Its structure, its tensors' shapes and torch's settings are the
key of a short list of variants. Of those, the valid one has the fingerprint of the Python state.
"""

from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from diffparams._compile import accelerator, backends, refusals, tracing
from diffparams._compile.program import Program
from diffparams._model import inspection
from diffparams._model.fingerprint import Fingerprint, StateReader
from diffparams._model.module_spec import ModuleSpec
from diffparams._model.trees import Constant, Opened, TreeSpec
from diffparams._ops import Rewrites
from diffparams._torch import engine, internals
from diffparams._utils import call_context, recording
from diffparams._utils.cache import Cache
from diffparams._utils.fallbacks import FallbackReason, Unsupported
from diffparams._utils.pytrees import PyTree

_MAX_VARIANTS = 16
"""How many variants are kept under one key."""

_tensor_facts = operator.attrgetter(
    "shape", "dtype", "device", "requires_grad", "layout", "__class__.__torch_dispatch__"
)


class BoundProgram(NamedTuple):
    """A program, and the present values of its constants."""

    program: Program
    constants: list[Tensor]


@dataclasses.dataclass
class _Variant:
    """A program, or why there is none, and the Python state for which that holds.

    Attributes:
        facts: The fingerprint that `reader` took of that state.
        constants: Each is a tensor, or its index among the tensors that the fingerprint finds.
        reads_layout: As in `Trace`.
        returned_specs: For each leaf of the result that has an argument's ModuleSpec, the index of
            that root. To keep the ModuleSpec itself would keep the user's module alive.
    """

    reader: StateReader
    facts: list[object]
    outcome: Program | FallbackReason
    constants: Sequence[Tensor | int] = ()
    reads_layout: bool = False
    returned_specs: Mapping[int, int] = dataclasses.field(default_factory=dict)


class _Match(NamedTuple):
    """A variant that is valid, and the fingerprint that has shown it."""

    variant: _Variant
    state: Fingerprint


_variants: Cache[list[_Variant]] = Cache(maxsize=256)


def can_run_compiled() -> bool:
    """Return False under a transform, in a trace or in a loss, which must see every op."""
    if not call_context.is_eager() or call_context.is_trying():
        return False
    return not any(isinstance(mode, Rewrites) for mode in internals.function_modes())


def find(
    fn: Callable[..., PyTree],
    tensors: list[Tensor],
    tree_spec: TreeSpec,
    name: str,
    *,
    trace: bool = True,
    warn: bool = True,
) -> BoundProgram | None:
    """Return the program for `fn(*tree_spec.fill(tensors))`, or None if it must run uncompiled.

    Args:
        name: What messages call the user's part of `fn`.
        trace: Whether to trace `fn` if no variant is valid. If not, the result is then None.
        warn: Whether the running call warns that `fn` runs uncompiled.
    """
    roots, kinds = _roots_and_kinds(fn, tree_spec)
    key = (tree_spec.spec, *kinds, *map(_tensor_facts, tensors), _torch_state())
    match = _look_up(key, roots)
    if match is None:
        if not trace:
            return None
        with backends.using_compiler():
            match = recording.recordable(_new_variant, fn, tensors, tree_spec, roots, name)
            _remember(key, match.variant, name)

    outcome = match.variant.outcome
    if match.variant.reads_layout and not all(map(_has_traced_layout, tensors)):
        outcome = FallbackReason(
            "it reads the strides of a tensor that is a slice or is not contiguous."
        )
    if isinstance(outcome, Program):
        return _bind(outcome, match, roots)
    if warn:
        call_context.report(outcome, "uncompiled")
    return None


def _roots_and_kinds(fn: object, tree_spec: TreeSpec) -> tuple[list[object], list[object]]:
    """Return the Python objects that a call starts from, and what kind of thing each leaf is."""
    roots = [fn]
    kinds: list[object] = [getattr(fn, "__code__", type(fn))]
    for leaf in tree_spec.leaves:
        if leaf is None:
            kinds.append(None)
        elif isinstance(leaf, Constant):
            roots.append(leaf.value)
            kinds.append(getattr(leaf.value, "__code__", type(leaf.value)))
        else:
            roots.append(leaf.module_spec)
            kinds.append((leaf.is_model, leaf.factors))
    hooks = internals.global_module_hooks()
    if any(hooks):
        roots.append(hooks)
    return roots, kinds


def _torch_state() -> Hashable:
    autocast = []
    if engine.any_autocast():
        for device_type in engine.AUTOCAST_DEVICES:
            if torch.is_autocast_enabled(device_type):
                autocast.append((device_type, torch.get_autocast_dtype(device_type)))
    return (
        tuple(autocast),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        internals.default_device(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        accelerator.state(),
    )


def _look_up(key: Hashable, roots: list[object]) -> _Match | None:
    for variant in _variants.get(key) or ():
        state = variant.reader.fingerprint(roots)
        if state.facts == variant.facts:
            return _Match(variant, state)
    return None


def _remember(key: Hashable, variant: _Variant, name: str) -> None:
    variants = [variant, *(_variants.get(key) or ())]
    _variants[key] = variants[:_MAX_VARIANTS]
    if len(variants) == _MAX_VARIANTS:
        warnings.warn(
            f"diffparams: {name} was traced {_MAX_VARIANTS} times for the same shapes, because a "
            "Python number or object that it reads keeps changing. Pass that value as a tensor.",
            stacklevel=1,
        )


def _new_variant(
    fn: Callable[..., PyTree],
    tensors: list[Tensor],
    tree_spec: TreeSpec,
    roots: list[object],
    name: str,
) -> _Match:
    """Try the function on its real tensors, trace it, and compare the two."""
    trial = inspection.FunctionTrial(fn, tensors, tree_spec, roots)
    try:
        refusals.check_plain_tensors(tensors)
        trial.run(name)
        trace = tracing.trace(fn, tensors, tree_spec, trial, name)
        program = Program(trace, name)
        trial.settle()
        if trial.reader.blind_spot is not None:
            raise Unsupported(trial.reader.blind_spot)
        trial.confirm(lambda: program.traced_results(tensors, trace.constants))
    except Unsupported as unsupported:
        trial.settle()
        state = trial.reader.fingerprint(roots)
        variant = _Variant(reader=trial.reader, facts=state.facts, outcome=unsupported.reason)
        return _Match(variant, state)

    state = trial.reader.fingerprint(roots)
    index_of = {id(tensor): index for index, tensor in enumerate(state.tensors)}
    # The variant keeps None in place of each of these, and `_bind` fills them in.
    returned_specs = _returned_specs(program.tree_spec, roots)
    variant = _Variant(
        reader=trial.reader,
        facts=state.facts,
        outcome=_with_module_specs(program, dict.fromkeys(returned_specs)),
        constants=[index_of.get(id(tensor), tensor) for tensor in trace.constants],
        reads_layout=trace.reads_layout,
        returned_specs=returned_specs,
    )
    return _Match(variant, state)


def _bind(program: Program, match: _Match, roots: list[object]) -> BoundProgram:
    """Give the variant's `program` the ModuleSpecs and the captured tensors of the present call."""
    variant = match.variant
    program = program.refreshed()
    variant.outcome = program
    if variant.returned_specs:
        module_specs = {leaf: roots[root] for leaf, root in variant.returned_specs.items()}
        program = _with_module_specs(program, module_specs)
    constants = []
    for constant in variant.constants:
        if isinstance(constant, int):
            constants.append(match.state.tensors[constant])
        else:
            constants.append(constant)
    return BoundProgram(program, constants)


def _returned_specs(result: TreeSpec, roots: list[object]) -> dict[int, int]:
    index_of = {id(root): index for index, root in enumerate(roots)}
    return {
        position: index_of[id(leaf.module_spec)]
        for position, leaf in enumerate(result.leaves)
        if isinstance(leaf, Opened) and id(leaf.module_spec) in index_of
    }


def _with_module_specs(program: Program, module_specs: Mapping[int, object]) -> Program:
    """Return the program with these ModuleSpecs, or None, at those leaves of its result."""
    leaves = list(program.tree_spec.leaves)
    for position, module_spec in module_specs.items():
        leaf = leaves[position]
        assert isinstance(leaf, Opened)
        leaves[position] = leaf._replace(module_spec=cast(ModuleSpec, module_spec))
    return program.with_tree_spec(program.tree_spec._replace(leaves=tuple(leaves)))


def _has_traced_layout(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
