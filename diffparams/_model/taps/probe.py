"""The records of `taps=`, taken in the backward pass that gives the parameters' gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffparams._model import trees
from diffparams._model.gradient import Differentiated, Loss
from diffparams._model.taps.names import Names
from diffparams._model.taps.records import Call, copied, copies, grad_tree
from diffparams._model.taps.sites import Site
from diffparams._model.taps.watcher import Arguments, Watcher
from diffparams._torch import engine, functorch
from diffparams._utils import pytrees
from diffparams._utils.numerics import is_differentiable

Records = dict[str, list[Call]]


def tapped(loss: Loss, names: tuple[str, ...]) -> tuple[Loss, list[TapProbe]]:
    """The loss and the probes to `differentiate` with, for the records of `names`."""
    if not names:
        return loss, []
    probe = TapProbe(loss, names)
    return probe.loss, [probe]


def records(found: Differentiated) -> Records:
    """The records of a gradient that was `tapped`."""
    return found.probed[0] if found.probed else {}


class _Pending(NamedTuple):
    name: str
    arguments: Arguments
    leaves: list[Any]
    spec: pytrees.PyTreeSpec
    sites: list[tuple[Site, list[Any]] | None]
    """For each leaf that has a gradient, its site and the site's edges."""


class TapProbe:
    """The `Probe` that watches the private copy on which `loss` runs."""

    covers_params = False
    watcher: _Collector

    def __init__(self, loss: Loss, names: tuple[str, ...]) -> None:
        self.untapped, self._names = loss, names

    def watch(self, params: list[Tensor]) -> contextlib.AbstractContextManager[Any]:
        self._start = engine.next_node_number()
        # A zero that is a variable on the parameters' level, whichever transform that is.
        self._zero = params[0].flatten()[:0].sum().real
        return contextlib.nullcontext()

    def loss(self, net: nn.Module, *rest: Any) -> Any:
        self.watcher = _Collector(net, self._names, self._zero, self._start)
        with self.watcher.reading():
            return trees.isolated(self.untapped)(net, *rest)

    def targets(self) -> list[Any]:
        watcher = self.watcher
        # A checkpoint may still replay calls, which must not add records.
        self._pending = list(watcher.pending)
        for name in self._names:
            watcher.check(name)
        return [edge for p in self._pending for site in p.sites if site for edge in site[1]]

    def read(self, grads: Sequence[Tensor | None]) -> Records:
        records: Records = {name: [] for name in self._names}
        rest = iter(grads)
        for name, (inputs, kwargs), leaves, spec, sites in self._pending:
            own: list[Tensor | None] = []
            for leaf, found in zip(leaves, sites, strict=True):
                grad = found and found[0].gradient([next(rest) for _ in found[1]])
                own.append(found and (torch.zeros_like(leaf) if grad is None else grad.clone()))
            records[name].append(
                Call(inputs, spec.unflatten(leaves), grad_tree(spec, leaves, own), kwargs)
            )
        return records


class _Collector(Watcher):
    def __init__(self, net: nn.Module, names: tuple[str, ...], zero: Tensor, start: int) -> None:
        super().__init__(net, Names(net, names))
        self._zero, self._start = zero, start
        self._levels = functorch.transforms()
        self.pending: list[_Pending] = []

    def is_recording(self) -> bool:
        if torch.is_grad_enabled() and functorch.transforms() != self._levels:
            raise RuntimeError(
                "A tensor named in taps is computed under a torch.func transform inside the loss, "
                "and cannot be taken out of it. Tap the transform's result instead."
            )
        return torch.is_grad_enabled()

    def copy_arguments(self, arguments: Arguments) -> Arguments:
        return copied(arguments, torch.clone)

    def _is_inside(self, tensor: Tensor) -> bool:
        """Whether the tensor has a node that was made by this very loss."""
        return tensor.grad_fn is not None and engine.node_number(tensor.grad_fn) >= self._start

    def variable(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_inside(tensor) else tensor + self._zero.to(tensor)

    def begin(self, name: str, arguments: Arguments, value: Any) -> Callable[[], None]:
        leaves, spec = pytrees.flatten(value)
        sites = [Site(t) if is_differentiable(t) and self._is_inside(t) else None for t in leaves]
        pairs = [site and (site, site.edges(t)) for site, t in zip(sites, leaves, strict=True)]
        pending = _Pending(name, arguments, copies(leaves, torch.clone), spec, pairs)  # type: ignore[arg-type]
        return lambda: self.pending.append(pending)
