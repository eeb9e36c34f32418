"""One step of Adam, AdamW or SGD on dense gradients, in place, on a CPU and with no graph.

Adam's rule in `updaters` makes ten tensors of a parameter's size in each step, and this makes one.
Unlike in `SgdStep`, each member of a stack may have its own numbers.
"""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from diffparams._loops.training.in_place import InPlaceStep
from diffparams._loops.training.records import InnerLoop, TrainState
from diffparams._model import binding, trees
from diffparams._model.model import Model, bases_of, spec_and_tensors, spec_of
from diffparams._ops.terms import Terms
from diffparams._torch import functorch
from diffparams._utils import call_context
from diffparams.updaters._adam import Adam, AdamW
from diffparams.updaters._base import Updater
from diffparams.updaters._hypers import Options, Scalar, is_on
from diffparams.updaters._rule import Coefficients, Rule, Slots
from diffparams.updaters._sgd import SGD

_RARE_OPTIONS = ("amsgrad", "dampening", "eps_root", "maximize")
"""The options that the formulas here leave out."""


def has_rule_in_place(inner_loop: InnerLoop, model: Model) -> bool:
    """Return whether no graph is kept, and `RuleStep` has the updater's formula."""
    rule = inner_loop.updater
    if type(rule) not in (Adam, AdamW, SGD) or is_on(inner_loop.proximal):
        return False
    if torch.is_grad_enabled() or not call_context.is_eager():
        return False
    options = cast(Rule, rule)._options()
    # A mapping is a module, and so is callable as a schedule is.
    if any(map(callable, options.values())):
        return False
    if any(is_on(options.get(name, 0)) for name in _RARE_OPTIONS):
        return False
    params = bases_of(model)[spec_of(model).params]
    # An accelerator reuses freed memory cheaply, and there the rule launches fewer kernels.
    return all(param.is_cpu and param.dtype in (torch.float32, torch.float64) for param in params)


class RuleStep(InPlaceStep):
    """The step for settings of which `has_rule_in_place` holds."""

    def _prepare(self, updater: Updater, state: TrainState) -> None:
        self._rule = cast(Rule, updater)
        params = dict(zip(self._names, state.params, strict=True))
        one_client = (state.updater_state, params)
        if self._vectorised:
            one_client = trees.map_tensors(lambda stack: stack[0], one_client)
        self._rule._checked_options(*one_client)

        if self._inputs.updater is not None:
            # The numbers of this copy are vectors over the members.
            self._rule = cast(Rule, binding.private_copy(*spec_and_tensors(self._inputs.updater)))
        self._options = self._rule._options_by_parameter(params, None)

    def _update(self, state: TrainState, addends: dict[int, Terms]) -> None:
        for index in addends:
            self._make_writable(state, index)
        params = {self._names[index]: state.params[index] for index in addends}
        slots = state.updater_state
        counts = {name: slots[name]["step"].add_(1) for name in params if "step" in slots[name]}
        coefs = self._rule._all_coefficients(counts, self._options, params)
        for (name, param), (term,) in zip(params.items(), addends.values(), strict=True):
            if isinstance(self._rule, SGD):
                _sgd(param, term.dense(), slots[name], self._options[name])
            else:
                _adam(param, term.dense(), slots[name], self._options[name], coefs[name])

    def _make_writable(self, state: TrainState, index: int) -> None:
        if self._is_writable[index]:
            return
        self._is_writable[index] = True
        state.params[index] = state.params[index].clone()
        self._written_storages.add(functorch.storage_id(state.params[index]))
        slots = state.updater_state[self._names[index]]
        slots.update({slot: value.clone() for slot, value in slots.items()})


def _sgd(param: Tensor, grad: Tensor, slots: Slots, options: Options) -> None:
    """Apply the formula of `SGD._step` to `param` and its momentum."""
    if not is_on(options.momentum):
        _decay(param, options)
        _add(param, -options.lr, grad)
        return
    velocity = slots["momentum_buffer"].mul_(_column(options.momentum, param)).add_(grad)
    if is_on(options.weight_decay):
        _add(velocity, options.weight_decay, param)
    if options.nesterov:
        _decay(param, options)
        _add(param, -options.lr, grad)
        _add(param, -options.lr * options.momentum, velocity)
    else:
        _add(param, -options.lr, velocity)


def _adam(param: Tensor, grad: Tensor, slots: Slots, options: Options, coefs: Coefficients) -> None:
    """Apply the formula of `Adam._step` to `param` and its moments."""
    # The copy serves as scratch space. The gradient itself may be that of another parameter too.
    grad = torch.empty_like(param).copy_(grad)
    if options.decoupled_weight_decay:
        _decay(param, options)
    elif is_on(options.weight_decay):
        _add(grad, options.weight_decay, param)
    mean = slots["exp_avg"].lerp_(grad, _column(1 - options.beta1, param))
    square = slots["exp_avg_sq"].lerp_(grad.square_(), _column(1 - options.beta2, param))
    lr, eps = coefs
    root = torch.sqrt(square, out=grad).add_(_column(eps, param))
    _add(param, -lr, torch.div(mean, root, out=grad))


def _decay(param: Tensor, options: Options) -> None:
    if is_on(options.weight_decay):
        param.mul_(_column(1 - options.lr * options.weight_decay, param))


def _add(target: Tensor, factor: Scalar, addend: Tensor) -> None:
    """Add `factor * addend` to `target`, in one pass over memory."""
    column = _column(factor, target)
    if isinstance(column, Tensor):
        target.addcmul_(addend, column)
    else:
        target.add_(addend, alpha=column)


def _column(number: Scalar, stack: Tensor) -> Scalar:
    """Let a vector with a number for each member broadcast against their stacked tensors."""
    if isinstance(number, Tensor) and number.ndim == 1:
        return number.view(-1, *[1] * (stack.ndim - 1))
    return number
