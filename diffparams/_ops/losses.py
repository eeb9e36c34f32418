"""Losses whose kernels read values in Python, or have no batching rule or second derivative.

Arguments that do not fit are left to the kernel, whose errors users know.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import functorch, internals


def _applies(mode: Rewrites, reduction: str, *legacy: Any) -> bool:
    known = reduction in ("mean", "sum", "none") and all(value is None for value in legacy)
    return known and not mode.ordinary


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else getattr(losses, reduction)()


@rewrites(F.mse_loss)
def _mse(
    mode: Rewrites,
    input: Tensor,
    target: Tensor,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Any:
    """The `jvp` of its backward kernel writes to the zero tangent of a constant target."""
    fits = input.shape == target.shape and input.is_floating_point()
    plain = _applies(mode, reduction, size_average, reduce, weight)
    if not (functorch.forward_mode_active() and plain and fits):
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
) -> Any:
    """Its backward kernel has no `jvp`."""
    if input.shape != target.shape or not (functorch.forward_mode_active() and delta > 0):
        return NotImplemented
    if not _applies(mode, reduction) or (weight is not None and weight.shape != input.shape):
        return NotImplemented
    error = input - target
    losses = torch.where(error.abs() < delta, error.square() / 2, delta * (error.abs() - delta / 2))
    return _reduced(losses if weight is None else losses * weight, reduction)


@rewrites(F.soft_margin_loss)
def _soft_margin(
    mode: Rewrites,
    input: Tensor,
    target: Tensor,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
) -> Any:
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
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
) -> Any:
    fits = input.ndim in (1, 2) and target.shape == input.shape[:-1] and p in (1, 2)
    if not (_applies(mode, reduction, size_average, reduce) and fits):
        return NotImplemented
    index = target.unsqueeze(-1)
    hinges = (margin - input.gather(-1, index) + input).relu().scatter(-1, index, 0) ** p
    losses = hinges.mean(-1)
    if weight is not None:
        losses = losses * weight.expand_as(input).gather(-1, index).squeeze(-1)
    return _reduced(losses, reduction)


@rewrites(F.multilabel_margin_loss)
def _multilabel_margin(
    mode: Rewrites,
    input: Tensor,
    target: Tensor,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
) -> Any:
    fits = input.ndim in (1, 2) and target.shape == input.shape
    if not (_applies(mode, reduction, size_average, reduce) and fits):
        return NotImplemented
    listed = (target < 0).cumsum(-1) == 0
    index = target * listed
    others = torch.zeros_like(index).scatter_add(-1, index, listed.long()) == 0
    hinges = (1 - input.gather(-1, index).unsqueeze(-1) + input.unsqueeze(-2)).relu()
    pairs = listed.unsqueeze(-1) & others.unsqueeze(-2)
    return _reduced(torch.where(pairs, hinges, 0).sum(-2).mean(-1), reduction)


@rewrites(F.gaussian_nll_loss)
def _gaussian_nll(
    mode: Rewrites,
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    if var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    spread = [b for a, b in zip(input.shape, var.shape, strict=False) if a != b]
    if not _applies(mode, reduction) or var.ndim != input.ndim or spread not in ([], [1]):
        return NotImplemented
    functorch.assert_all(~(var < 0), "var has negative entry/entries")
    # As in torch, the clamp changes the value but not the gradient.
    var = var.detach().clamp(min=eps) + (var - var.detach())
    losses = (var.log() + (input - target).square() / var + full * math.log(2 * math.pi)) / 2
    return _reduced(losses, reduction)


@rewrites(F.ctc_loss)
def _ctc(
    mode: Rewrites,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    """The forward recursion of Graves et al. (2006), over labels with blanks around each."""
    if not _applies(mode, reduction) or log_probs.ndim not in (2, 3):
        return NotImplemented
    shape, device = log_probs.shape[1:-1], log_probs.device
    log_probs = log_probs.reshape(len(log_probs), -1, log_probs.shape[-1])
    frames, lengths = (
        torch.as_tensor(n, device=device).reshape(log_probs.shape[1], 1).long()
        for n in (input_lengths, target_lengths)
    )
    targets = targets.to(device).long()
    places = torch.arange(targets.shape[-1], device=device)
    if targets.ndim == 1:
        starts = lengths.cumsum(0) - lengths
        targets = targets[(starts + places).clamp(max=len(targets) - 1)]
    functorch.assert_all(frames <= len(log_probs), "input_lengths exceed log_probs' time axis")
    targets = torch.where(places < lengths, targets, blank)
    labels = torch.stack([torch.full_like(targets, blank), targets], -1).flatten(1)
    labels = F.pad(labels, (0, 1), value=blank)
    emitted = log_probs.gather(2, labels.expand(len(log_probs), -1, -1))

    # A finite stand-in for log(0) keeps NaN out of the derivatives.
    never = torch.finfo(log_probs.dtype).min / 8
    may_skip = labels != F.pad(labels, (2, 0), value=blank)[:, :-2]
    alpha = F.pad(torch.zeros_like(emitted[0, :, :1]), (0, labels.shape[1] - 1), value=never)
    for time, now in enumerate(emitted.clamp(min=never).unbind()):
        before = F.pad(alpha, (2, 0), value=never)
        paths = [alpha, before[:, 1:-1], torch.where(may_skip, before[:, :-2], never)]
        reached = (torch.stack(paths).logsumexp(0) + now).clamp(min=never)
        alpha = torch.where(time < frames, reached, alpha)
    ends = F.pad(alpha, (1, 0), value=never).gather(1, torch.cat([2 * lengths, 2 * lengths + 1], 1))
    total = ends.logsumexp(1)
    # As in torch, an impossible target has an infinite loss, and a gradient that is not finite.
    impossible = total < never / 2
    scale = torch.ones_like(total).masked_fill(impossible, 0 if zero_infinity else math.inf)
    losses = -total * scale
    if reduction == "mean":
        losses = losses / lengths[:, 0].clamp(min=1)
    return _reduced(losses.reshape(shape), reduction)


if hasattr(F, "linear_cross_entropy"):

    @rewrites(F.linear_cross_entropy)
    def _unchunked(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
        """Its `options` choose a kernel that saves memory, and allows one backward pass."""
        if mode.ordinary or kwargs.get("options") is None:
            return NotImplemented
        del kwargs["options"]
        return F.linear_cross_entropy(*args, **kwargs)


@rewrites(F.triplet_margin_with_distance_loss)
def _triplet(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
    """A mode is off inside the function that it intercepts, which here calls the user's own."""
    with mode:
        return internals.see_through(F.triplet_margin_with_distance_loss)(*args, **kwargs)
