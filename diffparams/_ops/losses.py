"""Losses whose kernels read values in Python, or have no batching rule or second derivative.

Arguments that do not fit are left to the kernel, whose errors users know.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import functorch, internals


def _applies(mode: Rewrites, reduction: str, *unsupported: object) -> bool:
    """Return whether a rewrite is needed, and none of the `unsupported` options was given."""
    if mode.ordinary or reduction not in ("mean", "sum", "none"):
        return False
    return all(option is None for option in unsupported)


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        return losses.mean()
    if reduction == "sum":
        return losses.sum()
    return losses


@rewrites(F.mse_loss)
def _mse(
    mode: Rewrites,
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor | NotImplementedType:
    """Avoid the backward kernel, whose `jvp` writes to the zero tangent of a constant target."""
    if not functorch.forward_mode_active():
        return NotImplemented
    fits = input.shape == target.shape and input.is_floating_point()
    if not (fits and _applies(mode, reduction, size_average, reduce, weight)):
        return NotImplemented
    return _reduced((input - target).square(), reduction)


@rewrites(F.huber_loss)
def _huber(
    mode: Rewrites,
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor | NotImplementedType:
    """Avoid the backward kernel, which has no `jvp`."""
    if not (functorch.forward_mode_active() and _applies(mode, reduction)):
        return NotImplemented
    weight_fits = weight is None or weight.shape == input.shape
    if not (input.shape == target.shape and weight_fits and delta > 0):
        return NotImplemented
    error = input - target
    quadratic = error.square() / 2
    linear = delta * (error.abs() - delta / 2)
    losses = torch.where(error.abs() < delta, quadratic, linear)
    if weight is not None:
        losses = losses * weight
    return _reduced(losses, reduction)


@rewrites(F.soft_margin_loss)
def _soft_margin(
    mode: Rewrites,
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor | NotImplementedType:
    if not _applies(mode, reduction, size_average, reduce) or input.shape != target.shape:
        return NotImplemented
    return _reduced(-F.logsigmoid(input * target), reduction)


@rewrites(F.multi_margin_loss)
def _multi_margin(
    mode: Rewrites,
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor | NotImplementedType:
    fits = input.ndim in (1, 2) and target.shape == input.shape[:-1] and p in (1, 2)
    if not (_applies(mode, reduction, size_average, reduce) and fits):
        return NotImplemented
    index = target.unsqueeze(-1)
    hinges = (margin - input.gather(-1, index) + input).relu()
    of_other_classes = hinges.scatter(-1, index, 0)
    losses = (of_other_classes**p).mean(-1)
    if weight is not None:
        losses = losses * weight.expand_as(input).gather(-1, index).squeeze(-1)
    return _reduced(losses, reduction)


@rewrites(F.multilabel_margin_loss)
def _multilabel_margin(
    mode: Rewrites,
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor | NotImplementedType:
    fits = input.ndim in (1, 2) and target.shape == input.shape
    if not (_applies(mode, reduction, size_average, reduce) and fits):
        return NotImplemented
    # The list of an example's classes ends at its first negative entry.
    is_listed = (target < 0).cumsum(-1) == 0
    index = target * is_listed
    is_other_class = torch.zeros_like(index).scatter_add(-1, index, is_listed.long()) == 0
    hinges = (1 - input.gather(-1, index).unsqueeze(-1) + input.unsqueeze(-2)).relu()
    counts = is_listed.unsqueeze(-1) & is_other_class.unsqueeze(-2)
    losses = torch.where(counts, hinges, 0).sum(-2).mean(-1)
    return _reduced(losses, reduction)


@rewrites(F.gaussian_nll_loss)
def _gaussian_nll(
    mode: Rewrites,
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor | NotImplementedType:
    if not isinstance(var, Tensor):
        var = torch.full_like(input, var)
    if var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    if not _applies(mode, reduction) or var.ndim != input.ndim:
        return NotImplemented
    # torch lets `var` be broadcast along one axis at most.
    pairs = zip(var.shape, input.shape, strict=True)
    other_sizes = [size for size, input_size in pairs if size != input_size]
    if other_sizes not in ([], [1]):
        return NotImplemented
    functorch.assert_all(~(var < 0), "var has negative entry/entries")
    # As in torch, the clamp changes the value but not the gradient.
    var = var.detach().clamp(min=eps) + (var - var.detach())
    losses = (var.log() + (input - target).square() / var) / 2
    if full:
        losses = losses + math.log(2 * math.pi) / 2
    return _reduced(losses, reduction)


@rewrites(F.ctc_loss)
def _ctc(
    mode: Rewrites,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor | NotImplementedType:
    if not _applies(mode, reduction) or log_probs.ndim not in (2, 3):
        return NotImplemented
    batch_shape = log_probs.shape[1:-1]
    log_probs = log_probs.reshape(len(log_probs), -1, log_probs.shape[-1])
    frame_counts = _as_column(input_lengths, log_probs)
    label_counts = _as_column(target_lengths, log_probs)
    functorch.assert_all(
        frame_counts <= len(log_probs), "input_lengths exceed log_probs' time axis"
    )

    labels = _labels_between_blanks(targets.to(log_probs.device).long(), label_counts, blank)
    # A finite stand-in for log(0) keeps NaN out of the derivatives.
    log_zero = torch.finfo(log_probs.dtype).min / 8
    alpha = _ctc_forward_variables(log_probs, labels, frame_counts, blank, log_zero)
    # A path ends on the last label or on the blank after it.
    ends = torch.cat([2 * label_counts, 2 * label_counts + 1], 1)
    log_likelihoods = F.pad(alpha, (1, 0), value=log_zero).gather(1, ends).logsumexp(1)

    # As in torch, an impossible target has an infinite loss, and a gradient that is not finite.
    is_impossible = log_likelihoods < log_zero / 2
    penalty = 0 if zero_infinity else math.inf
    losses = -log_likelihoods * torch.ones_like(log_likelihoods).masked_fill(is_impossible, penalty)
    if reduction == "mean":
        losses = losses / label_counts[:, 0].clamp(min=1)
    return _reduced(losses.reshape(batch_shape), reduction)


def _as_column(lengths: Tensor | Sequence[int], log_probs: Tensor) -> Tensor:
    return torch.as_tensor(lengths, device=log_probs.device).reshape(log_probs.shape[1], 1).long()


def _labels_between_blanks(targets: Tensor, label_counts: Tensor, blank: int) -> Tensor:
    """Return a row for each sequence, with a blank before each label and blanks after the last."""
    positions = torch.arange(targets.shape[-1], device=targets.device)
    if targets.ndim == 1:
        starts = label_counts.cumsum(0) - label_counts
        targets = targets[(starts + positions).clamp(max=len(targets) - 1)]
    targets = torch.where(positions < label_counts, targets, blank)
    interleaved = torch.stack([torch.full_like(targets, blank), targets], -1).flatten(1)
    return F.pad(interleaved, (0, 1), value=blank)


def _ctc_forward_variables(
    log_probs: Tensor, labels: Tensor, frame_counts: Tensor, blank: int, log_zero: float
) -> Tensor:
    """Return `log alpha` at each sequence's last frame, as in Graves et al. (2006)."""
    emissions = log_probs.gather(2, labels.expand(len(log_probs), -1, -1))
    may_skip = labels != F.pad(labels, (2, 0), value=blank)[:, :-2]
    alpha = F.pad(torch.zeros_like(emissions[0, :, :1]), (0, labels.shape[1] - 1), value=log_zero)
    for time, emission in enumerate(emissions.clamp(min=log_zero).unbind()):
        padded = F.pad(alpha, (2, 0), value=log_zero)
        from_previous = padded[:, 1:-1]
        by_skipping = torch.where(may_skip, padded[:, :-2], log_zero)
        reached = torch.stack([alpha, from_previous, by_skipping]).logsumexp(0) + emission
        alpha = torch.where(time < frame_counts, reached.clamp(min=log_zero), alpha)
    return alpha


if hasattr(F, "linear_cross_entropy"):

    @rewrites(F.linear_cross_entropy)
    def _linear_cross_entropy(
        mode: Rewrites, *args: Any, **kwargs: Any
    ) -> Tensor | NotImplementedType:
        """Drop `options`, which choose a kernel that saves memory and allows one backward pass."""
        if mode.ordinary or kwargs.get("options") is None:
            return NotImplemented
        del kwargs["options"]
        return F.linear_cross_entropy(*args, **kwargs)


@rewrites(F.triplet_margin_with_distance_loss)
def _triplet_margin_with_distance(mode: Rewrites, *args: object, **kwargs: object) -> Tensor:
    # A mode is off inside the function that it intercepts, which here calls the user's distance.
    with mode:
        return internals.see_through(F.triplet_margin_with_distance_loss)(*args, **kwargs)
