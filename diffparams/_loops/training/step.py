"""One training step that makes new tensors, and so can be differentiated and compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from diffparams._loops.step_checks import Release
from diffparams._loops.training import factored
from diffparams._loops.training.history import History, norms
from diffparams._loops.training.records import (
    InnerLoop,
    StepOutputs,
    TrainInputs,
    TrainState,
    initial_params,
)
from diffparams._model import binding, trees
from diffparams._model.factoring import FactorListener
from diffparams._model.gradient import Probe, differentiate
from diffparams._model.model import with_tensors
from diffparams._model.taps import probe
from diffparams._model.vectorise import vmapped
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._base import Updater, check_like_params, remark_if_coarse
from diffparams.updaters._clip import is_built_in
from diffparams.updaters._formulas import squared_norm, to_dtype
from diffparams.updaters._hypers import is_on

NamedTensors = dict[str, Tensor]


def training_step(
    state: TrainState,
    batch: PyTree,
    inputs: TrainInputs,
    inner_loop: InnerLoop,
    release: Release | None = None,
) -> tuple[TrainState, StepOutputs]:
    """Take a gradient and then an update, for one client.

    The dict that holds the updater's state is updated entry by entry, so that each old tensor can
    be freed as soon as its successor exists. `scan` gives every step containers of its own.

    Args:
        batch: The batch of this step, or None if all steps use `inputs.batch`.
        release: Is applied to each new tensor as soon as it is made; see `Loop.takes_release`.
    """
    inner_loop = inner_loop.with_updater(inputs.updater)
    objective = inner_loop.objective
    model = state.to_model(inputs.model)
    probes: Sequence[Probe]
    loss, probes = probe.tapped(objective.loss, objective.taps)
    changes = state.changes
    if changes:
        probes = [FactorListener(changes, first_order=inner_loop.first_order)]
    gradient = differentiate(
        loss,
        model,
        inputs.batch if batch is None else batch,
        objective.args + inputs.client_args,
        has_aux=objective.has_aux,
        first_order=inner_loop.first_order,
        probes=probes,
    )

    params = factored.as_values(state, inputs.model)
    grads, unused = factored.gradient_values(gradient, params, has_terms=bool(changes))
    value = gradient.loss
    if is_on(inner_loop.proximal):
        value = _add_proximal_term(value, grads, params, initial_params(inputs.model), inner_loop)
        unused = []
    history = None
    if inner_loop.measures_grads:
        history = History(grad_norms=norms(grads.values()))
    # With `grads` as their only holder, the updater can free the gradients one by one.
    gradient.grads.clear()

    new_params, updater_state = _update(
        inner_loop.updater, grads, state.updater_state, params, unused=unused, release=release
    )
    new_state = TrainState(params=new_params, buffers=gradient.buffers, updater_state=updater_state)
    if changes:
        new_state = factored.as_carry(new_state, list(params), inner_loop.factors)
    taps = probe.records(gradient) if objective.taps else {}
    return new_state, StepOutputs(losses=value, aux=gradient.aux, taps=taps, history=history)


def vmapped_training_step(
    states: TrainState, batches: PyTree, inputs: TrainInputs, inner_loop: InnerLoop
) -> tuple[TrainState, StepOutputs]:
    """Take `training_step` for a stack of clients."""
    buffers = states.buffers
    if call_context.is_eager() and not torch.is_grad_enabled():
        buffers = [shared_if_expanded(buffer) for buffer in buffers]
    # Only inside a Model can a tensor be shared by all clients.
    inputs = inputs._replace(model=with_tensors(inputs.model, buffers=buffers))

    def one_step(client: tuple[TrainState, PyTree, TrainInputs]) -> tuple[TrainState, StepOutputs]:
        state, batch, client_inputs = client
        state = state._replace(buffers=list(client_inputs.model.buffers.values()))
        return training_step(state, batch, client_inputs, inner_loop)

    return vmapped(one_step, (states._replace(buffers=[]), batches, inputs))


def shared_if_expanded(stacked: Tensor) -> Tensor:
    """Return the one value of a tensor that all clients still share, or else the stack.

    Under `vmap`, a shared weight takes one matrix product and not one per client, and Python can
    branch on a shared buffer.
    """
    if stacked.layout == torch.strided and stacked.stride(0) == 0:
        return stacked[0]
    return stacked


def _add_proximal_term(
    loss: Tensor,
    grads: NamedTensors,
    params: NamedTensors,
    anchors: Sequence[Tensor],
    inner_loop: InnerLoop,
) -> Tensor:
    """Return `loss + proximal / 2 * |params - anchors|^2`, and add its gradient to `grads`."""
    for (name, param), anchor in zip(params.items(), anchors, strict=True):
        offset = param - factored.at_start(param, anchor)
        squared_distance = to_dtype(squared_norm(offset), offset.dtype.to_real())
        loss = loss + inner_loop.proximal / 2 * squared_distance
        if inner_loop.first_order:
            offset = offset.detach()
        grads[name] = grads[name] + inner_loop.proximal * offset
    return loss


def _update(
    updater: Updater,
    grads: NamedTensors,
    state: PyTree,
    params: NamedTensors,
    *,
    unused: list[str],
    release: Release | None,
) -> tuple[list[Tensor], PyTree]:
    """Return the new parameters, in order, and the new state.

    As in `torch.optim`, an `unused` parameter keeps its value and its state.
    """
    kept_params = {name: params[name] for name in unused}
    kept_state = {}
    if unused and isinstance(state, Mapping) and state.keys() >= params.keys():
        kept_state = {name: state[name] for name in unused}

    if is_built_in(updater):
        if isinstance(state, Mapping) and type(state) is not dict:
            state = dict(state)
        updater._advance(grads, state, params, release=release)
        new_params = params
    else:
        new_params, state = _call_custom_updater(updater, grads, state, params)

    new_params = {**new_params, **kept_params}
    if kept_state:
        state = {**state, **kept_state}
    return [new_params[name] for name in params], state


def _call_custom_updater(
    updater: Updater, grads: NamedTensors, state: PyTree, params: NamedTensors
) -> tuple[NamedTensors, PyTree]:
    remark_if_coarse(grads)
    with binding.rewritten_under_transforms():
        result = trees.isolated(updater).update(grads, state, dict(params))
    name = f"{type(updater).__name__}.update()"
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"{name} must return a pair (params, state).")
    new_params, new_state = result
    check_like_params(new_params, params, f"The result of {name}")
    return new_params, new_state
