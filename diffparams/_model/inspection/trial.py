"""`inspect`: try a new loss on one client in plain torch, and remember what that has shown."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from diffparams._model import trees
from diffparams._model.inspection import comparison, noise, refusals
from diffparams._model.inspection.comparison import LossResult
from diffparams._model.inspection.effects import without_effects
from diffparams._model.inspection.keys import kind_of
from diffparams._model.inspection.plain_run import (
    LossCall,
    PlainCall,
    PlainRun,
    run_plain,
    run_watched,
    users_loss,
)
from diffparams._model.inspection.sizes import Profile
from diffparams._model.model import Model, bases_of, spec_of
from diffparams._model.module_spec import ModuleSpec
from diffparams._ops.needs import NO_NEEDS, Needs
from diffparams._torch import functorch, samples
from diffparams._utils import call_context, recording
from diffparams._utils.cache import Cache
from diffparams._utils.fallbacks import FallbackReason, Unsupported, raise_interruption
from diffparams._utils.pytrees import PyTree

_MOST_LOOPED_BRANCHES = 32
"""A loss whose ops differ with every batch, such as one over trees, is tried so often in a loop.
Under a transform there is no limit."""
_MISMATCH = "on first use, one client's result was not that of plain torch."

Computed = Literal["value", "dense", "factored"]
"""What a run gives: only the loss's value, or also its gradients, in one of two forms."""
Rerun = Callable[[Callable[..., Any]], LossResult]
"""Runs another loss in the way that the inspected one has just run, with no inspection."""


class _Verdict(NamedTuple):
    """The outcome of comparing so many `clients` with plain torch. Outside `vmap` that is 0."""

    clients: int
    mismatch: FallbackReason | None = None


class Inspection:
    """What is known of one loss on one kind of model.

    Args:
        source: A parameter of the one module for which it holds, if it does not hold for all.
        has_values: Whether the model's tensors have values, without which nothing can be compared.

    Attributes:
        needs: What must be prepared before the loss starts.
        obstacle: Why clients must not run together under `vmap`, if they must not.
        reads_graph: Whether the loss looks at the autograd graph, which rules factors out.
        is_random: Whether it draws from torch's default generators.
    """

    def __init__(
        self, *, source: weakref.ref[Tensor] | None = None, has_values: bool = True
    ) -> None:
        self.needs = NO_NEEDS
        self.obstacle: FallbackReason | None = None
        self.reads_graph = False
        self.is_random = False
        self._source = source
        self._has_values = has_values
        self._is_repeatable = True
        self._has_just_run = False
        self._verdicts: dict[Hashable, _Verdict] = {}

    def is_outdated(self) -> bool:
        """Return whether it belonged to one module, which is gone."""
        return self._source is not None and self._source() is None

    def add_needs(self, needs: Needs) -> None:
        """Note what a real run has needed, so that later runs start with it."""
        if needs is not self.needs:
            self.needs = self.needs.union(needs)

    def learn(self, call: PlainCall, run: PlainRun) -> None:
        """Take in a plain run of the loss, and raise if no way of running it would be right."""
        refusals.check_any_call(call, run)
        if _trains():
            refusals.check_training(call, run)
        self.add_needs(run.needs)
        self.reads_graph |= run.seen.reads_graph
        self.is_random |= run.randomness.draws

        hidden_input = _hidden_input(call, run)
        if hidden_input is not None:
            self._is_repeatable = False
            self.obstacle = self.obstacle or FallbackReason(hidden_input, call.loss)
        self.obstacle = self.obstacle or run.seen.layout_hazard

    def learn_first(self, call: PlainCall, run: PlainRun) -> None:
        """Take in the run that precedes the first real one, which then takes the same branches."""
        self.learn(call, run)
        self._has_just_run = True

    def is_unverified(self, computed: Computed, path: int) -> bool:
        """Return whether the run that has just ended must be shown to `verify`.

        Args:
            computed: What the run has computed.
            path: A hash of the ops that the loss called. A new one means that it took a new branch.
        """
        key = _verdict_key(computed, path)
        verdict = self._verdicts.get(key)
        if verdict is not None:
            if verdict.mismatch is not None:
                raise Unsupported(verdict.mismatch)
            # One client cannot show that `vmap` mixes clients up.
            return verdict.clients == 1 and samples.sample_count() > 1
        if not self._has_values or call_context.is_tracing():
            return False
        return functorch.transforms_active() or len(self._verdicts) < _MOST_LOOPED_BRANCHES

    def verify(
        self, call: LossCall, computed: Computed, path: int, result: LossResult, rerun: Rerun
    ) -> None:
        """Raise `Unsupported` unless the first two clients' `result` is that of plain torch."""
        key = _verdict_key(computed, path)
        levels = functorch.transforms()
        is_transformed = functorch.transforms_active()
        is_first_run = self._has_just_run
        self._has_just_run = False
        if is_first_run and not is_transformed and self.obstacle is None:
            self._verdicts[key] = _Verdict(clients=0)
            return

        verdict = recording.recordable(self._compare_with_plain_torch, call, result, rerun)
        if verdict is not None:
            self._verdicts[key] = verdict
        if levels.vmap > 0 and self.obstacle is not None:
            raise Unsupported(self.obstacle)
        if verdict is not None and verdict.mismatch is not None:
            if levels.vmap > 0:
                self.obstacle = verdict.mismatch
            raise Unsupported(verdict.mismatch)

    @recording.unrecorded
    def _compare_with_plain_torch(
        self, call: LossCall, result: LossResult, rerun: Rerun
    ) -> _Verdict | None:
        """Return the verdict, or None if no client had finite results to compare."""
        if not self._is_repeatable:
            return _NOTHING_TO_COMPARE
        clients = 0
        if functorch.transforms().vmap > 0:
            clients = min(samples.sample_count(), 2)
        compares = functorch.transforms_active() or self.obstacle is not None

        with functorch.aside():
            first_call = PlainCall.for_client(call, 0)
            first = _try_plain(first_call, backward=compares and result.grads is not None)
            if isinstance(first, FallbackReason):
                return _verdict_without_a_run(first_call, first, clients)
            self.learn(first_call, first)
            if not (compares and self._is_repeatable):
                return _NOTHING_TO_COMPARE
            is_random = first.randomness.draws
            answers = []
            if not is_random:
                answers.append(comparison.agrees(result, 0, first))
        # Its graph and gradient are as large as the next run's.
        del first

        if is_random:
            answers = _answers_with_held_noise(call, rerun, range(max(clients, 1)))
        elif clients > 1:
            with functorch.aside():
                answers.append(_answer(call, result, client=1))

        if False in answers:
            mismatch = self.obstacle or FallbackReason(_MISMATCH, first_call.loss)
            return _Verdict(clients=clients, mismatch=mismatch)
        if True in answers:
            return _Verdict(clients=clients)
        return None


_NOTHING_TO_COMPARE = _Verdict(clients=0)
_inspections: Cache[Inspection] = Cache(maxsize=4096)
_profiles: Cache[Profile] = Cache(maxsize=4096)


def inspect(call: LossCall) -> Inspection:
    """Return what is known of the call's loss, after a trial on its first client if it is new.

    Raises:
        Unsupported: Under `vmap`, if the clients must not run together.
    """
    key = _key(call.loss, spec_of(call.model), call.args)
    inspection = _inspections.get(key)
    if inspection is None or inspection.is_outdated():
        # Fake tensors have no values. A compiled function has been tried on real ones before.
        if call_context.is_tracing() or bases_of(call.model)[0].is_meta:
            return Inspection(has_values=False)
        inspection = recording.recordable(_new_inspection, call)
        _inspections[key] = inspection
    if inspection.obstacle is not None and functorch.transforms().vmap > 0:
        raise Unsupported(inspection.obstacle)
    return inspection


@recording.unrecorded
def _new_inspection(call: LossCall) -> Inspection:
    inspection = Inspection(source=source_of(spec_of(call.model)))
    with functorch.aside():
        plain_call = PlainCall.for_client(call, 0)
        run = _try_plain(plain_call, backward=False)
        # If the loss raises, the real run is about to do so too.
        if not isinstance(run, FallbackReason):
            inspection.learn_first(plain_call, run)
    return inspection


def profile(
    loss: Callable[..., Any],
    model: Model,
    args: tuple[PyTree, ...],
    shapes: Sequence[torch.Size],
    sample: Callable[[], tuple[Model, PyTree, tuple[PyTree, ...]]],
) -> Profile:
    """Return the sizes of one client's forward pass. An error of the loss is raised as it is.

    Within one call of a verb, the first client's trial also serves those whose batches are within
    a factor of two of its size. So many unequal clients need few trials, and the sizes never
    depend on earlier calls.

    Args:
        args: The arguments of the loss that all clients share.
        shapes: The shapes of the tensors that the client has to itself.
        sample: Returns the client's model, its batch and its `client_args`, if a trial is needed.
    """
    job = job_key(loss, model, args)
    size = max(1, sum(shape.numel() for shape in shapes))

    context = call_context.running()
    memo = {} if context is None else context.memo
    similar = (job, size.bit_length(), *map(len, shapes))
    if similar in memo:
        similar_profile, similar_size = memo[similar]
        return similar_profile.scaled(size / similar_size)

    sizes = _profiles.get((job, *shapes))
    if sizes is None:
        client_model, batch, client_args = sample()
        call = LossCall(loss=loss, model=client_model, batch=batch, args=(*args, *client_args))
        sizes = recording.recordable(_new_profile, call)
        _profiles[job, *shapes] = sizes
    memo[similar] = (sizes, size)
    return sizes


def job_key(loss: Callable[..., Any], model: Model, args: tuple[PyTree, ...]) -> Hashable:
    """Return all that decides a profile, apart from the shapes of the client's data."""
    key = [kind_of(loss), hash(spec_of(model)), bases_of(model)[0].dtype]
    if args:
        key += map(kind_of, args)
        # An integer may be a number of samples or of steps.
        key += [arg for arg in args if type(arg) is int]
        key += [tensor.shape for tensor in trees.tensors_in(args)]
    return tuple(key)


@recording.unrecorded
def _new_profile(call: LossCall) -> Profile:
    spec = spec_of(call.model)
    key = _key(call.loss, spec, call.args)
    with functorch.aside():
        plain_call = PlainCall.for_client(call, 0)
        run = run_plain(plain_call)
        if _inspections.get(key) is None and not plain_call.tensors[0].is_meta:
            inspection = Inspection(source=source_of(spec))
            inspection.learn_first(plain_call, run)
            _inspections[key] = inspection
    return run.seen.profile


def _key(loss: Callable[..., Any], spec: ModuleSpec, args: tuple[PyTree, ...]) -> Hashable:
    source = source_of(spec)
    owner = None if source is None else id(source())
    return (kind_of(users_loss(loss)), hash(spec), owner, _trains(), *map(kind_of, args))


def source_of(spec: ModuleSpec) -> weakref.ref[Tensor] | None:
    """Return a parameter that identifies the module, if an equal spec may behave differently."""
    if (spec.is_plain and not spec.has_history) or not spec.sources or spec.sources[0]() is None:
        return None
    return spec.sources[0]


def _trains() -> bool:
    context = call_context.running()
    return context is not None and context.trains


def _verdict_key(computed: Computed, path: int) -> Hashable:
    """Return all that decides which ops a run has called, and how they were rewritten."""
    return (computed, path, functorch.innermost_level(), torch.is_grad_enabled())


def _try_plain(call: PlainCall, *, backward: bool) -> PlainRun | FallbackReason:
    """Return the run, or why there is none."""
    try:
        return run_plain(call, backward=backward)
    except Exception as error:
        raise_interruption(error)
        return FallbackReason(error)


def _verdict_without_a_run(call: PlainCall, failure: FallbackReason, clients: int) -> _Verdict:
    """Judge a loss that has got through under a transform, but raises in plain torch."""
    # A loss that closes over a transform's tensor cannot run outside it, and has no loop to go to.
    if clients == 0 or call.side_effects().reaches_transformed_tensors():
        return _NOTHING_TO_COMPARE
    return _Verdict(clients=clients, mismatch=failure)


def _answer(call: LossCall, result: LossResult, *, client: int) -> bool | None:
    """Return whether one client agrees with plain torch, or None if that cannot tell."""
    run = _try_plain(PlainCall.for_client(call, client), backward=result.grads is not None)
    if isinstance(run, FallbackReason):
        return False
    return comparison.agrees(result, client, run)


def _answers_with_held_noise(call: LossCall, rerun: Rerun, clients: range) -> list[bool | None]:
    roots = [users_loss(call.loss), call.args, spec_of(call.model)]
    with without_effects(roots, [bases_of(call.model)[0].device]), noise.HeldNoise():
        result = rerun(noise.with_held_noise(call.loss))
    held_call = call._replace(loss=noise.with_held_noise(users_loss(call.loss)))
    with functorch.aside(), noise.HeldNoise():
        return [_answer(held_call, result, client=client) for client in clients]


def _hidden_input(call: PlainCall, run: PlainRun) -> str | None:
    """Say what the loss reads anew for each client in a loop, but just once under `vmap`."""
    if run.randomness.seeds:
        return "it sets the state of torch's generator, which vmap does once for all clients."
    if run.randomness.draws_elsewhere:
        return "it draws from a generator that is not torch's default one."
    if run.advances_an_iterator:
        return "it advances an iterator, which vmap does once for all clients."
    if run.changed_outside and _second_run_differs(call, run):
        return "it changes state outside the model that its next run reads."
    return None


def _second_run_differs(call: PlainCall, first: PlainRun) -> bool:
    effects = call.side_effects()
    try:
        run_watched(call, effects)
        effects.undo_draws()
        return not refusals.has_same_outputs(run_watched(call, effects), first)
    except Exception:
        return True
    finally:
        effects.undo()
