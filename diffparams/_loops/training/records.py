"""The settings, inputs and results of an inner loop. All of them are pytrees."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from diffparams._loops.method import DEFAULT_METHOD, Method, check_method
from diffparams._loops.training.history import History, Record
from diffparams._loops.training.recorder import Recorder
from diffparams._map import memory
from diffparams._map.factor_plan import FactorPlan
from diffparams._model import binding, sharing, trees
from diffparams._model.batches import checks
from diffparams._model.gradient import Objective
from diffparams._model.model import (
    Model,
    bases_of,
    params_of,
    spec_and_tensors,
    spec_of,
    unformed,
    with_changes,
    with_tensors,
)
from diffparams._model.result import ClientResult
from diffparams._model.taps.probe import Records
from diffparams._ops.factored import Change
from diffparams._utils.pytrees import PyTree, record
from diffparams.updaters._base import Updater

_STEPS_THAT_SURELY_FIT = 10**6


class Deferred:
    """Stands in a field of `Adapted` for `function(argument)`, until the field is read."""

    def __init__(self, function: Callable[[PyTree], PyTree], argument: PyTree) -> None:
        self.function = function
        self.argument = argument


@record
class Adapted(ClientResult):
    """A model after its inner steps. Of tasks or of a stack, every field has those along axis 0.

    Attributes:
        model: The Model with the new parameters and buffers.
        state: The updater's state, to continue from.
        losses: Shape `[steps]`: each step's loss before its update, with any proximal term.
        aux: From `adapt` with `has_aux=True`, the loss's second outputs, stacked over the steps.
        record: With `record=True`, the norms of each step's gradients, updates and weights.
        taps: From `adapt`, for each name in `taps`, the records of the last step.
    """

    model: Model
    state: PyTree
    losses: Tensor
    aux: PyTree = None
    record: Record | None = None
    taps: Records = dataclasses.field(default_factory=dict)
    _loss_axes = 1

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if type(value) is Deferred:
            value = value.function(value.argument)
            object.__setattr__(self, name, value)
        return value


class InnerLoop(NamedTuple):
    """The settings of the inner loop, which all clients or tasks share.

    Attributes:
        objective: The loss and its shared arguments.
        updater: Makes new parameters from gradients.
        steps: The number of steps, or None if the batch decides it.
        first_order: Whether the inner gradients count as constants.
        proximal: The weight of the squared distance from the initial parameters.
        method: How the loop is differentiated.
        compile: Whether the step is compiled.
        progress: Whether each sweep shows a progress bar.
        recorder: That of the call, with `record=True`.
        measures_grads: Whether a step gives the norms of its gradients, as `history`.
        factors: Which weights the plan keeps factored, if any.
    """

    objective: Objective
    updater: Updater
    steps: int | None = None
    first_order: bool = False
    proximal: float | Tensor = 0.0
    method: Method = DEFAULT_METHOD
    compile: bool = False
    progress: bool = False
    recorder: Recorder | None = None
    measures_grads: bool = False
    factors: FactorPlan | None = None

    def check(self) -> None:
        """Raise if the user has passed a bad value for one of the settings."""
        _check_updater(self.updater)
        _check_proximal(self.proximal)
        check_method(self.method)
        checks.check_count(self.steps, "steps", least=0)
        checks.check_flags(first_order=self.first_order)
        if self.steps is not None and self.steps > _STEPS_THAT_SURELY_FIT:
            # Each step leaves its loss, of four bytes.
            memory.check_room(4 * self.steps, torch.device("cpu"), f"{self.steps:,} steps")

    def with_updater(self, updater: Model | None) -> InnerLoop:
        """Return the settings with one client's member of a stack of updaters, if there is one."""
        if updater is None:
            return self
        module = binding.private_copy(*spec_and_tensors(updater))
        return self._replace(updater=cast(Updater, module))


class TrainInputs(NamedTuple):
    """What one client trains with. For several clients together, each field is stacked.

    Attributes:
        model: The initial model. Its tensors may be shared by all clients.
        batch: One batch for all steps, or `per_step(...)`, or steps that have been read.
        client_args: The inputs of the loss that follow the shared ones.
        updater: The client's updater, where each client has a different one.
    """

    model: Model
    batch: PyTree
    client_args: tuple[PyTree, ...] = ()
    updater: Model | None = None


def has_trainable_changes(model: Model) -> bool:
    """Return whether a trainable parameter of the model has factors."""
    _, changes = unformed(model)
    return any(slot < spec_of(model).params.stop for slot in changes)


def initial_params(model: Model) -> Sequence[Tensor]:
    """Return the trainable parameters. If only frozen ones have factors, those stay as they are."""
    if has_trainable_changes(model):
        return params_of(model)
    return bases_of(model)[spec_of(model).params]


class TrainState(NamedTuple):
    """What a training step changes, and so the carry of the inner loop.

    Attributes:
        params: For each trainable parameter, a tensor; or if the plan keeps it factored, a `Change`
            of its initial value. Its momentum in `updater_state` is then a `Change` too.
    """

    params: list[Any]
    buffers: list[Tensor]
    updater_state: PyTree

    @property
    def changes(self) -> dict[int, Change]:
        """The factored parameters, by their slots."""
        return {slot: param for slot, param in enumerate(self.params) if type(param) is Change}

    def to_model(self, initial: Model) -> Model:
        """Return the model `initial` with these parameters and buffers."""
        changes = self.changes
        if not changes:
            return with_tensors(initial, params=self.params, buffers=self.buffers)
        bases = bases_of(initial)
        params = [bases[slot] if slot in changes else p for slot, p in enumerate(self.params)]
        model = with_tensors(initial, params=params, buffers=self.buffers)
        _, of_frozen = unformed(model)
        return with_changes(model, {**changes, **of_frozen})

    def unshared(self, initial: Model) -> TrainState:
        """Copy the tensors of `initial` that no step has replaced, which may be the module's."""
        originals = bases_of(initial)
        changes = self.changes
        slots = [slot for slot in range(len(self.params)) if slot not in changes]
        copies = sharing.copy_if_shared([self.params[slot] for slot in slots], originals)
        return TrainState(
            params=trees.put(self.params, slots, copies),
            buffers=sharing.copy_if_shared(self.buffers, originals),
            updater_state=self.updater_state,
        )


class StepOutputs(NamedTuple):
    """What the loss gave in one step, before the update. From `train`, it has a time axis."""

    losses: Tensor
    aux: PyTree
    taps: Records
    history: History | None = None


def _check_proximal(proximal: object) -> None:
    if isinstance(proximal, Tensor):
        is_valid = proximal.ndim == 0
    else:
        is_valid = isinstance(proximal, (float, numbers.Real)) and float(proximal) >= 0
    if not is_valid:
        raise ValueError(f"proximal must be a number >= 0 or a 0-d tensor, not {proximal!r}.")


def _check_updater(updater: object) -> None:
    cls = spec_of(updater).parts[0].cls if isinstance(updater, Model) else type(updater)
    if issubclass(cls, Updater):
        return
    name = cls.__name__
    if isinstance(updater, list):
        mistake = "a list. To give each client or member its own, pass stack(updaters)."
    elif isinstance(updater, torch.optim.Optimizer):
        mistake = (
            f"a torch.optim optimiser ({name}). "
            "Convert it: updater, state = updaters.from_torch(optimizer, module)."
        )
    elif isinstance(updater, tuple):
        mistake = "a tuple. from_torch() returns (updater, state): pass the second as state=."
    elif isinstance(updater, type):
        mistake = f"the class {updater.__name__}."
    elif callable(updater):
        mistake = f"{name}. Put a network in a subclass that defines update()."
    else:
        mistake = f"{name}."
    raise TypeError(f"updater must be an Updater, such as updaters.SGD(0.1), not {mistake}")
