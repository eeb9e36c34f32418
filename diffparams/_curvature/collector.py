"""Gather each block's moments from a module's forward and backward passes."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from diffparams._curvature import blocks, likelihoods
from diffparams._curvature.blocks import Layout
from diffparams._curvature.moments import Moments
from diffparams._curvature.observer import Observer
from diffparams._model.taps import calls, sites
from diffparams._model.taps.sites import Site
from diffparams._model.taps.taps import is_plain_training
from diffparams._ops.uses import Use
from diffparams._torch import engine, functorch

_APART = 0x9E3779B1
"""Its multiples lie far apart in the 32 bits of a seed that the CPU's generator reads."""


@dataclasses.dataclass(eq=False)
class _Pass:
    """An outermost call of the module, or of a part of it."""

    terms: int = 0
    counted: dict[Layout, object] = dataclasses.field(default_factory=dict)
    """For each block, the token of the moments that have counted these terms."""


@dataclasses.dataclass(eq=False)
class _Seen:
    """A use that waits for its gradient. The graph holds it."""

    op: Any
    layout: Layout
    input: Tensor | None
    flipped: bool
    during: _Pass
    sampled: Tensor | None = None


class Collector:
    """Watches `root`, and fills `moments` as backward passes reach the weights' uses.

    Attributes:
        parameters: The ones to follow, by name.
        layouts: The blocks so far. They never overlap: the first use to get a gradient decides.
        moments: For each block, what has come in since the last `clear`.
        seed: Where the sampled targets' random numbers go on.
        stream: Sets this rank's random numbers apart from the other ranks'.
    """

    def __init__(
        self, root: nn.Module, likelihood: likelihoods.Likelihood | None, largest: int
    ) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.layouts: dict[str, list[Layout]] = {}
        self.moments: dict[Layout, Moments] = {}
        self.seed = self.stream = 0
        self._root, self._likelihood, self._largest = root, likelihood, largest
        self._arrivals: dict[Layout, int] = {}
        self._thread = threading.local()
        self._last: _Pass | None = None
        owners = (
            module for module in root.modules() if next(module.parameters(), None) is not None
        )
        self.undo = [calls.intercept(module, self._around) for module in owners]

    def clear(self) -> None:
        self.moments = {}

    def last_terms(self) -> int:
        """How many terms the loss of the latest call has; 1 if none was seen."""
        return 1 if self._last is None else self._last.terms

    def adopt(self, layouts: Iterable[Layout]) -> None:
        """Go on with these blocks."""
        self.layouts = {}
        for layout in layouts:
            self.layouts.setdefault(layout.weight, []).append(layout)
        self.clear()

    def _around(self, call: Callable[[], Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if getattr(self._thread, "inside", False) or not is_plain_training():
            return call()
        replayed = engine.running_node() is not None
        during = self._last if replayed and self._last else _Pass()
        sampling = self._likelihood is not None and module is self._root and not replayed
        found: list[tuple[_Seen, Site, list[Any]]] = []

        def used(use: Use, layout: Layout, output: Tensor, flipped: bool) -> None:
            usable = use.weight.requires_grad and output.is_floating_point() and output.numel()
            if usable and is_plain_training() and (sampling or self._likelihood is None):
                seen, site = (
                    _Seen(use.op, layout, use.input.detach(), flipped, during),
                    Site(output),
                )
                site.listen(output, lambda grad: self._receive(seen, grad))
                if sampling:
                    found.append((seen, site, site.edges(output)))

        self._thread.inside = True
        try:
            with Observer(self.parameters, used):
                output = call()
        finally:
            self._thread.inside = False
        if during is not self._last:
            during.terms, self._last = likelihoods.count_terms(output, (args, kwargs)), during
        if found:
            self._sample(output, found)
        return output

    def _sample(self, output: Any, found: list[tuple[_Seen, Site, list[Any]]]) -> None:
        """One more backward pass, from sampled targets to the uses' outputs alone."""
        assert self._likelihood is not None
        self.seed += 1
        loss = likelihoods.sampled_loss(self._likelihood, output, self.seed + self.stream * _APART)
        edges = [edge for _, _, own in found for edge in own]
        with sites.unheard(loss), engine.without_autocast():
            grads = iter(torch.autograd.grad(loss, edges, retain_graph=True, allow_unused=True))
        for seen, site, own in found:
            seen.sampled = site.gradient([next(grads) for _ in own])

    def _receive(self, seen: _Seen, grad: Tensor) -> None:
        weight = self.parameters[seen.layout.weight]
        given = grad if self._likelihood is None else seen.sampled
        if seen.input is None or given is None or functorch.transforms_active():
            return
        # A gradient by the inputs alone, as for a penalty or an attack, is not the loss's.
        if not (weight.requires_grad and engine.will_run(get_gradient_edge(weight).node)):
            return
        if (layout := blocks.block_for(self.layouts, seen.layout)) is None:
            return
        moments = self._moments_for(layout, weight)
        with torch.no_grad(), engine.without_autocast():
            rows = given.mT if seen.flipped else given
            moments.add(seen.op, seen.input, rows, biased=seen.layout == layout)
        if seen.during.counted.get(layout) is not moments.token:
            seen.during.counted[layout] = moments.token
            moments.terms += seen.during.terms or 1
        if not engine.graph_is_retained():
            seen.input = seen.sampled = None

    def _moments_for(self, layout: Layout, weight: Tensor) -> Moments:
        arrival = engine.backward_pass_id()
        # `module.zero_grad()` discards a batch without telling the optimiser.
        discarded = weight.grad is None and self._arrivals.get(layout) != arrival
        if discarded or layout not in self.moments:
            shape = layout.shape(weight.shape)
            self.moments[layout] = Moments(shape, layout.bias is not None, self._largest)
        self._arrivals[layout] = arrival
        return self.moments[layout]
