"""Each use of a weight in one client's pass, with the gradient of its output."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from diffparams._curvature.layout import BlockLayout
from diffparams._curvature.observer import observe_uses
from diffparams._model import trees
from diffparams._model.gradient import Loss
from diffparams._model.use_log import UseLog
from diffparams._ops import in_recorded_block
from diffparams._ops.uses import Convolution, Op, Use
from diffparams._torch import functorch
from diffparams._utils.pytrees import PyTree


class BlockUse(NamedTuple):
    """What one use adds to the moments of its block.

    Attributes:
        grad: The gradient of the use's output.
        mask: Which rows of a linear map or a lookup count, if not all do.
    """

    layout: BlockLayout
    op: Op
    input: Tensor
    grad: Tensor
    mask: Tensor | None


class UseProbe:
    """The `Probe` that watches the ops that the loss calls, as `KFAC` does, before any rewrite.

    Differentiate its method `loss` in place of the user's.

    Args:
        names: The names of the parameters.
        token_mask: Which tokens of the client's batch are not padding.
    """

    covers_params = False

    def __init__(self, loss: Loss, names: Sequence[str], token_mask: Tensor | None) -> None:
        # The inspection looks for this name, so that it tries the user's loss and not our wrapper.
        self.untapped = loss
        self._names = names
        self._token_mask = token_mask

    def watch(self, params: list[Tensor]) -> contextlib.AbstractContextManager[object]:
        """Take note of the variables. The mode is entered by `loss`, inside the rewrites."""
        self._params = dict(zip(self._names, params, strict=True))
        return contextlib.nullcontext()

    def loss(self, net: nn.Module, *args: PyTree) -> PyTree:
        """Run the user's loss, and log its uses."""
        log = UseLog()
        layouts: list[BlockLayout] = []
        level = functorch.innermost_level()

        def on_use(use: Use, layout: BlockLayout, result: Tensor) -> None:
            is_differentiated = result.requires_grad and functorch.innermost_level() == level
            if not is_differentiated or result.numel() == 0:
                return
            if in_recorded_block():
                # A checkpointed block keeps its graph if a tensor in it has a hook.
                result.register_hook(lambda _: None)
            log.add(use._replace(input=use.input.detach()), result)
            layouts.append(layout)

        with observe_uses(self._params, on_use):
            output = trees.isolated(self.untapped)(net, *args)
        self._log = log
        self._layouts = layouts
        return output

    def targets(self) -> list[GradientEdge]:
        """Return the edges at which the gradients of the uses' outputs arrive."""
        return self._log.edges()

    def read(self, grads: Sequence[Tensor | None]) -> list[BlockUse]:
        """Return the uses that have a gradient, in the order of the backward pass."""
        uses = []
        for layout, (use, grad) in zip(self._layouts, self._log.with_grads(grads), strict=True):
            if grad is None:
                continue
            mask = None
            if self._token_mask is not None and not isinstance(use.op, Convolution):
                mask = _row_mask(self._token_mask, grad)
            uses.append(BlockUse(layout=layout, op=use.op, input=use.input, grad=grad, mask=mask))
        # These hold the pass's graph.
        del self._log, self._params
        return uses[::-1]


def _row_mask(token_mask: Tensor, grad: Tensor) -> Tensor | None:
    """Return the mask in the order of a use's rows, or None if those are not the tokens."""
    row_shape = grad.shape[:-1]
    if row_shape.numel() != token_mask.numel():
        return None
    batch_first = token_mask.flatten()
    if token_mask.ndim != 2 or 1 in token_mask.shape:
        return batch_first

    # Attention puts time first.
    time_first = token_mask.T.flatten()
    fits_batch_first = row_shape == token_mask.shape
    fits_time_first = row_shape == token_mask.T.shape
    if fits_batch_first and not fits_time_first:
        return batch_first
    if fits_time_first and not fits_batch_first:
        return time_first

    # The shapes cannot tell, but padding has no gradient.
    has_grad = grad.reshape(len(batch_first), -1).ne(0).any(1)
    is_time_first = (has_grad & ~batch_first).any() & ~(has_grad & ~time_first).any()
    return torch.where(is_time_first, time_first, batch_first)
