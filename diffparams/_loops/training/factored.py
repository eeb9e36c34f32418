"""Carry a weight, and its momentum, as a `Change` of the initial weight.

The carry holds only what each client has for itself. The bases come from the initial model, where
the clients share them. Within a step both are joined in a `FactoredValue`, on which the update rule
runs as it does on tensors.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from diffparams._loops.method import Reverse
from diffparams._loops.methods.checkpoint import Checkpoint
from diffparams._loops.training.records import InnerLoop, TrainState, has_trainable_changes
from diffparams._map.client_job import InnerSteps
from diffparams._map.factor_plan import FactorPlan, FactorSize
from diffparams._model import trees
from diffparams._model.factoring import FactorListener
from diffparams._model.gradient import Differentiated
from diffparams._model.inspection import WeightRows
from diffparams._model.model import Model, bases_of, spec_of
from diffparams._ops.factored import Change, FactoredValue
from diffparams._ops.factored.value import (
    Part,
    coefficients_of,
    formed,
    with_coefficients,
)
from diffparams._ops.terms import Dense, LowRank, Rows, Terms, Tied
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._clip import Clip
from diffparams.updaters._hypers import is_on
from diffparams.updaters._sgd import SGD

MOMENTUM = "momentum_buffer"
NamedTensors = dict[str, Tensor]


def described(steps: InnerSteps, inner_loop: InnerLoop, model: Model, state: PyTree) -> InnerSteps:
    """Return `steps` with what the planner must know to keep weights factored.

    Args:
        state: The updater's initial state, if the user has given one.
    """
    sgd = _rule_of(inner_loop)
    if sgd is None:
        return steps._replace(dense_because="only SGD is linear in the gradients")
    return steps._replace(
        dense_because=_obstacle(inner_loop, sgd, model, state),
        dense_slots=_slots_with_entrywise_options(sgd, model),
        replayed=type(inner_loop.method) is Checkpoint,
    )


def _rule_of(inner_loop: InnerLoop) -> SGD | None:
    updater = inner_loop.updater
    if type(updater) is Clip:
        updater = updater.inner
    return updater if type(updater) is SGD else None


def _slots_with_entrywise_options(sgd: SGD, model: Model) -> frozenset[int]:
    """Return the parameters that have, say, a rate for each entry."""
    # Only a mapping or a schedule can give one, and both are callable.
    if not any(map(callable, sgd._options().values())):
        return frozenset()
    spec = spec_of(model)
    bases = bases_of(model)
    templates = {
        name: base.new_empty(()).expand(shape)
        for name, base, shape in zip(spec.param_names, bases, spec.shapes, strict=False)
    }
    with torch.no_grad():
        step = bases[0].new_zeros((), dtype=torch.int64)
        by_parameter = sgd._options_by_parameter(templates, step)
    return frozenset(
        spec.slots[name]
        for name, options in by_parameter.items()
        if any(isinstance(value, Tensor) and value.ndim > 0 for value in vars(options).values())
    )


def _obstacle(inner_loop: InnerLoop, sgd: SGD, model: Model, state: PyTree) -> str | None:
    if type(inner_loop.method) not in (Reverse, Checkpoint):
        return f"{inner_loop.method} differentiates by each step's weights"
    if inner_loop.objective.taps or inner_loop.recorder is not None:
        return "taps and record=True need them"
    if torch.is_anomaly_enabled():
        return "anomaly mode looks at each step's weights"
    if trees.tensors_in(state):
        return "the steps continue from a given state"
    if has_trainable_changes(model):
        return "the steps continue from weights that have factors"
    # Its distance must be detached, which takes constant factors and an unscaled base. A replayed
    # or compiled step makes variables of all factors.
    has_variable_factors = type(inner_loop.method) is Checkpoint or inner_loop.compile
    is_detached = inner_loop.first_order and is_on(inner_loop.proximal)
    if is_detached and (has_variable_factors or is_on(sgd.weight_decay)):
        return "a first-order proximal term needs them here"
    return None


def started(state: TrainState, inner_loop: InnerLoop, model: Model) -> TrainState:
    """Return one client's first state, with a Change for each weight that stays factored."""
    plan = inner_loop.factors
    sgd = _rule_of(inner_loop)
    assert plan is not None
    assert sgd is not None
    spec = spec_of(model)
    params = list(state.params)
    sgd._checked_options(state.updater_state, dict(zip(spec.param_names, params, strict=True)))
    updater_state = dict(state.updater_state)
    for slot, (name, size) in enumerate(zip(spec.param_names, plan.sizes, strict=True)):
        if size is None:
            continue
        base = bases_of(model)[slot]
        weight = Change(scale=1.0)
        if plan.is_fixed:
            weight = _zeros(base, size)
        momentum = weight._replace(scale=0.0)
        if plan.is_fixed and is_on(sgd.weight_decay):
            weight = weight._replace(scale=base.new_ones(()))
            momentum = momentum._replace(scale=base.new_zeros(()))
        params[slot] = weight
        if MOMENTUM in updater_state[name]:
            updater_state[name] = updater_state[name] | {MOMENTUM: momentum}
    return state._replace(params=params, updater_state=updater_state)


def _zeros(base: Tensor, size: FactorSize) -> Change:
    """Return no change, in factors that have room for all steps."""
    height, width = base.shape[0], base.shape[1:].numel()
    options: dict[str, PyTree] = {"dtype": base.dtype, "device": base.device}
    mapped, looked_up = (size.steps * rows for rows in size.rows)
    change = Change()
    if mapped:
        left = torch.zeros(mapped, height, **options).t()
        change = change._replace(low_rank=LowRank(left, torch.zeros(mapped, width, **options)))
    if looked_up:
        ids = torch.zeros(looked_up, dtype=torch.int64, device=base.device)
        rows = Rows(ids=ids, rows=torch.zeros(looked_up, width, **options), height=height)
        change = change._replace(rows=rows)
    return change


def as_values(state: TrainState, initial: Model) -> NamedTensors:
    """Return the parameters for the update rule, and put its momenta into the updater's state."""
    params = {}
    names = spec_of(initial).param_names
    for name, param, base in zip(names, state.params, bases_of(initial), strict=False):
        if not isinstance(param, Change):
            params[name] = param
            continue
        params[name] = FactoredValue.of(base, param.scale, [param.low_rank, param.rows])
        momentum = state.updater_state[name].get(MOMENTUM)
        if momentum is not None:
            # A carry that has passed through `vmap` or a program no longer shows that the two have
            # the same bases.
            parts = [
                with_coefficients(part, coefficients_of(own))
                for part, own in ((param.low_rank, momentum.low_rank), (param.rows, momentum.rows))
                if part is not None
            ]
            value = FactoredValue.of(base, momentum.scale, parts)
            state.updater_state[name] = state.updater_state[name] | {MOMENTUM: value}
    return params


def gradient_values(
    gradient: Differentiated, params: NamedTensors, *, has_terms: bool
) -> tuple[NamedTensors, list[str]]:
    """Return the gradients for the update rule, and the names of the unused parameters.

    Args:
        has_terms: Whether a `FactorListener` has followed the pass.
    """
    grads = {}
    unused = []
    listened = gradient.probed[-1] if has_terms else [[] for _ in params]
    every_addend = FactorListener.with_dense_parts(listened, gradient.grads)
    for (name, param), addends in zip(params.items(), every_addend, strict=True):
        if not addends:
            unused.append(name)
        if isinstance(param, FactoredValue):
            grads[name] = _gradient_value(addends, param.base)
        else:
            grads[name] = addends[0].dense() if addends else torch.zeros_like(param)
    return grads, unused


def at_start(param: Tensor, initial: Tensor) -> Tensor:
    """Return the `initial` value of a parameter, in the form that `param` has now."""
    if isinstance(param, FactoredValue):
        return FactoredValue.of(param.base, 1.0, [])
    return initial


def _gradient_value(addends: Terms, base: Tensor) -> Tensor:
    """Return the gradient of a factored weight, which is dense if the loss has read it formed."""
    parts: list[Part] = []
    dense = None
    for term in addends:
        if isinstance(term, Dense):
            dense = term.grad
        elif isinstance(term, Tied):
            parts += [term.linear, term.lookup]
        else:
            assert isinstance(term, LowRank | Rows)
            parts.append(term)
    value = FactoredValue.of(base, 0.0, parts)
    if dense is None:
        return value
    return dense + value if parts else dense


def as_carry(state: TrainState, names: Sequence[str], plan: FactorPlan | None) -> TrainState:
    """Undo `as_values` after a step, and form each weight whose factors have outgrown the plan."""
    assert plan is not None
    params = list(state.params)
    for slot, (name, size) in enumerate(zip(names, plan.sizes, strict=True)):
        if size is None:
            continue
        slots = state.updater_state[name]
        values = [params[slot], *([slots[MOMENTUM]] if MOMENTUM in slots else [])]
        params[slot], *momenta = _carried(values, size, is_fixed=plan.is_fixed)
        if momenta:
            state.updater_state[name] = slots | {MOMENTUM: momenta[0]}
    return state._replace(params=params)


def _carried(
    values: list[Tensor], size: FactorSize, *, is_fixed: bool
) -> Sequence[Tensor | Change]:
    """Return what is carried of a weight, which comes first, and of its momentum."""
    factored = [value for value in values if isinstance(value, FactoredValue)]
    # Fixed factors have just got the rows of one more step than they will keep.
    steps = size.steps + 1 if is_fixed else size.steps
    if len(factored) < len(values) or not _fits(factored[0], size.rows, steps):
        if is_fixed:
            raise Unsupported("the loss applies a weight in another way than in its trial.")
        return [formed(value) for value in values]

    weight, *momenta = factored
    changes = [weight.change()]
    changes += [momentum.change_beside(weight, changes[0]) for momentum in momenta]
    if is_fixed:
        return [_last_rows(change, size) for change in changes]
    return changes


def _fits(value: FactoredValue, rows: WeightRows, steps: int) -> bool:
    mapped = sum(part.right.shape[0] for part in value.parts if isinstance(part, LowRank))
    looked_up = sum(part.ids.shape[0] for part in value.parts if isinstance(part, Rows))
    return mapped <= steps * rows.mapped and looked_up <= steps * rows.looked_up


def _last_rows(change: Change, size: FactorSize) -> Change:
    """Drop the first rows of the factors, which are still the zeros that they started with."""
    if change.low_rank is not None:
        kept = slice(-size.steps * size.rows.mapped, None)
        low_rank = LowRank(change.low_rank.left[:, kept], change.low_rank.right[kept])
        change = change._replace(low_rank=low_rank)
    if change.rows is not None:
        kept = slice(-size.steps * size.rows.looked_up, None)
        rows = change.rows._replace(ids=change.rows.ids[kept], rows=change.rows.rows[kept])
        change = change._replace(rows=rows)
    return change
