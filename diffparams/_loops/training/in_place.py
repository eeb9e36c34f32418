"""One step of SGD where no graph is kept, which adds the gradient's terms to the weights in place.

A factored term goes into its weight by one matrix product, so that gradient is never formed.
"""

from __future__ import annotations

import torch

from diffparams._loops.training.records import InnerLoop
from diffparams._utils import scope
from diffparams.updaters._hypers import is_on
from diffparams.updaters._sgd import SGD


def can_step_in_place(inner_loop: InnerLoop) -> bool:
    """Return whether no graph is kept, and the updater is SGD with at most a momentum."""
    sgd = inner_loop.updater
    if type(sgd) is not SGD or torch.is_grad_enabled() or not scope.is_eager():
        return False
    if not all(type(option) in (bool, float) for option in sgd._options().values()):
        return False
    has_extras = sgd.dampening or sgd.maximize or sgd.weight_decay or sgd.nesterov
    return not (has_extras or is_on(inner_loop.proximal))


def can_use_factors(inner_loop: InnerLoop) -> bool:
    """Return whether the steps need no tensor of a weight's size but the weight itself."""
    return can_step_in_place(inner_loop) and not inner_loop.updater.momentum
