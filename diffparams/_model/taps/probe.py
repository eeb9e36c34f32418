"""The records of `taps=`, taken in the backward pass that gives the parameters' gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from diffparams._model import trees
from diffparams._model.gradient import Differentiated, Loss
from diffparams._model.taps.names import Names
from diffparams._model.taps.records import Call, copy_leaves, copy_tree, grad_tree
from diffparams._model.taps.sites import Site
from diffparams._model.taps.watcher import CallArguments, Watcher
from diffparams._torch import engine, functorch, mode_stack
from diffparams._utils import pytrees
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import PyTree

Records = dict[str, list[Call]]


def tapped(loss: Loss, names: tuple[str, ...]) -> tuple[Loss, list[TapProbe]]:
    """Return the loss and the probes with which `differentiate` also records `names`."""
    if not names:
        return loss, []
    probe = TapProbe(loss, names)
    return probe.loss, [probe]


def records(result: Differentiated) -> Records:
    """Return the records from the gradient of a loss that was `tapped`."""
    if not result.probed:
        return {}
    return result.probed[0]


class _TappedTensor(NamedTuple):
    """A tensor of a recorded value, and where its gradient arrives."""

    position: int
    """Its place among the leaves of the value."""
    copy: Tensor
    site: Site
    edges: list[GradientEdge]


class _PendingCall(NamedTuple):
    """A recorded call that still lacks its gradient."""

    name: str
    arguments: CallArguments
    leaves: list[object]
    spec: pytrees.PyTreeSpec
    tensors: list[_TappedTensor]


class TapProbe:
    """The `Probe` that watches the private copy on which `loss` runs."""

    covers_params = False
    watcher: _CallCollector

    def __init__(self, loss: Loss, names: tuple[str, ...]) -> None:
        self.untapped = loss
        self._names = names

    def watch(self, params: list[Tensor]) -> contextlib.AbstractContextManager[object]:
        self._start = engine.next_node_number()
        # A zero that is a variable on the parameters' level, whichever transform that is.
        self._zero = params[0].flatten()[:0].sum().real
        return contextlib.nullcontext()

    def loss(self, net: nn.Module, *rest: PyTree) -> PyTree:
        self.watcher = _CallCollector(net, self._names, self._zero, self._start)
        with self.watcher.recording_uses():
            return trees.isolated(self.untapped)(net, *rest)

    def targets(self) -> list[GradientEdge]:
        # The list is copied because a checkpoint may still replay calls, which must add no records.
        self._pending = list(self.watcher.pending)
        for name in self._names:
            self.watcher.check(name)
        edges = []
        for call in self._pending:
            for tensor in call.tensors:
                edges += tensor.edges
        return edges

    def read(self, grads: Sequence[Tensor | None]) -> Records:
        records: Records = {name: [] for name in self._names}
        remaining = iter(grads)
        for call in self._pending:
            leaf_grads: list[Tensor | None] = [None] * len(call.leaves)
            for tensor in call.tensors:
                grad = tensor.site.gradient([next(remaining) for _ in tensor.edges])
                if grad is None:
                    leaf_grads[tensor.position] = torch.zeros_like(tensor.copy)
                else:
                    leaf_grads[tensor.position] = grad.clone()
            record = Call(
                inputs=call.arguments.args,
                value=call.spec.unflatten(call.leaves),
                grad=grad_tree(call.spec, call.leaves, leaf_grads),
                kwargs=call.arguments.kwargs,
            )
            records[call.name].append(record)
        return records


class _CallCollector(Watcher):
    """Collects the calls of one forward pass, whose first autograd node has the number `start`."""

    def __init__(self, net: nn.Module, names: tuple[str, ...], zero: Tensor, start: int) -> None:
        super().__init__(net, Names(net, names))
        self._zero = zero
        self._start = start
        self._levels = functorch.transforms()
        self.pending: list[_PendingCall] = []

    def is_recording(self) -> bool:
        if torch.is_grad_enabled() and functorch.transforms() != self._levels:
            raise RuntimeError(
                "A tensor named in taps is computed under a torch.func transform inside the loss, "
                "and cannot be taken out of it. Tap the transform's result instead."
            )
        return torch.is_grad_enabled()

    def copy_arguments(self, arguments: CallArguments) -> CallArguments:
        return copy_tree(arguments, torch.clone)

    def _is_inside(self, tensor: Tensor) -> bool:
        """Return whether the tensor has a node that was made by this very loss."""
        # A `FactorRecorder` would take a look at the graph for one of the loss's own.
        with mode_stack.unseen():
            return tensor.grad_fn is not None and engine.node_number(tensor.grad_fn) >= self._start

    def variable(self, tensor: Tensor) -> Tensor:
        if self._is_inside(tensor):
            return tensor
        return tensor + self._zero.to(tensor)

    def prepare_record(
        self, name: str, arguments: CallArguments, value: PyTree
    ) -> Callable[[], None]:
        leaves, spec = pytrees.flatten(value)
        copies = copy_leaves(leaves, torch.clone)
        tensors = []
        for position, (leaf, copy) in enumerate(zip(leaves, copies, strict=True)):
            if isinstance(copy, Tensor) and is_differentiable(leaf) and self._is_inside(leaf):
                with mode_stack.unseen():
                    site = Site(leaf)
                    edges = site.edges(leaf)
                tensors.append(_TappedTensor(position=position, copy=copy, site=site, edges=edges))
        call = _PendingCall(
            name=name, arguments=arguments, leaves=copies, spec=spec, tensors=tensors
        )
        return lambda: self.pending.append(call)
