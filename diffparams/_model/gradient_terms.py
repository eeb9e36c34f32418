"""One client's gradient as terms, dense or factored."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model import trees
from diffparams._model.factoring import FactorRecorder
from diffparams._model.gradient import Objective, differentiate
from diffparams._model.inspection import LossCall, inspect
from diffparams._model.taps import probe as taps
from diffparams._model.vectorise import ClientInputs
from diffparams._ops import terms
from diffparams._ops.terms import Dense, Terms
from diffparams._torch import functorch, internals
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
    client: ClientInputs, objective: Objective, *, factored: bool = False, fill_unused: bool = True
) -> GradientTerms:
    """Differentiate the loss of one client.

    Args:
        factored: Leave the gradients of linear maps, convolutions and lookups as factors, unless
            those would not be exact. This needs `vmap`, no taps, and no `factoring_obstacle()`.
        fill_unused: Give an unused parameter a dense gradient of zeros, so that the results of a
            loop over clients can be stacked. Otherwise it has no term.
    """
    args = objective.args + client.client_args
    call = LossCall(loss=objective.loss, model=client.model, batch=client.batch, args=args)
    if factored and not inspect(call).reads_graph:
        recorder = FactorRecorder()
        try:
            result = differentiate(
                objective.loss,
                client.model,
                client.batch,
                args,
                has_aux=objective.has_aux,
                probes=[recorder],
            )
        except RuntimeError as error:
            # This is the recorder's `Unsupported`, for what only a run shows, or an error that it
            # may have caused. The dense pass gets through, or raises in plain torch's words.
            if isinstance(error, torch.OutOfMemoryError) or not recorder.may_have_interfered:
                raise
        else:
            return GradientTerms(
                terms=recorder.with_dense_parts(result.probed[0], result.grads),
                buffers=result.buffers,
                loss=result.loss,
                aux=result.aux,
                taps={},
            )

    loss, probes = taps.tapped(objective.loss, objective.taps)
    result = differentiate(
        loss, client.model, client.batch, args, has_aux=objective.has_aux, probes=probes
    )
    grads: Sequence[Tensor | None] = result.grads
    if fill_unused:
        grads = result.dense(client.model)
    return GradientTerms(
        terms=[[] if grad is None else [Dense(grad)] for grad in grads],
        buffers=result.buffers,
        loss=result.loss,
        aux=result.aux,
        taps=taps.records(result),
    )


def factoring_obstacle() -> str | None:
    """Return why no loss can have factored gradients at present, or None if they can."""
    switch = accelerators.obstacle()
    if switch is not None:
        return f"the accelerator for it is off, as {switch}"
    if not functorch.has_grad_levels():
        return "the accelerator for it is off, as it is not available here"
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
