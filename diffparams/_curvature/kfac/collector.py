"""Gather each block's moments from a module's forward and backward passes."""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from diffparams._curvature.kfac import likelihoods
from diffparams._curvature.kfac.likelihoods import Likelihood
from diffparams._curvature.kfac.loss_scale import ArrivedGradients
from diffparams._curvature.layout import BlockLayout, BlockPartition
from diffparams._curvature.moments import Moments
from diffparams._curvature.observer import observe_uses
from diffparams._model.taps import calls, sites
from diffparams._model.taps.sites import Site
from diffparams._model.taps.taps import is_plain_training
from diffparams._model.use_log import UseLog
from diffparams._ops.uses import Use
from diffparams._torch import engine, functorch
from diffparams._utils.pytrees import PyTree

_SEED_STRIDE = 0x9E3779B1
"""Its multiples lie far apart in the 32 bits of a seed that the CPU's generator reads."""


@dataclasses.dataclass(eq=False)
class _ForwardPass:
    """An outermost call of the module, or of a part of it, with so many `loss_terms`."""

    loss_terms: int = 0


@dataclasses.dataclass(eq=False)
class _PendingUse:
    """A use that waits for its gradient. The graph holds it.

    Attributes:
        use: It is None once the graph has been freed.
        sampled_grad: The gradient of its output on sampled targets.
    """

    use: Use | None
    layout: BlockLayout
    forward_pass: _ForwardPass
    sampled_grad: Tensor | None = None


@dataclasses.dataclass(eq=False)
class BlockMoments:
    """What one block has received since the last step.

    Attributes:
        loss_terms: The number of terms in the losses of all the passes that have reached the block.
        forward_passes: Those passes, so that each is counted once.
        backward_pass_id: The id of the last backward pass that has reached the block.
    """

    moments: Moments
    loss_terms: int = 0
    forward_passes: weakref.WeakSet[_ForwardPass] = dataclasses.field(
        default_factory=weakref.WeakSet
    )
    backward_pass_id: int | None = None


class Collector:
    """Watches the calls of `root`, and adds to the moments as backward passes reach the uses.

    Args:
        parameters: The ones to follow, by name. More may be added to this dict later.
        likelihood: What targets are sampled from, or None for the empirical Fisher.
        max_size: A factor of a higher order is kept diagonal.
        rank: Sets this process's random numbers apart from those of the others in a group.

    Attributes:
        blocks: What each block has received since the last `clear`.
        arrived: The gradients that have reached the blocks' weights since then.
        seed: Where the sampled targets' random numbers go on.
        undo: The functions that stop the watching.
    """

    def __init__(
        self,
        root: nn.Module,
        parameters: dict[str, Tensor],
        *,
        likelihood: Likelihood | None,
        max_size: int,
        seed: int,
        rank: int,
    ) -> None:
        self.parameters = parameters
        self.likelihood = likelihood
        self.max_size = max_size
        self.seed = seed
        self.blocks: dict[BlockLayout, BlockMoments] = {}
        self.arrived = ArrivedGradients()
        self._root = root
        self._rank = rank
        self._partition = BlockPartition()
        self._thread = threading.local()
        self._last_pass: _ForwardPass | None = None
        self.undo = [
            calls.intercept(module, self._around_call)
            for module in root.modules()
            if next(module.parameters(), None) is not None
        ]

    @property
    def has_seen_a_call(self) -> bool:
        """Whether the module, or a part of it, has ever been called with a graph."""
        return self._last_pass is not None

    @property
    def last_loss_terms(self) -> int:
        """How many terms the loss of the latest call has, or 1 if there was none."""
        if self._last_pass is None:
            return 1
        return self._last_pass.loss_terms

    def clear(self) -> None:
        """Forget what has come in since the last step."""
        self.blocks = {}
        self.arrived.clear()

    def restart(self, layouts: Iterable[BlockLayout]) -> None:
        """Clear, and go on with these blocks."""
        self._partition = BlockPartition(layouts)
        self.clear()

    def _around_call(
        self,
        call: Callable[[], PyTree],
        module: nn.Module,
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
    ) -> PyTree:
        if getattr(self._thread, "is_in_call", False) or not is_plain_training():
            return call()

        # A checkpointed block runs again during the backward pass, as a part of the last call.
        is_recomputed = engine.running_node() is not None
        forward_pass = _ForwardPass()
        if is_recomputed and self._last_pass is not None:
            forward_pass = self._last_pass
        is_sampling = self.likelihood is not None and module is self._root and not is_recomputed
        log = UseLog()
        logged: list[_PendingUse] = []

        def on_use(use: Use, layout: BlockLayout, result: Tensor) -> None:
            if not _is_trained(use, result):
                return
            if is_sampling:
                logged.append(self._await_gradient(use, layout, result, forward_pass))
                log.add(use, result)
            elif self.likelihood is None:
                self._await_gradient(use, layout, result, forward_pass)

        self._thread.is_in_call = True
        try:
            with observe_uses(self.parameters, on_use):
                output = call()
        finally:
            self._thread.is_in_call = False
        if forward_pass is not self._last_pass:
            forward_pass.loss_terms = likelihoods.count_loss_terms(output, (args, kwargs))
            self._last_pass = forward_pass
        if logged:
            self._sample_gradients(output, log, logged)
        return output

    def _await_gradient(
        self, use: Use, layout: BlockLayout, result: Tensor, forward_pass: _ForwardPass
    ) -> _PendingUse:
        without_graph = use._replace(input=use.input.detach(), bias=None, addend=None)
        pending = _PendingUse(use=without_graph, layout=layout, forward_pass=forward_pass)
        Site(result).listen(result, functools.partial(self._receive, pending))
        return pending

    def _sample_gradients(self, output: PyTree, log: UseLog, logged: list[_PendingUse]) -> None:
        """Run one more backward pass, from sampled targets to the uses' outputs only."""
        assert self.likelihood is not None
        self.seed += 1
        seed = self.seed + self._rank * _SEED_STRIDE
        loss = likelihoods.sampled_loss(self.likelihood, output, seed)
        with sites.unheard(loss), engine.without_autocast():
            grads = torch.autograd.grad(loss, log.edges(), retain_graph=True, allow_unused=True)
        for pending, (_, grad) in zip(logged, log.with_grads(grads), strict=True):
            pending.sampled_grad = grad

    def _receive(self, pending: _PendingUse, result_grad: Tensor) -> None:
        """Add a use to its block, when the user's backward pass reaches it."""
        use = pending.use
        if use is None or functorch.transforms_active():
            return
        grad = pending.sampled_grad
        if self.likelihood is None:
            grad = use.output_grad(result_grad)
        weight = self.parameters[pending.layout.weight]
        if grad is None or not _will_get_gradient(weight):
            return
        layout = self._partition.block_for(pending.layout)
        if layout is None:
            return

        block = self._moments_of(layout, weight)
        with torch.no_grad(), engine.without_autocast():
            block.moments.add(use.op, use.input, grad, adds_bias=pending.layout == layout)
        if pending.forward_pass not in block.forward_passes:
            block.forward_passes.add(pending.forward_pass)
            block.loss_terms += max(1, pending.forward_pass.loss_terms)
        if self.likelihood is None:
            self.arrived.follow(weight)
        if not engine.graph_is_retained():
            pending.use = None
            pending.sampled_grad = None

    def _moments_of(self, layout: BlockLayout, weight: Tensor) -> BlockMoments:
        pass_id = engine.backward_pass_id()
        block = self.blocks.get(layout)
        # `module.zero_grad()` discards a batch without telling the optimiser.
        if block is None or (weight.grad is None and block.backward_pass_id != pass_id):
            block = BlockMoments(Moments(layout, weight.shape, self.max_size))
            self.blocks[layout] = block
        block.backward_pass_id = pass_id
        return block


def _is_trained(use: Use, result: Tensor) -> bool:
    if not use.weight.requires_grad or not is_plain_training():
        return False
    return result.is_floating_point() and result.numel() > 0


def _will_get_gradient(weight: Tensor) -> bool:
    """Return False in a backward pass by the inputs only, as for a penalty or an attack."""
    return weight.requires_grad and engine.will_run(get_gradient_edge(weight).node)
