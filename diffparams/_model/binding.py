"""Run the user's code on a private copy of a module that holds a Model's tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffparams._model import module_copy
from diffparams._model.module_copy import ReusableCopy, UserCall
from diffparams._model.module_spec import ModuleSpec, ParameterKind
from diffparams._ops import Rewrites
from diffparams._ops.factored import (
    Change,
    FactoredWeight,
    FactoredWeights,
    UseListener,
    with_formed,
)
from diffparams._ops.needs import NO_NEEDS, Needs
from diffparams._ops.protection import Protection
from diffparams._torch import engine, faking, functorch
from diffparams._torch.modules import separate_parametrization_cache
from diffparams._utils import call_context, pytrees
from diffparams._utils.pytrees import PyTree
from diffparams._utils.random_state import RandomState

_SMALL_BUFFER = 2**14
"""Under `vmap`, floating buffers with up to so many entries get a copy per client unasked. Larger
ones are mostly constant masks and tables."""

Context = contextlib.AbstractContextManager[object]
NO_CHANGES: Mapping[int, Change] = MappingProxyType({})


class Outcome(NamedTuple):
    """What a run of the user's code has given.

    Attributes:
        output: What the function returned.
        buffers: The buffers that it left behind.
        used_params: Whether any op was given a trainable parameter.
        needs: What the code has turned out to need, and has been given.
        path: A hash of the ops that it called. Another one shows that it took another branch.
    """

    output: PyTree
    buffers: list[Tensor]
    used_params: bool
    needs: Needs
    path: int


def run(
    spec: ModuleSpec,
    tensors: Sequence[Tensor],
    make_call: Callable[[Needs], UserCall],
    *,
    passes: int,
    needs: Needs = NO_NEEDS,
    around: Callable[[], Context] = contextlib.nullcontext,
    changes: Mapping[int, Change] = NO_CHANGES,
    listener: UseListener | None = None,
) -> Outcome:
    """Run a function of the user's on the cached copy of a module, through `functional_call`.

    If the code meets a need that is not among `needs`, it starts again with that need prepared.
    That happens where nothing has inspected it, as in a Model's call, or if it takes a new branch.

    Args:
        spec: The spec of the module.
        tensors: Its tensors. The code gets copies of those that are no parameters.
        make_call: Returns the function and its arguments, anew for each start.
        passes: How many backward passes of plain autograd may follow, one through another.
        needs: What the code is known to need.
        around: Returns a context for each start, which sees the ops that the rewrites call.
        changes: By their slots, what is added to some parameters. Those stay factored if they can.
        listener: Is told of everything that reads those parameters.
    """
    random_state = _random_state_for_restarts(tensors)
    while True:
        if needs.inner_gradient and _lacks_grad_level():
            run_with = functools.partial(
                run, spec, make_call=make_call, passes=passes, needs=needs, around=around
            )
            formed = FactoredWeights().place(tensors, changes, formed=True)
            return _on_a_grad_level(run_with, spec, formed)

        context = around()
        weights = FactoredWeights(listener)
        is_factored = bool(changes) and not needs.formed_weights
        private = weights.place(tensors, changes, formed=not is_factored)
        private = _private_tensors(spec, private, per_client=needs.per_client_state)
        protection = Protection(spec.names, private[: spec.frozen.stop], spec.trainable_count)
        state = private[spec.frozen.stop :]
        mode = Rewrites(passes, protection, needs, state, has_factored_weights=is_factored)
        # A batch that is written to is copied under the rewrites, which may give it a client axis.
        call = None
        if not needs.copied_batch:
            call = make_call(needs)
        copy = ReusableCopy.take(spec)
        named = copy.name_tensors(private)
        try:
            with context, separate_parametrization_cache(), mode.applied():
                arguments = (spec, private, call or make_call(needs))
                output = torch.func.functional_call(copy, named, arguments, tie_weights=False)
            if is_factored:
                output = with_formed(output)
        except Exception:
            if _is_final(mode, weights):
                raise
        else:
            if _is_final(mode, weights):
                break
        finally:
            copy.release(spec)
        needs = mode.wanted
        if random_state is not None:
            random_state.restore()

    buffers = copy.read_buffers(spec, private, named)
    if is_factored:
        buffers = with_formed(buffers)
    if copy.may_be_read_later:
        # A checkpointed block will update the copy's buffers a second time when it is recomputed.
        buffers = [buffer.clone() for buffer in buffers]
    _check_no_overlap_was_written(spec, private)
    return Outcome(
        output=output,
        buffers=buffers,
        used_params=mode.used_params,
        needs=needs,
        path=mode.path,
    )


def _is_final(mode: Rewrites, weights: FactoredWeights) -> bool:
    """Return whether the run that has just ended had all that it needed."""
    if mode.has_factored_weights and not weights.is_valid():
        mode.want(formed_weights=True)
    return mode.wanted is mode.needs or mode.wanted == mode.needs


def passes_of_caller() -> int:
    """Return how many backward passes the caller may run through what is computed here."""
    return 1 if torch.is_grad_enabled() else 0


def _random_state_for_restarts(tensors: Sequence[Tensor]) -> RandomState | None:
    """Return the state from which the code must start again, if earlier calls could matter.

    Only the first call of a loss learns the needs that show under a transform. Later calls start
    just once, and must draw the same numbers.
    """
    if not functorch.transforms_active() or call_context.is_tracing():
        return None
    return RandomState.capture(tensor.device for tensor in tensors[:1])


def _lacks_grad_level() -> bool:
    levels = functorch.transforms()
    return levels.vmap > 0 and levels.grad == 0


def _on_a_grad_level(
    run_with: Callable[[list[Tensor]], Outcome], spec: ModuleSpec, tensors: Sequence[Tensor]
) -> Outcome:
    """Call `run_with(tensors)` with the trainable ones as the variables of `torch.func.vjp`."""

    def run_with_params(params: list[Tensor]) -> Outcome:
        return run_with([*params, *tensors[len(params) :]])

    trainable = tensors[: spec.trainable_count]
    with engine.without_checkpointing():
        return functorch.through_vjp(run_with_params, trainable, _map_outcome)


def _map_outcome(fn: Callable[[Tensor], Tensor], outcome: Outcome) -> Outcome:
    leaves, structure = pytrees.flatten(outcome.output)
    leaves = [fn(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    buffers = [fn(buffer) for buffer in outcome.buffers]
    return outcome._replace(output=structure.unflatten(leaves), buffers=buffers)


def _private_tensors(
    spec: ModuleSpec, tensors: Sequence[Tensor], *, per_client: bool = False
) -> list[Tensor]:
    """Return the tensors for a private copy: the parameters, and copies of the rest to write to.

    With `per_client`, all those copies get a client axis under `vmap`, not just the likely ones.
    """
    private = list(tensors)
    for index, kind in enumerate(spec.kinds):
        if type(private[index]) is not kind.cls:
            private[index] = _posing_alias(private[index], kind)

    state = range(spec.buffers.start, spec.attributes.stop)
    is_mapped = bool(state) and functorch.transforms().vmap > 0
    zeros: dict[torch.device, Tensor] = {}
    for index in state:
        tensor = tensors[index]
        is_buffer = index < spec.buffers.stop
        is_likely = is_buffer and tensor.is_floating_point() and tensor.numel() <= _SMALL_BUFFER
        if is_mapped and (is_likely or per_client) and tensor.layout == torch.strided:
            if tensor.device not in zeros:
                zeros[tensor.device] = functorch.batched_scalar(tensor.device)
            private[index] = tensor + zeros[tensor.device].to(tensor.dtype)
        else:
            private[index] = tensor.clone()
    return private


def as_parameters(spec: ModuleSpec, variables: Sequence[Tensor]) -> None:
    """Give tensors that we have just made the classes and attributes of the module's parameters.

    The user's code may test `isinstance(p, nn.Parameter)`, or read a flag that it has set on `p`.
    """
    for variable, kind in zip(variables, spec.kinds, strict=False):
        if type(variable) is not kind.cls:
            _pose_as(variable, kind)


def _posing_alias(tensor: Tensor, kind: ParameterKind) -> Tensor:
    """Return a tensor with the value of `tensor` that poses as a parameter, if one can."""
    is_private = functorch.is_vmap_wrapper(tensor) and not kind.attributes
    if _can_change_class(tensor, kind) and not is_private:
        if tensor.layout != torch.strided:
            return tensor
        with torch.enable_grad():
            tensor = tensor.view_as(tensor)
    _pose_as(tensor, kind)
    return tensor


def _can_change_class(tensor: Tensor, kind: ParameterKind) -> bool:
    """Return whether `tensor` may take the class. A subclass with ops of its own must keep them."""
    return type(tensor) is Tensor and (
        kind.cls is nn.Parameter or issubclass(kind.cls, nn.Parameter)
    )


def _pose_as(tensor: Tensor, kind: ParameterKind) -> None:
    if _can_change_class(tensor, kind):
        tensor.__class__ = kind.cls
    elif type(tensor) is FactoredWeight:
        tensor.pose_as_parameter()
    elif not (faking.is_fake(tensor) and faking.pose_as(tensor, kind.cls)):
        return
    if kind.attributes:
        vars(tensor).update(kind.attributes)


def _check_no_overlap_was_written(spec: ModuleSpec, private: Sequence[Tensor]) -> None:
    """Raise if a write to the copy of a buffer has missed a tensor that shares its memory."""
    for first, second in spec.overlaps:
        copies = [private[index] for index in (first, second) if index >= spec.frozen.stop]
        if any(engine.version(functorch.unwrapped(copy)) for copy in copies):
            raise RuntimeError(
                f"{spec.names[first]!r} and {spec.names[second]!r} share memory, and the code "
                "writes to one of them, but a call holds a separate copy of each. Keep one, and "
                "take the view in forward()."
            )


def private_copy(spec: ModuleSpec, tensors: Sequence[Tensor]) -> nn.Module:
    """Return a lasting copy of a module that is not the model: an updater, or one in `args`."""
    copies = spec.build(_private_tensors(spec, tensors))
    module_copy.adjust(spec, copies)
    return copies[0]


def rewritten_under_transforms() -> Context:
    """Apply the rewrites to user code that is not a loss, such as an updater or a loop's step."""
    if not functorch.transforms_active():
        return contextlib.nullcontext()
    return Rewrites(passes=passes_of_caller()).applied()
