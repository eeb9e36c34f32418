"""Each use of a weight in one client's pass, with the gradient by its output."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffparams._curvature.blocks import Layout
from diffparams._curvature.observer import Observer
from diffparams._model import trees
from diffparams._model.gradient import Loss
from diffparams._model.taps.sites import Site
from diffparams._ops import is_taping
from diffparams._ops.uses import Convolution, Linear, Lookup, Use
from diffparams._torch import functorch


class Seen(NamedTuple):
    """A use in its standard form. `real` says which rows of a linear map or a lookup count."""

    layout: Layout
    op: Linear | Convolution | Lookup
    input: Tensor
    grad: Tensor
    real: Tensor | None


class UseProbe:
    """The `Probe` that watches the loss's own ops, as `KFAC` does, whichever rewrites follow.

    Args:
        names: Those of the parameters.
        mask: Which tokens of the client's batch are real.
    """

    covers_params = False

    def __init__(self, loss: Loss, names: Sequence[str], mask: Tensor | None) -> None:
        self.untapped, self._names, self._mask = loss, names, mask

    def watch(self, params: list[Tensor]) -> contextlib.AbstractContextManager[Any]:
        self._params = dict(zip(self._names, params, strict=True))
        return contextlib.nullcontext()

    def loss(self, net: nn.Module, *rest: Any) -> Any:
        found: list[tuple[Use, Layout, bool, Site, list[Any]]] = []
        level = functorch.innermost_level()

        def used(use: Use, layout: Layout, output: Tensor, flipped: bool) -> None:
            if output.requires_grad and output.numel() and functorch.innermost_level() == level:
                if is_taping():
                    # A checkpointed block keeps its graph if a tensor in it has a hook.
                    output.register_hook(lambda _: None)
                site, own = Site(output), use._replace(input=use.input.detach())
                found.append((own, layout, flipped, site, site.edges(output)))

        with Observer(self._params, used):
            out = trees.isolated(self.untapped)(net, *rest)
        self._found = found
        return out

    def targets(self) -> list[Any]:
        return [edge for *_, edges in self._found for edge in edges]

    def read(self, grads: Sequence[Tensor | None]) -> list[Seen]:
        """In the order of the backward pass."""
        rest, seen = iter(grads), []
        for (op, _, input, *_), layout, flipped, site, edges in self._found:
            if (grad := site.gradient([next(rest) for _ in edges])) is None:
                continue
            grad, real = grad.mT if flipped and grad.ndim > 1 else grad, None
            if isinstance(op, Convolution):
                grad = grad if grad.ndim == input.ndim else grad[None]
            elif self._mask is not None:
                real = _real_rows(self._mask, grad)
            seen.append(Seen(layout, op, input, grad, real))
        del self._found, self._params
        return seen[::-1]


def _real_rows(mask: Tensor, grad: Tensor) -> Tensor | None:
    """The mask in the order of a use's rows; None if those are not the tokens."""
    lead, plain = grad.shape[:-1], mask.flatten()
    if lead.numel() != mask.numel():
        return None
    if mask.ndim != 2 or 1 in mask.shape or (lead == mask.shape != mask.T.shape):
        return plain
    swapped = mask.T.flatten()
    if lead == mask.T.shape != mask.shape:
        return swapped
    # Attention puts time first. Where shapes cannot tell, the padding's lack of gradient does.
    live = grad.reshape(len(plain), -1).ne(0).any(1)
    return torch.where((live & ~plain).any() & ~(live & ~swapped).any(), swapped, plain)
