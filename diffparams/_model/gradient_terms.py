"""One client's gradient as terms, dense or factored."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model import trees
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.factoring import FactorRecorder
from diffparams._model.gradient import Objective, Probe, differentiate
from diffparams._model.inspection import LossCall, inspect
from diffparams._model.taps import probe as taps
from diffparams._model.vectorise import ClientInputs
from diffparams._ops import terms
from diffparams._ops.terms import Dense, Terms
from diffparams._torch import engine, functorch, internals
from diffparams._utils import accelerators, call_context
from diffparams._utils.pytrees import PyTree


class GradientTerms(NamedTuple):
    """What one client's pass gives. After `vmap`, every tensor has the clients along axis 0.

    Attributes:
        terms: For each parameter, the addends of its gradient.
        buffers: The model's buffers after the pass.
    """

    terms: Sequence[Terms]
    buffers: Sequence[Tensor]
    loss: Tensor
    aux: PyTree
    taps: taps.Records


def gradient_terms(
    client: ClientInputs, objective: Objective, *, factored: bool = False
) -> GradientTerms:
    """Differentiate the loss of one client. A parameter that it does not use has no term.

    If `objective.factored`, each other parameter has one term, which is a `LowRank` or `Dense`.

    Args:
        factored: Leave the gradients of linear maps, convolutions and lookups as factors, unless
            those would not be exact. This needs `vmap`, no taps, and no `factoring_obstacle()`.
    """
    args = objective.args + client.client_args
    call = LossCall(loss=objective.loss, model=client.model, batch=client.batch, args=args)
    loss, tap_probes = taps.tapped(objective.loss, objective.taps)
    if objective.factored:
        _check_can_factor(client.batch)

    addends: Sequence[Terms] | None = None
    if (factored or objective.factored) and not inspect(call).reads_graph:
        recorder = FactorRecorder(for_user=objective.factored)
        probes: list[Probe] = [*tap_probes, recorder]
        try:
            result = differentiate(
                loss, client.model, client.batch, args, has_aux=objective.has_aux, probes=probes
            )
        except RuntimeError as error:
            # This is the recorder's `Unsupported`, for what only a run shows, or an error that it
            # may have caused. The dense pass gets through, or raises in plain torch's words.
            if isinstance(error, torch.OutOfMemoryError) or not recorder.may_have_interfered:
                raise
        else:
            addends = recorder.with_dense_parts(result.probed[-1], result.grads)

    if addends is None:
        result = differentiate(
            loss, client.model, client.batch, args, has_aux=objective.has_aux, probes=tap_probes
        )
        addends = [[] if grad is None else [Dense(grad)] for grad in result.grads]
    elif objective.factored:
        addends = [_as_one_term(param_terms) for param_terms in addends]
    return GradientTerms(
        terms=addends,
        buffers=result.buffers,
        loss=result.loss,
        aux=result.aux,
        taps=taps.records(result) if tap_probes else {},
    )


def _check_can_factor(batch: PyTree) -> None:
    if isinstance(batch, MicroBatches):
        raise ValueError(
            "factored=True keeps the inputs of every layer, which micro_batches() is meant to "
            "free. Pass a whole batch."
        )
    foreign_mode = _foreign_mode()
    if foreign_mode is not None:
        raise RuntimeError(f"factored=True cannot run here, as {foreign_mode}. Call it outside.")


def _as_one_term(addends: Terms) -> Terms:
    """Form the gradient of a weight that both linear maps and other ops have read."""
    if len(addends) < 2:
        return addends
    with engine.without_autocast():
        return [Dense(functools.reduce(torch.add, (term.dense() for term in addends)))]


def factoring_obstacle() -> str | None:
    """Return why no loss can have factored gradients at present, or None if they can."""
    switch = accelerators.obstacle()
    if switch is not None:
        return f"the accelerator for it is off, as {switch}"
    if not functorch.has_grad_levels():
        return "the accelerator for it is off, as it is not available here"
    return _foreign_mode()


def _foreign_mode() -> str | None:
    for mode in internals.function_modes():
        # A factored pass calls other functions than the loss did, such as `mm` for `linear`.
        package = type(mode).__module__.partition(".")[0]
        if package not in ("torch", "diffparams"):
            return f"the function mode {type(mode).__name__} must see the loss's own ops"
    return None


def share_data(result: GradientTerms, batch: PyTree) -> GradientTerms:
    """Put the tensors of the stacked `batch` in place of their aliases among the factors.

    Compiled code would return an alias of its input as a copy.
    """
    if not call_context.is_tracing() or torch.is_grad_enabled() or functorch.transforms_active():
        return result
    data, _ = trees.split(batch)
    by_memory = {_memory_of(tensor): tensor for tensor in data}

    def original(factor: Tensor) -> Tensor:
        return by_memory.get(_memory_of(factor), factor)

    shared = [[terms.map_tensors(original, term) for term in addends] for addends in result.terms]
    return result._replace(terms=shared)


def _memory_of(tensor: Tensor) -> Hashable:
    storage = functorch.storage_id(tensor)
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
