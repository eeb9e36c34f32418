"""Pair each use of a weight in a forward pass with the gradient of its output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge

from diffparams._model.taps.sites import Site
from diffparams._ops.uses import Use


class _LoggedUse(NamedTuple):
    use: Use
    site: Site
    edges: list[GradientEdge]


class UseLog:
    """The uses of one forward pass, and where in the graph their gradients arrive."""

    def __init__(self) -> None:
        self._entries: list[_LoggedUse] = []

    def add(self, use: Use, result: Tensor) -> None:
        """Log a use and the `result` of its call, which may later be written to in place."""
        site = Site(result)
        self._entries.append(_LoggedUse(use=use, site=site, edges=site.edges(result)))

    def edges(self) -> list[GradientEdge]:
        """Return what a backward pass must differentiate by."""
        return [edge for entry in self._entries for edge in entry.edges]

    def with_grads(self, grads: Sequence[Tensor | None]) -> list[tuple[Use, Tensor | None]]:
        """Return each use with the gradient of its output, given the gradients by `edges()`.

        The gradient is None for a use on which the loss does not depend.
        """
        remaining = iter(grads)
        pairs = []
        for entry in self._entries:
            grad = entry.site.gradient([next(remaining) for _ in entry.edges])
            if grad is not None:
                grad = entry.use.output_grad(grad)
            pairs.append((entry.use, grad))
        return pairs
