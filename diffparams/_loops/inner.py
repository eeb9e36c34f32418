"""The inner loop that the verbs share: a gradient, then an update, for one model or many."""

from __future__ import annotations

import copy
import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._clients.gradients import Outputs
from diffparams._loops import in_place, unroll
from diffparams._loops.loop import Loop, Method, like_first
from diffparams._loops.training import Adapted as Adapted
from diffparams._map import memory
from diffparams._map import old_ranks as ranks
from diffparams._map.executor import Chunk, Route
from diffparams._map.job import Job
from diffparams._model import binding, sharing, trees
from diffparams._model.batches import checks, rows
from diffparams._model.batches.micro_batches import has_pieces
from diffparams._model.batches.mistakes import explaining_lists
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import Called, Listed, count_steps
from diffparams._model.gradient import Objective, differentiate
from diffparams._model.model import Model, parts, with_tensors
from diffparams._model.taps import probe
from diffparams._model.vectorise import vmapped
from diffparams._model.worker import Worker
from diffparams._torch.overrides import overriding
from diffparams._utils import copies, scope
from diffparams._utils.accelerators import BARE_STEPS
from diffparams.updaters._base import Updater, check_like_params, remark_if_coarse
from diffparams.updaters._clip import is_ours
from diffparams.updaters._rule import is_on


class Learner(NamedTuple):
    """How a model learns: all that the steps, and the tasks, have in common."""

    objective: Objective
    updater: Updater
    first_order: bool
    proximal: float | Tensor

    def using(self, updater: Model | None) -> Learner:
        """With one client's own updater, if it has one."""
        own: Any = updater and binding.private_copy(*parts(updater))
        return self if updater is None else self._replace(updater=own)


class Schedule(NamedTuple):
    """How many steps a model takes, if that was given, and how they are differentiated."""

    steps: int | None
    method: Method
    progress: bool = False


class Carry(NamedTuple):
    params: list[Tensor]
    buffers: list[Tensor]
    state: Any

    def model(self, initial: Model) -> Model:
        return with_tensors(initial, params=self.params, buffers=self.buffers)

    def apart(self, initial: Model) -> Carry:
        """With copies of the tensors that no step has replaced, which may be the module's own."""
        params, buffers = (sharing.apart(own, parts(initial)[1]) for own in self[:2])
        return Carry(params, buffers, self.state)


def check(learner: Learner, schedule: Schedule) -> None:
    """Refuse a bad updater, `proximal`, method or number of steps."""
    if not isinstance(learner.updater, Updater):
        raise TypeError(
            f"updater must be an Updater, such as updaters.SGD(0.1), not {_other(learner.updater)}"
        )
    weight = learner.proximal
    if (
        weight.ndim
        if isinstance(weight, Tensor)
        else not (isinstance(weight, (float, numbers.Real)) and weight >= 0)
    ):
        raise ValueError(f"proximal must be a number >= 0 or a 0-d tensor, not {weight!r}.")
    unroll.check_method(schedule.method)
    checks.check_count(schedule.steps, "steps", least=0)
    checks.check_flags(first_order=learner.first_order)
    if (steps := schedule.steps or 0) > 10**6:
        # Each step leaves its loss.
        memory.check_room(4 * steps, torch.device("cpu"), f"{steps:,} steps")


def replicated(
    job: Job, learner: Learner, schedule: Schedule, agreed: dict[str, Any], **more: Any
) -> list[Any]:
    """`ranks.replicated` for a job that trains: the job, the learner, and `more`."""
    _, updater, first_order, proximal = learner
    # Each rank may keep its states in a place of its own.
    settings = {name: value for name, value in vars(schedule.method).items() if name != "store"}
    method = type(schedule.method).__name__, settings
    agreed |= {"steps": schedule.steps, "method": method, "first_order": first_order}
    job, given, proximal, *rest = ranks.replicated(
        job, agreed, updater=job.updaters or updater, proximal=proximal, **more
    )
    job, updater = (job._replace(updaters=given), updater) if job.updaters else (job, given)
    return [job, Learner(job.objective, updater, first_order, proximal), *rest]


def _other(given: Any) -> str:
    """What was passed as the updater, and how to get one from it."""
    name = type(given).__name__
    if isinstance(given, torch.optim.Optimizer):
        return (
            f"a torch.optim optimiser ({name}). "
            "Convert it: updater, state = updaters.from_torch(optimizer, module)."
        )
    if isinstance(given, tuple):
        return "a tuple. from_torch() returns (updater, state): pass the second as state=."
    if isinstance(given, type):
        return f"the class {given.__name__}."
    hint = " Put a network in a subclass that defines update()." * callable(given)
    return f"{name}.{hint}"


def step_count(batch: Any, steps: int | None, name: str, *, axis: int) -> int:
    """The number of inner steps: `steps`, or as many as the batch is marked to have."""
    if isinstance(batch, (Listed, Called)):
        return count_steps(batch, name, steps, "steps")
    if not isinstance(batch, PerStep):
        return 1 if steps is None else steps
    expected = None if steps is None else (steps, "the argument steps")
    return checks.axis_length(*trees.split(batch), name, "steps", axis=axis, expected=expected)


def start(learner: Learner, model: Model, state: Any, *, writable: bool = True) -> Carry:
    """The carry before the first step of one model. Unless `writable`, its zeros may be views."""
    module_spec, tensors = parts(model)
    for first, second in module_spec.overlaps:
        if first < module_spec.params.stop and second < module_spec.buffers.stop:
            raise ValueError(
                f"{module_spec.names[first]!r} and {module_spec.names[second]!r} "
                f"share memory, so an "
                "optimiser's step on one moves the other, but an updater makes new tensors. Keep "
                "one parameter and take the view in forward(), or clone() the second."
            )
    updater: Any = learner.updater
    if state is None and is_ours(updater):
        state = updater._init(model.params, writable=writable)
    elif state is None:
        with binding.rewritten_under_transforms():
            state = trees.isolated(learner.updater).init(model.params)
    return Carry(list(tensors[module_spec.params]), list(tensors[module_spec.buffers]), state)


def start_together(learner: Learner, chunk: Chunk, count: int, shared: Any) -> Carry:
    """The stacked carry of `count` clients, with their states in `chunk.own` or one `shared`."""
    state = shared if chunk.own is None else ()
    if chunk.model.batch_shape or chunk.updater:
        inputs = chunk.model, chunk.updater
        is_known = not chunk.updater and is_ours(learner.updater)
        with copies.in_graph(copies.are_in_graph() and not is_known):
            carry = vmapped(lambda own: start(learner.using(own[1]), own[0], state), inputs)
    else:
        carry = start(learner, chunk.model, state)
        if any(buffer.is_sparse for buffer in carry.buffers):
            raise scope.Unvectorisable("vmap cannot give each client its own sparse buffer.")
        carry = trees.map_tensors(lambda tensor: tensor.expand(count, *tensor.shape), carry)
    return carry if chunk.own is None else carry._replace(state=chunk.own)


def of_nobody(learner: Learner, model: Model, state: Any) -> tuple[Model, Any]:
    """Trained models and their states, as stacks of length 0."""
    carry = start(learner, ranks.with_stacked(model, lambda tensor: tensor[0]), state)
    carry = trees.map_tensors(lambda tensor: tensor.new_zeros(0, *tensor.shape), carry)
    return carry.model(ranks.with_stacked(model, lambda tensor: tensor[:0])), carry.state


def descend(
    inputs: tuple[Carry, Chunk],
    learner: Learner,
    worker: Worker | None = None,
    done: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Carry, Outputs]:
    """One step of one model, which started as the chunk's; also what the loss gave before it.

    With a `worker` the carry's dicts and lists are the caller's to spend, and are written to.
    `done` is as in `Loop.hands_over`.
    """
    carry, (initial, batch, client_args, _, own) = inputs
    (loss, args, has_aux, taps), updater, first_order, proximal = learner.using(own)
    model, (loss, probes) = carry.model(initial), probe.tapped(loss, taps)
    options: Any = {"has_aux": has_aux, "first_order": first_order}
    found = differentiate(loss, model, batch, args + client_args, probes=probes, **options)
    params, value, state = model.params, found.loss, carry.state
    if worker and not is_on(proximal) and in_place.is_safe(updater, params, initial.params, found):
        in_place.step(updater, found.grads, state, params)
        outputs = Outputs(value, found.aux, probe.records(found))
        return carry._replace(buffers=found.buffers), outputs
    grads = dict(zip(params, found.dense(model), strict=True))
    if is_on(proximal):
        for (name, param), anchor in zip(params.items(), initial.params.values(), strict=True):
            drift = param - anchor
            value = value + proximal / 2 * (drift * drift.conj()).real.sum()
            grads[name] = grads[name] + proximal * (drift.detach() if first_order else drift)

    # As in torch.optim, a parameter that the loss does not use keeps its value and its state.
    # The proximal term uses them all.
    pairs = () if is_on(proximal) else zip(params.items(), found.grads, strict=True)
    unused = {name: param for (name, param), grad in pairs if grad is None}
    by_name = isinstance(state, Mapping) and state.keys() >= params.keys()
    idle = {name: state[name] for name in unused if by_name}
    found.grads.clear()
    if is_ours(updater):
        state = dict(state) if not worker and isinstance(state, Mapping) else state
        updater._advance(grads, state, new := params, done=done)  # type: ignore[operator]
    else:
        new, state = _update(updater, grads, state, params)
    new, state = {**new, **unused}, {**state, **idle} if idle else state
    outputs = Outputs(value, found.aux, probe.records(found))
    return Carry([new[name] for name in params], found.buffers, state), outputs


def _update(updater: Updater, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
    remark_if_coarse(grads)
    with binding.rewritten_under_transforms():
        out = trees.isolated(updater).update(grads, state, dict(params))
    what = f"{type(updater).__name__}.update()"
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError(f"{what} must return a pair (params, state).")
    check_like_params(out[0], params, f"The result of {what}")
    return out


def _step(
    carry: Carry, x: Any, chunk: Chunk, learner: Learner, together: bool, release: Any = None
) -> Any:
    inputs = carry, chunk if x is None else chunk._replace(batch=x)
    return vmapped(descend, inputs, learner) if together else descend(inputs, learner, done=release)


def batches(batch: Any, steps: int, *, axis: int = 0) -> Iterable[Any]:
    """Each step's batch. In a `per_step`, time is along `axis`."""
    if isinstance(batch, (Listed, Called)):
        return batch
    if not isinstance(batch, PerStep):
        return itertools.repeat(batch, steps)
    return rows.each(trees.map_tensors(lambda x: x.movedim(axis, 0), batch.batches))


def over_time(outputs: list[Outputs], *, axis: int = 0) -> Outputs:
    """The steps' outputs, stacked along `axis`."""
    first, like = trees.split(outputs[0], as_models=True)
    table = [first, *(like_first(y, first, like) for y in outputs[1:])]
    return like.fill([torch.stack(column, axis) for column in zip(*table, strict=True)])


def train(
    learner: Learner, schedule: Schedule, route: Route, chunk: Chunk, carry: Carry
) -> tuple[Carry, Outputs]:
    """The carry after the steps, and their outputs along a time axis.

    On a vectorised route all of those have a client axis first. The loop is then outside `vmap`,
    so that its method and its compiled step see plain tensors.
    """
    with explaining_lists(chunk.batch, "batch"):
        return _train(learner, schedule, route, chunk, carry)


def _train(
    learner: Learner, schedule: Schedule, route: Route, chunk: Chunk, carry: Carry
) -> tuple[Carry, Outputs]:
    axis, chunk = int(route.vectorised), chunk._replace(own=None)
    steps = step_count(chunk.batch, schedule.steps, "batch", axis=axis)
    if not steps:
        like = carry.params[0].real
        return carry, Outputs(like.new_zeros(*like.shape[:axis], 0), None, {})
    if route.worker and not (schedule.progress or torch.is_anomaly_enabled()):
        # With no graph there is nothing for a method to do, and no old carry to keep.
        return _on_worker(learner, chunk, carry, list(batches(chunk.batch, steps)), route.worker)
    # A compiled step would hold the graphs of all its micro-batches at once.
    xs, compile = None, route.compile_steps and not has_pieces(chunk.batch)
    if isinstance(chunk.batch, PerStep):
        xs = trees.map_tensors(lambda x: x.movedim(axis, 0), chunk.batch.batches)
    elif isinstance(chunk.batch, (Listed, Called)):
        xs = chunk.batch
    args = (chunk if xs is None else chunk._replace(batch=None), learner, route.vectorised)
    loop = Loop(
        _step,
        carry,
        xs,
        args,
        steps,
        compile,
        schedule.progress,
        checks.TRAINING_STEP,
        is_ours=True,
        hands_over=True,
    )
    carry, outputs = unroll.run(loop, schedule.method)
    return carry, trees.map_tensors(lambda y: y.transpose(0, 1), outputs) if axis else outputs


def _on_worker(
    learner: Learner, chunk: Chunk, carry: Carry, data: list[Any], worker: Worker
) -> tuple[Carry, Outputs]:
    carry, found = carry._replace(state=copy.copy(carry.state)), list[Outputs]()
    with scope.Scope(differentiable=True), overriding:
        while len(found) < len(data):
            carry, y = descend((carry, chunk._replace(batch=data[len(found)])), learner, worker)
            found.append(y)
            if len(found) == 1 and (fast := BARE_STEPS.get()):
                found += fast.later_steps(learner, chunk, carry, data[1:], worker)
    return carry, over_time(found)


def last_step(taps: probe.Records, axis: int) -> probe.Records:
    """From records with time along `axis`."""
    return trees.map_tensors(lambda tensor: tensor.select(axis, -1), taps) if taps else {}
