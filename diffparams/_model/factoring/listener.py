"""The gradients by weights that are themselves kept as a base plus factors."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from diffparams._model.factoring.probe import TermProbe
from diffparams._model.use_log import UseLog
from diffparams._ops.factored import Change
from diffparams._ops.terms import Dense, Term
from diffparams._ops.uses import Lookup, Use
from diffparams._torch import engine


class FactorListener(TermProbe):
    """The `Probe` for a Model with changes. Its factored weights report their uses to it.

    It needs no function mode, so the ops on other tensors cost nothing more.

    Args:
        changes: Those of the trainable parameters, by their slots.
        first_order: Whether the terms are constants.
    """

    def __init__(self, changes: Mapping[int, Change], *, first_order: bool) -> None:
        self.slots: Collection[int] = changes.keys()
        self._changes = changes
        self._first_order = first_order

    def watch(self, params: list[Tensor]) -> contextlib.AbstractContextManager[object]:
        """Start afresh."""
        self._log = UseLog()
        self._formed: dict[int, GradientEdge] = {}
        return contextlib.nullcontext()

    def add_use(self, use: Use, output: Tensor) -> None:
        """Log a linear map or a lookup."""
        input = use.input
        change = self._changes[use.slot]
        earlier_rows = change.rows if isinstance(use.op, Lookup) else change.low_rank
        if earlier_rows is None and _may_be_the_users(input):
            # It becomes a part of a result, and is otherwise copied when it joins earlier rows.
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


def _may_be_the_users(tensor: Tensor) -> bool:
    """Return whether `tensor` may share its memory with the data or a parameter."""
    owner = engine.view_base(tensor)
    return (tensor if owner is None else owner).grad_fn is None
