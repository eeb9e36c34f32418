"""One step of Adam or AdamW where no graph is kept, in place.

The rule in `updaters` makes ten tensors of a parameter's size in each step, and this makes one.
"""

from __future__ import annotations

from typing import TypeVar, cast

import torch
from torch import Tensor

from diffparams._loops.training.in_place import InPlaceStep
from diffparams._loops.training.records import InnerLoop, TrainState
from diffparams._model import binding, trees
from diffparams._model.model import spec_and_tensors
from diffparams._ops.terms import Terms
from diffparams._torch import functorch
from diffparams._utils import call_context
from diffparams.updaters._adam import Adam, AdamW
from diffparams.updaters._base import Updater
from diffparams.updaters._hypers import Options, is_on
from diffparams.updaters._rule import Coefficients, Slots

Number = TypeVar("Number", float, Tensor)


def is_plain_adam(inner_loop: InnerLoop, state: TrainState) -> bool:
    """Return whether no graph is kept, and the updater is Adam with only its usual numbers."""
    adam = inner_loop.updater
    if type(adam) not in (Adam, AdamW) or torch.is_grad_enabled() or not call_context.is_eager():
        return False
    # A mapping is a module, and so is callable as a schedule is.
    if any(map(callable, cast(Adam, adam)._options().values())):
        return False
    if adam.amsgrad or adam.maximize or is_on(adam.eps_root) or is_on(inner_loop.proximal):
        return False
    return all(param.dtype in (torch.float32, torch.float64) for param in state.params)


class AdamStep(InPlaceStep):
    """The step for settings of which `is_plain_adam` holds. Members may differ in numbers."""

    def _prepare(self, updater: Updater, state: TrainState) -> None:
        self._adam = cast(Adam, updater)
        params = dict(zip(self._names, state.params, strict=True))
        one_client = (state.updater_state, params)
        if self._vectorised:
            one_client = trees.map_tensors(lambda stack: stack[0], one_client)
        self._adam._checked_options(*one_client)

        if self._inputs.updater is not None:
            # The numbers of this copy are vectors over the members.
            self._adam = cast(Adam, binding.private_copy(*spec_and_tensors(self._inputs.updater)))
        self._options = self._adam._options_by_parameter(params, None)

    def _update(self, state: TrainState, addends: dict[int, Terms]) -> None:
        params = dict(zip(self._names, state.params, strict=True))
        names = [self._names[index] for index in addends]
        counts = {name: state.updater_state[name]["step"] + 1 for name in names}
        coefs = self._adam._all_coefficients(counts, self._options, params)
        for name, (index, (grad,)) in zip(names, addends.items(), strict=True):
            slots = state.updater_state[name]
            if not self._is_writable[index]:
                self._is_writable[index] = True
                state.params[index] = state.params[index].clone()
                self._written_storages.add(functorch.storage_id(state.params[index]))
                slots.update({slot: value.clone() for slot, value in slots.items()})
            slots["step"] = counts[name]
            param = state.params[index]
            # The gradient itself may be that of another parameter too.
            own_grad = torch.empty_like(param).copy_(grad.dense())
            _step(param, own_grad, slots, self._options[name], coefs[name])


def _step(param: Tensor, grad: Tensor, slots: Slots, options: Options, coefs: Coefficients) -> None:
    """Apply the formula of `Adam._step` to `param` and its moments, and overwrite `grad`."""

    def column(number: Number) -> Number:
        """Let a vector with a number for each member broadcast against the members' weights."""
        if isinstance(number, Tensor) and number.ndim == 1:
            return number.view(-1, *[1] * (param.ndim - 1))
        return number

    if is_on(options.weight_decay):
        if options.decoupled_weight_decay:
            param.mul_(column(1 - options.lr * options.weight_decay))
        else:
            grad.add_(column(options.weight_decay) * param)
    mean = slots["exp_avg"].lerp_(grad, column(1 - options.beta1))
    square = slots["exp_avg_sq"].lerp_(grad.square_(), column(1 - options.beta2))
    lr, eps = coefs
    root = torch.sqrt(square, out=grad).add_(column(eps))
    param.addcmul_(torch.div(mean, root, out=grad), column(-lr))
