"""The state of an inner loop before its first step."""

from __future__ import annotations

from torch import Tensor

from diffparams._loops.training import factored
from diffparams._loops.training.records import InnerLoop, TrainInputs, TrainState, initial_params
from diffparams._model import binding, trees
from diffparams._model.model import bases_of, spec_of
from diffparams._model.module_spec import ModuleSpec
from diffparams._model.vectorise import vmapped
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._base import Updater
from diffparams.updaters._clip import is_built_in


def initial_state(
    inner_loop: InnerLoop,
    inputs: TrainInputs,
    updater_state: PyTree = None,
    *,
    expand_zeros: bool = False,
) -> TrainState:
    """Return the state from which one client starts.

    Args:
        updater_state: The updater's state, or None for a fresh one.
        expand_zeros: Let a fresh state's large tensors of zeros be views that take no memory.
    """
    module_spec = spec_of(inputs.model)
    _check_no_overlap(module_spec)
    params = dict(zip(module_spec.param_names, initial_params(inputs.model), strict=True))
    if updater_state is None:
        updater = inner_loop.with_updater(inputs.updater).updater
        # The zeros of a factored weight's momentum are about to be dropped.
        expand_zeros = expand_zeros or inner_loop.factors is not None
        updater_state = _fresh_updater_state(updater, params, expand_zeros=expand_zeros)
    state = TrainState(
        params=list(params.values()),
        buffers=list(bases_of(inputs.model)[module_spec.buffers]),
        updater_state=updater_state,
    )
    if inner_loop.factors is None:
        return state
    return factored.started(state, inner_loop.with_updater(inputs.updater), inputs.model)


def initial_states(
    inner_loop: InnerLoop,
    inputs: TrainInputs,
    count: int,
    *,
    shared_state: PyTree = None,
    client_states: PyTree = None,
) -> TrainState:
    """Return the stacked states from which `count` clients start.

    Args:
        shared_state: An updater state for all clients.
        client_states: A stack of updater states. With neither, each client gets a fresh one.
    """
    if inner_loop.factors is not None:
        # Such a plan has no state with a tensor, and so none that is one client's own.
        if client_states is not None:
            shared_state = client_states
        client_states = None
    if client_states is not None:
        # This placeholder keeps a fresh state from being made, and is replaced below.
        shared_state = ()
    inputs = TrainInputs(model=inputs.model, batch=None, updater=inputs.updater)
    if inputs.model.batch_shape or inputs.updater is not None:
        states = vmapped(lambda client: initial_state(inner_loop, client, shared_state), inputs)
    else:
        states = _repeat(initial_state(inner_loop, inputs, shared_state), count)
    if client_states is None:
        return states
    return states._replace(updater_state=client_states)


def _repeat(state: TrainState, count: int) -> TrainState:
    if any(buffer.is_sparse for buffer in state.buffers):
        raise Unsupported("vmap cannot give each client its own sparse buffer.")
    return trees.map_tensors(lambda tensor: tensor.expand(count, *tensor.shape), state)


def _fresh_updater_state(
    updater: Updater, params: dict[str, Tensor], *, expand_zeros: bool
) -> PyTree:
    if is_built_in(updater):
        return updater._init(params, writable=not expand_zeros)
    with binding.rewritten_under_transforms():
        return trees.isolated(updater).init(params)


def _check_no_overlap(module_spec: ModuleSpec) -> None:
    names = module_spec.names
    for first, second in module_spec.overlaps:
        if first < module_spec.params.stop and second < module_spec.buffers.stop:
            raise ValueError(
                f"{names[first]!r} and {names[second]!r} share memory, so an optimiser's step on "
                "one moves the other, but an updater makes new tensors. Keep one parameter and "
                "take the view in forward(), or clone() the second."
            )
