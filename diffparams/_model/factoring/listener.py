"""The gradients by weights that are themselves kept as a base plus factors."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from diffparams._model.factoring.probe import TermProbe
from diffparams._model.use_log import UseLog
from diffparams._ops.terms import Dense, Term
from diffparams._ops.uses import Use
from diffparams._torch import engine


class FactorListener(TermProbe):
    """The `Probe` for a Model with changes. Its factored weights report their uses to it.

    It needs no function mode, so the ops on other tensors cost nothing more.

    Args:
        slots: The trainable parameters that have a change.
        first_order: Whether the terms are constants.
    """

    def __init__(self, slots: Collection[int], *, first_order: bool) -> None:
        self.slots = slots
        self._first_order = first_order

    def watch(self, params: list[Tensor]) -> contextlib.AbstractContextManager[object]:
        """Start afresh."""
        self._log = UseLog()
        self._formed: dict[int, GradientEdge] = {}
        return contextlib.nullcontext()

    def add_use(self, use: Use, output: Tensor) -> None:
        """Log a linear map or a lookup."""
        input = use.input
        owner = engine.view_base(input)
        if (input if owner is None else owner).grad_fn is None:
            # It may be the user's data or a parameter, and will become a part of a result.
            input = input.clone()
        if self._first_order:
            input = input.detach()
        self._log.add(use._replace(input=input), output)

    def add_formed(self, slot: int, weight: Tensor) -> None:
        """Log the formed weight, whose gradient is a dense term."""
        self._formed[slot] = get_gradient_edge(weight)

    def targets(self) -> list[GradientEdge]:
        """Return the edges of the formed weights, and then those of the uses' outputs."""
        return [*self._formed.values(), *self._log.edges()]

    def read(self, grads: Sequence[Tensor | None]) -> list[list[Term]]:
        """Return each parameter's terms, from the gradients by `targets()`."""
        addends = super().read(grads[len(self._formed) :])
        for slot, grad in zip(self._formed, grads, strict=False):
            if grad is not None:
                addends[slot].append(Dense(grad))
        return addends
