"""The gradient of a batch that comes in pieces, with one piece's graph alive at a time.

Each piece runs with no graph, and its results then get one from `recompute`. So when the sum of the
pieces' gradients gets its cotangent, autograd runs the pieces again, from the last to the first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from diffparams._model import trees
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.fingerprint import ReplayGuard
from diffparams._model.model import Model, with_tensors
from diffparams._ops.derivatives import Grads, detached
from diffparams._ops.recompute import Check, recompute
from diffparams._torch import engine, functorch
from diffparams._utils import call_context
from diffparams._utils.fallbacks import FallbackReason
from diffparams._utils.numerics import added, is_differentiable, is_readable
from diffparams._utils.pytrees import PyTree
from diffparams._utils.random_state import RandomState
from diffparams._utils.replay_context import ReplayContext


class PieceResult(NamedTuple):
    """What one piece gives, or all of them together."""

    loss: Tensor
    grads: Grads
    buffers: list[Tensor]
    aux: PyTree


class _HasPieceFields(Protocol):
    """A record that has at least the fields of `PieceResult`."""

    @property
    def loss(self) -> Tensor: ...
    @property
    def grads(self) -> Grads: ...
    @property
    def buffers(self) -> list[Tensor]: ...
    @property
    def aux(self) -> PyTree: ...


Loss = Callable[..., object]
RunWhole = Callable[[Loss, Model, PyTree, tuple[object, ...]], _HasPieceFields]
"""Takes `(loss, model, batch, args)`, for a batch that is not in pieces."""


class _Piece(NamedTuple):
    """Everything that one piece reads, as a pytree. `share` is its normalised weight."""

    loss: Loss
    model: Model
    batch: PyTree
    share: float | Tensor
    args: tuple[object, ...]


_SAME_LOSS = Check(
    summarise=lambda outputs: [outputs[0]],
    message=(
        "A micro-batch was run again for backward() and gave another loss. Something that "
        "the loss reads has changed, or it draws from a generator that is not torch's own. "
        "Pass such values in args or in the batch, or call backward() before they change."
    ),
)
_CAPTURED = (
    "the loss uses a tensor that requires grad but is not among its arguments. Pass it in args."
)


class _LossGuard(ReplayGuard):
    """Notices a change in what the loss reads, even one that shows only in its curvature."""

    def __init__(self, loss: Loss, args: tuple[object, ...]) -> None:
        _, spec = trees.split((loss, args))
        super().__init__(leaf.value for leaf in spec.leaves if isinstance(leaf, trees.Constant))
        self._checked_pass: int | None = None

    def check(self) -> None:
        """Raise if there has been a change. One look serves all pieces of a backward pass."""
        backward_pass = engine.backward_pass_id()
        if backward_pass != self._checked_pass and self.has_changed():
            raise RuntimeError(_SAME_LOSS.message)
        self._checked_pass = backward_pass


def summed(
    run_whole: RunWhole,
    loss: Loss,
    model: Model,
    batch: MicroBatches,
    args: tuple[object, ...],
    *,
    first_order: bool,
) -> PieceResult:
    """Return what `run_whole` would give for the weighted mean of the pieces' losses.

    Args:
        first_order: Whether the gradients are constants.
    """
    may_recompute = len(batch.pieces) > 1 and torch.is_grad_enabled() and call_context.is_eager()
    guard = _LossGuard(loss, args) if may_recompute else None
    total_loss = None
    total_grads: Grads = []
    buffers = list(model.buffers.values())
    aux = []
    for piece_batch, share in zip(batch.pieces, batch.shares, strict=True):
        piece_model = with_tensors(model, buffers=buffers)
        piece = _Piece(loss=loss, model=piece_model, batch=piece_batch, share=share, args=args)
        if guard is None:
            result = _run_with_its_graph(run_whole, piece)
        else:
            result = _run_recomputed(run_whole, piece, guard)
        result = _without_weightless_nan(result, share)
        if first_order:
            result.grads[:] = detached(result.grads)
        total_loss = added(total_loss, result.loss)
        _move_into(total_grads, result.grads)
        buffers = result.buffers
        aux.append(result.aux)

    if guard is not None:
        guard.first_run_ended()
    assert total_loss is not None
    has_aux = any(entry is not None for entry in aux)
    return PieceResult(
        loss=total_loss, grads=total_grads, buffers=buffers, aux=aux if has_aux else None
    )


def _left_out(loss: Tensor, share: float | Tensor) -> Tensor | None:
    """Return whether a piece has the weight zero and a NaN loss, as a mean over no tokens is.

    None says that it certainly has not, for any client.
    """
    if not isinstance(share, Tensor) and share != 0:
        return None
    is_left_out = ~loss.isfinite() & (share == 0)
    flags = functorch.unwrapped(is_left_out)
    if flags.is_cpu and is_readable(flags) and not flags.any():
        return None
    return is_left_out


def _cut_off(piece: _Piece, is_left_out: Tensor | None) -> _Piece:
    """Keep the gradients by a piece's inputs at zero if it is left out.

    A later backward pass sends it zeros, but multiplies them by the NaNs in its graph.
    """
    if is_left_out is None:
        return piece

    def cut_off(tensor: Tensor) -> Tensor:
        if not functorch.needs_grad(tensor):
            return tensor
        return torch.where(is_left_out.to(tensor.device), tensor.detach(), tensor)

    return trees.map_tensors(cut_off, piece)


def _without_weightless_nan(result: PieceResult, share: float | Tensor) -> PieceResult:
    """Give a piece that is left out a loss and gradients of zero."""
    is_left_out = _left_out(result.loss, share)
    if is_left_out is None:
        return result

    def zeroed(tensor: Tensor) -> Tensor:
        if is_left_out.is_cpu and is_readable(is_left_out):
            # With no graph at all, a tensor that the loss has closed over is spared too.
            return torch.zeros_like(tensor)
        return tensor.masked_fill(is_left_out, 0)

    for index, grad in enumerate(result.grads):
        if grad is not None and grad.layout == torch.strided:
            result.grads[index] = zeroed(grad)
    return result._replace(loss=zeroed(result.loss))


def _move_into(totals: Grads, grads: Grads) -> None:
    """Add `grads` to `totals`, and free each one as soon as it has been added."""
    if not totals:
        totals.extend([None] * len(grads))
    for index in range(len(grads)):
        totals[index] = added(totals[index], grads[index])
        grads[index] = None


def _run(run_whole: RunWhole, piece: _Piece) -> PieceResult:
    args = (piece.loss, piece.share, *piece.args)
    result = run_whole(_weighted_loss, piece.model, piece.batch, args)
    return PieceResult(loss=result.loss, grads=result.grads, buffers=result.buffers, aux=result.aux)


def _run_with_its_graph(run_whole: RunWhole, piece: _Piece) -> PieceResult:
    """Return `_run` of a piece, with a graph that leads no NaN out of one that is left out."""
    has_weight = not isinstance(piece.share, Tensor) and piece.share != 0
    if has_weight or not torch.is_grad_enabled():
        return _run(run_whole, piece)
    random_state = RandomState.capture(tensor.device for tensor in trees.tensors_in(piece))
    result = _run(run_whole, piece)
    is_left_out = _left_out(result.loss, piece.share)
    if is_left_out is None or not functorch.needs_grad(result.loss):
        return result
    del result
    random_state.restore()
    return _run(run_whole, _cut_off(piece, is_left_out))


def _weighted_loss(
    net: object, batch: PyTree, loss: Loss, share: float | Tensor, *args: object
) -> object:
    """Return a piece's share of the loss. What is no loss is left for the checks to refuse."""
    returned = loss(net, batch, *args)
    if isinstance(returned, tuple) and returned:
        value, *rest = returned
        return (_scaled(value, share), *rest)
    return _scaled(returned, share)


def _scaled(value: object, share: float | Tensor) -> object:
    if not (isinstance(value, Tensor) and is_differentiable(value)):
        return value
    if isinstance(share, Tensor):
        share = share.to(value.dtype)
    return value * share


def _run_recomputed(run_whole: RunWhole, piece: _Piece, guard: _LossGuard) -> PieceResult:
    """Return `_run` of a piece, with a graph that holds only the piece's inputs."""
    inputs, piece_spec = trees.split(piece)
    if not any(map(functorch.needs_grad, inputs)):
        return _run(run_whole, piece)
    context = ReplayContext(inputs)
    outputs, result_spec = trees.split(_run(run_whole, piece_spec.fill(detached(inputs))))
    if any(output.requires_grad for output in outputs):
        # The loss has closed over a tensor, whose gradient only the piece's real graph can give.
        del outputs
        context.initial_random_state.restore()
        call_context.report(
            FallbackReason(_CAPTURED), "with the graphs of all micro-batches at once"
        )
        return _run_with_its_graph(run_whole, piece)
    is_left_out = _left_out(outputs[0], piece.share)
    replay = functools.partial(_replay, run_whole, piece_spec, guard, is_left_out)
    attached = recompute(replay, inputs, outputs=outputs, context=context, check=_SAME_LOSS)
    return result_spec.fill(attached)


def _replay(
    run_whole: RunWhole,
    piece_spec: trees.TreeSpec,
    guard: _LossGuard,
    is_left_out: Tensor | None,
    *inputs: Tensor,
) -> Sequence[Tensor]:
    guard.check()
    with call_context.CallContext(differentiable=True):
        piece = _cut_off(piece_spec.fill(inputs), is_left_out)
        outputs, _ = trees.split(_run(run_whole, piece))
    return outputs
