"""The updater and its state in a verb that trains clients: one for all, or one for each.

A stack of updaters stays in the verb's `InnerLoop` until the ranks have met, since that is where
gradients by shared inputs are summed. `dealt_out` then hands its members to the clients.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, cast

from torch import Tensor

from diffparams._loops.training import InnerLoop, TrainInputs, initial_state
from diffparams._map import NO_CLIENTS, ClientInputs, Job, expect_stacked
from diffparams._model import trees
from diffparams._model.batches import checks, shared
from diffparams._model.model import Model, spec_and_tensors, spec_of, stacked_flags
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._base import Updater
from diffparams.updaters._hypers import without_entries


class ClientUpdater(NamedTuple):
    """A client's updater and its state. Each is None unless the user has passed a stack of them."""

    updater: Model | None = None
    state: PyTree = None


class SortedUpdaters(NamedTuple):
    """A verb's arguments `updater` and `state`, sorted by whether they have a client axis.

    Attributes:
        inner_loop: The checked settings, whose updater is an `Updater` or a stack of them.
        shared_state: The updater's initial state, if there is one for all clients.
        extras: What becomes the `extras` of the job.
    """

    inner_loop: InnerLoop
    shared_state: PyTree
    extras: ClientUpdater


def is_stack(value: object) -> bool:
    """Return whether `value` is a stack of models or of updaters."""
    return isinstance(value, Model) and bool(value.batch_shape)


def fitted_to(model: Model, inner_loop: InnerLoop, state: PyTree) -> tuple[InnerLoop, PyTree]:
    """Check the settings, and return them and the updater's `state` as the steps need them.

    A single updater becomes a module. Entries for parameters that `only` has left out are removed.
    """
    inner_loop.check()
    updater: Updater | Model = inner_loop.updater
    spec = spec_of(model)
    left_out = spec.names[spec.params.stop : spec.trainable_count]
    if left_out:
        updater = without_entries(updater, left_out, spec.param_names)
        state = _state_without(state, set(left_out))
    if isinstance(updater, Model) and not updater.batch_shape:
        return inner_loop.with_updater(updater), state
    return inner_loop._replace(updater=cast(Updater, updater)), state


def _state_without(state: PyTree, names: set[str]) -> PyTree:
    if isinstance(state, shared.Shared):
        return shared.shared(_state_without(state.value, names))
    if not isinstance(state, Mapping) or names.isdisjoint(state):
        return state
    return {key: entry for key, entry in state.items() if key not in names}


def sort_updaters(inner_loop: InnerLoop, model: Model, state: PyTree) -> SortedUpdaters:
    """Check the settings of the inner loop, and find out what each client has for itself."""
    inner_loop, state = fitted_to(model, inner_loop, state)
    updaters = None
    if is_stack(inner_loop.updater):
        _, tensors = spec_and_tensors(model)
        updaters = cast(Model, inner_loop.updater).to(tensors[0].device)
        inner_loop = inner_loop._replace(updater=cast(Updater, updaters))

    if isinstance(state, shared.Shared):
        return SortedUpdaters(inner_loop, shared.unmarked(state), ClientUpdater(updaters))
    if state is not None and _has_client_axis(state, inner_loop, model):
        return SortedUpdaters(inner_loop, None, ClientUpdater(updaters, state))
    return SortedUpdaters(inner_loop, state, ClientUpdater(updaters))


def expect_updaters(
    job: Job, inner_loop: InnerLoop, shared_state: PyTree, unit: str = "clients"
) -> Job:
    """Check that the stacks among the `extras` of a checked job have an entry for each client."""
    if job.batches is not NO_CLIENTS:
        for name, stack in job.extras._asdict().items():
            if stack is not None:
                job = expect_stacked(job, stack, name, unit)
    state = shared_state if job.extras.state is None else job.extras.state
    checks.check_devices(model=job.model, updater=inner_loop.updater, state=state)
    return job


def dealt_out(job: Job, inner_loop: InnerLoop) -> tuple[Job, InnerLoop]:
    """Move a stack of updaters from the `inner_loop` to the clients of `job`."""
    if job.extras.updater is None:
        return job, inner_loop
    job = job._replace(extras=job.extras._replace(updater=inner_loop.updater))
    return job, with_stand_in(inner_loop)


def with_stand_in(inner_loop: InnerLoop) -> InnerLoop:
    """Put a member in place of a stack of updaters. It shows their kind, and takes no step."""
    if not isinstance(inner_loop.updater, Model):
        return inner_loop
    member = trees.map_tensors(Tensor.detach, first_member(inner_loop.updater))
    return inner_loop.with_updater(member)


def train_inputs(client: ClientInputs, batch: PyTree) -> TrainInputs:
    """Return what a client, whose `extras` are a `ClientUpdater`, trains with on `batch`."""
    return TrainInputs(
        model=client.model,
        batch=batch,
        client_args=client.client_args,
        updater=client.extras.updater,
    )


def first_member(stack: Model) -> Model:
    """Return the first model of `stack`, or one with its shapes if it is empty."""
    module_spec, tensors = spec_and_tensors(stack)
    members = list(tensors)
    for slot, tensor in stacked_tensors(stack).items():
        if len(tensor) > 0:
            members[slot] = tensor[0]
        else:
            members[slot] = tensor.new_ones(tensor.shape[1:])
    return Model(module_spec, members)


def stacked_tensors(model: Model) -> dict[int, Tensor]:
    """Return the tensors of `model` that have a client axis, by their slots."""
    module_spec, tensors = spec_and_tensors(model)
    flags = stacked_flags(module_spec, tensors)
    return {slot: tensors[slot] for slot, is_stacked in enumerate(flags) if is_stacked}


def _has_client_axis(state: PyTree, inner_loop: InnerLoop, model: Model) -> bool:
    """Return whether the updater's `state` is a stack, by comparing it with a fresh one."""
    given = trees.tensors_in(state)
    if not given:
        return False
    if shared.holds_shared(state):
        return True
    one_client = TrainInputs(model=first_member(model), batch=None)
    fresh = trees.tensors_in(initial_state(with_stand_in(inner_loop), one_client).updater_state)
    if len(fresh) != len(given):
        return is_stack(model) or is_stack(inner_loop.updater)
    return sum(tensor.ndim for tensor in given) > sum(tensor.ndim for tensor in fresh)
