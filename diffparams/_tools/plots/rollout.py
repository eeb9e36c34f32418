"""The picture of gradients along a rollout."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from diffparams._model import trees
from diffparams._model.taps.records import Call
from diffparams._tools.plots.axes import (
    axes,
    captions,
    legend,
    log_ticks,
    paths,
    readable,
    whole_ticks,
)
from diffparams._utils.cells.measures import row_norms
from diffparams._utils.wording import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

    from diffparams._utils.pytrees import PyTree

_MOST_LINES = 8
_MOST_MARKED_STEPS = 50


def rollout(grads: PyTree, *, ax: Axes | None = None) -> Axes:
    """Draw the gradient's norm at each step of a rollout, on a log scale.

    Each tensor gets a line; of more than eight, the seven largest do, and the others share one.
    Steps whose norm is zero or not finite are marked at the lower or upper edge.

    Args:
        grads: A pytree with time along axis 0, such as the `grads` of `step_grads`; or the
            records of one tap, such as `taps["state"]`.
        ax: The axes to draw on; by default those of a new figure.

    Returns:
        The matplotlib axes.

    Example:
        >>> ys, grads = dp.step_grads(lambda y, _: (y**2, y**2), torch.tensor(1.0), length=100)
        >>> ax = dp.plot.rollout(grads)
    """
    if _is_tap(grads):
        series = [("", _tap_norms(grads))]
    else:
        series = _merge_smallest(_tree_norms(grads))
    table = torch.stack([norms for _, norms in series])
    shown = table.isfinite() & (table > 0)

    ax = axes(ax, 6.4, 3.2)
    # Without markers, a line shows nothing of a step whose neighbours are left out.
    needs_markers = table.shape[1] <= _MOST_MARKED_STEPS or not shown.all()
    marker = "." if needs_markers else ""
    labels: dict[Line2D, str] = {}
    for (name, _), row in zip(series, torch.where(shown, table, math.nan), strict=True):
        (line,) = ax.plot(row, marker=marker, ms=4)
        if name:
            labels[line] = name
    labels |= _mark_steps(ax, "zero", table == 0, height=0.02, style="C7v")
    labels |= _mark_steps(ax, "not finite", ~table.isfinite(), height=0.98, style="rx")

    if labels:
        legend(ax, list(labels), list(labels.values()))
    if not shown.any():
        ax.set_ylim(0.1, 10)
    ax.set(xlabel="step", ylabel="gradient norm", yscale="log")
    whole_ticks(ax.xaxis)
    log_ticks(ax.yaxis)
    return ax


def _is_tap(grads: PyTree) -> bool:
    if not isinstance(grads, list | tuple) or not grads:
        return False
    return all(isinstance(call, Call) for call in grads)


def _mark_steps(
    ax: Axes, reason: str, missing: Tensor, *, height: float, style: str
) -> dict[Line2D, str]:
    """Mark the steps at which any line is `missing`, and return the marks' legend entry."""
    steps = missing.any(0).nonzero().flatten().tolist()
    if not steps:
        return {}
    heights = [height] * len(steps)
    (marks,) = ax.plot(steps, heights, style, ms=4, transform=ax.get_xaxis_transform())
    return {marks: f"{reason}, first at step {steps[0]}"}


def _tree_norms(grads: PyTree) -> list[tuple[str, Tensor]]:
    tensors, tree_spec = trees.split(grads)
    if not tensors:
        raise TypeError(f"plot.rollout() found no tensor in its {type(grads).__name__}.")
    lengths = {tuple(tensor.shape[:1]) for tensor in tensors}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            "plot.rollout() needs tensors that all have the steps along axis 0. "
            "Join a list of steps with dp.stack()."
        )
    norms = [row_norms(readable(tensor, "rollout")) for tensor in tensors]
    return list(zip(captions(paths(tree_spec), 40), norms, strict=True))


def _tap_norms(calls: list[Call]) -> Tensor:
    grads = [trees.split(call.grad)[0] for call in calls]
    if not any(grads):
        raise ValueError("These records have no gradient yet: call backward() first.")
    norms = torch.zeros(len(calls), dtype=torch.float64, device="cpu")
    for step, tensors in enumerate(grads):
        for tensor in tensors:
            norms[step] = norms[step].hypot(row_norms(readable(tensor, "rollout")[None])[0])
    return norms


def _merge_smallest(series: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Return at most `_MOST_LINES` named series, of which the last joins the smallest ones."""
    if len(series) <= _MOST_LINES:
        return series
    ranked = sorted(series, key=lambda item: -item[1].nan_to_num(math.inf).max().item())
    largest = ranked[: _MOST_LINES - 1]
    others = [norms for _, norms in ranked[_MOST_LINES - 1 :]]
    joint_norms = row_norms(torch.stack(others, dim=1))
    return [*largest, (counted(len(others), "other"), joint_norms)]
