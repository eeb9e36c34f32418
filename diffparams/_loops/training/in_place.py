"""A step that keeps no graph, and so may write to the weights; and its form for SGD.

A factored term goes into its weight by one matrix product, so that gradient is never formed.
"""

from __future__ import annotations

import abc
import functools
from typing import cast

import torch
from torch import Tensor

from diffparams._loops.training.records import InnerLoop, StepOutputs, TrainInputs, TrainState
from diffparams._loops.training.step import shared_if_expanded
from diffparams._model import trees
from diffparams._model.gradient_terms import GradientTerms, gradient_terms
from diffparams._model.model import spec_of, with_tensors
from diffparams._model.vectorise import ClientInputs, vmapped
from diffparams._ops import terms
from diffparams._ops.terms import Dense, Patches, Terms
from diffparams._torch import foreach, functorch
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._base import Updater
from diffparams.updaters._hypers import is_on
from diffparams.updaters._sgd import SGD


def can_step_in_place(inner_loop: InnerLoop) -> bool:
    """Return whether no graph is kept, and the updater is SGD with at most a momentum."""
    sgd = inner_loop.updater
    if type(sgd) is not SGD or torch.is_grad_enabled() or not call_context.is_eager():
        return False
    if not all(type(option) in (bool, float) for option in sgd._options().values()):
        return False
    has_extras = sgd.dampening or sgd.maximize or sgd.weight_decay or sgd.nesterov
    return not (has_extras or is_on(inner_loop.proximal))


def can_use_factors(inner_loop: InnerLoop) -> bool:
    """Return whether the steps need no tensor of a weight's size but the weight itself."""
    return can_step_in_place(inner_loop) and not inner_loop.updater.momentum


class InPlaceStep(abc.ABC):
    """The step of one run of `scan`, for one client or for a stack of them.

    It copies a parameter and its state before it first writes to them.

    Args:
        inner_loop: Settings that the subclass can run.
        state: The state that the first step will get.
        vectorised: Whether `inputs` and `state` are stacks.
        factored: Whether the gradients of a stack may stay factored.
        overwrite: Write to the tensors of `state` itself, and make no copies.
    """

    def __init__(
        self,
        inner_loop: InnerLoop,
        inputs: TrainInputs,
        state: TrainState,
        *,
        vectorised: bool,
        factored: bool,
        overwrite: bool,
    ) -> None:
        self._names = spec_of(inputs.model).param_names
        self._client_gradient = functools.partial(
            gradient_terms, objective=inner_loop.objective, factored=factored
        )
        self._inputs = inputs
        self._vectorised = vectorised
        self._is_writable = [overwrite] * len(state.params)
        self._written_storages: set[int] = set()
        if overwrite:
            self._written_storages.update(map(functorch.storage_id, state.params))
        self._prepare(inner_loop.updater, state)

    @abc.abstractmethod
    def _prepare(self, updater: Updater, state: TrainState) -> None:
        """Read the updater's options, and raise if the first `state` does not fit them."""

    @abc.abstractmethod
    def _update(self, state: TrainState, addends: dict[int, Terms]) -> None:
        """Update the parameters whose gradients have these terms, by their indices."""

    def __call__(self, state: TrainState, batch: PyTree) -> tuple[TrainState, StepOutputs]:
        """Take one step on `batch`, or on the batch of all steps if that is None."""
        gradient = self._gradient(state, self._inputs.batch if batch is None else batch)

        # A weight may be the input of another weight's use, and a loss may be a view of one.
        addends = [self._unaliased_terms(addends) for addends in gradient.terms]
        buffers = [self._unaliased(buffer) for buffer in gradient.buffers]
        outputs = StepOutputs(losses=gradient.loss, aux=gradient.aux, taps=gradient.taps)
        outputs = trees.map_tensors(self._unaliased, outputs)

        # As in `torch.optim`, an unused parameter keeps its value and its state.
        used = {index: param_terms for index, param_terms in enumerate(addends) if param_terms}
        self._update(state, used)
        return state._replace(buffers=buffers), outputs

    def _gradient(self, state: TrainState, batch: PyTree) -> GradientTerms:
        params = state.params
        buffers = state.buffers
        if self._vectorised:
            params = [shared_if_expanded(param) for param in params]
            buffers = [shared_if_expanded(buffer) for buffer in buffers]
        model = with_tensors(self._inputs.model, params=params, buffers=buffers)
        client = ClientInputs(model=model, batch=batch, client_args=self._inputs.client_args)
        if self._vectorised:
            # In the first step, the updaters may be all that has a client axis.
            return vmapped(self._client_gradient, client._replace(extras=self._inputs.updater))
        return self._client_gradient(client)

    def _unaliased(self, tensor: Tensor) -> Tensor:
        if functorch.storage_id(tensor) in self._written_storages:
            return tensor.clone()
        return tensor

    def _unaliased_terms(self, addends: Terms) -> Terms:
        return [terms.map_tensors(self._unaliased, term) for term in addends]


class SgdStep(InPlaceStep):
    """The step for settings of which `can_step_in_place` holds."""

    def _prepare(self, updater: Updater, state: TrainState) -> None:
        sgd = cast(SGD, updater)
        sgd._checked_options(state.updater_state, dict(zip(self._names, state.params, strict=True)))
        self._lr = cast(float, sgd.lr)
        self._momentum = cast(float, sgd.momentum)

    def _update(self, state: TrainState, addends: dict[int, Terms]) -> None:
        if self._momentum and state.params[0].is_cpu:
            # Each parameter's three passes then find it in the cache.
            for index, param_terms in addends.items():
                self._descend(state, {index: param_terms})
        else:
            self._descend(state, addends)

    def _make_writable(self, state: TrainState, index: int, addends: Terms) -> Terms:
        """Copy a parameter and its momentum if that is due, and return the terms left to add."""
        if self._is_writable[index]:
            return addends
        self._is_writable[index] = True
        param = state.params[index]
        if self._momentum:
            slots = state.updater_state[self._names[index]]
            slots["momentum_buffer"] = slots["momentum_buffer"].clone()
        if not self._momentum and isinstance(addends[0], Dense | Patches):
            # The copy and the first addition are one pass.
            first, *addends = addends
            copy = torch.add(param, first.dense(), alpha=-self._lr, out=torch.empty_like(param))
        else:
            copy = param.clone()
        state.params[index] = copy
        self._written_storages.add(functorch.storage_id(copy))
        return addends

    def _descend(self, state: TrainState, addends: dict[int, Terms]) -> None:
        gradients = [self._make_writable(state, *item) for item in addends.items()]
        params = [state.params[index] for index in addends]
        if not self._momentum:
            _add_terms(params, gradients, alpha=-self._lr)
            return
        slots = [state.updater_state[self._names[index]] for index in addends]
        velocities = [slot["momentum_buffer"] for slot in slots]
        foreach.mul_(velocities, self._momentum)
        _add_terms(velocities, gradients, alpha=1)
        foreach.add_(params, velocities, alpha=-self._lr)


def _add_terms(targets: list[Tensor], gradients: list[Terms], *, alpha: float) -> None:
    """Add `alpha` times each gradient to its target. The dense ones share a kernel."""
    dense_targets = []
    dense_grads = []
    for target, addends in zip(targets, gradients, strict=True):
        for term in addends:
            if isinstance(term, Dense) and len(addends) == 1:
                dense_targets.append(target)
                dense_grads.append(term.grad)
            else:
                terms.add_to(term, target, alpha=alpha)
    foreach.add_(dense_targets, dense_grads, alpha=alpha)
