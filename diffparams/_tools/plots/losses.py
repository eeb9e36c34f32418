"""The picture of a population's loss curves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from diffparams._clients.maml import Tasks
from diffparams._loops.training import Adapted
from diffparams._tools.plots.axes import (
    axes,
    label_texts,
    labels_as_list,
    legend,
    log_ticks,
    readable,
    whole_ticks,
)
from diffparams._utils import wording

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_MARKED_MEMBERS = 3
_MOST_COLOURS = 10
_FEW_MEMBERS = 32
_HEADROOM = 10
"""The axis ends at this multiple of the largest first loss, lest an explosion flatten the rest."""


def losses(
    result: Adapted | Tasks | Tensor,
    *,
    ax: Axes | None = None,
    labels: Sequence[object] | Tensor | None = None,
) -> Axes:
    """Draw each member's loss at each step, and name the three that end lowest.

    The scale is logarithmic unless a loss is negative. It ends at ten times the largest first loss.
    A member has diverged if its loss stops being finite or ends above that, and a cross marks where
    its curve leaves the picture.

    Args:
        result: `Adapted`, of one model or of a stack; `Tasks`, for their support losses; or a
            tensor of shape `[members, steps]`.
        ax: The axes to draw on; by default those of a new figure.
        labels: What tells the members apart, such as each one's learning rate, to colour them by.
            More than ten different ones must be numbers, and get a colour bar.

    Returns:
        The matplotlib axes.

    Example:
        >>> rates = torch.tensor([0.01, 0.1, 0.5])
        >>> ax = dp.plot.losses((1 - rates[:, None]) ** torch.arange(20), labels=rates)
    """
    curves = _curves(result)
    noun = "task" if isinstance(result, Tasks) else "member"
    names = None if labels is None else labels_as_list(labels, len(curves), "labels")
    if names is not None and len(set(names)) > _MOST_COLOURS and isinstance(names[0], str):
        raise ValueError(f"labels has over {_MOST_COLOURS} different texts, too many to colour.")

    ax = axes(ax, 8.4, 3.8)
    colours = _colours(ax, names, len(curves))
    _draw_curves(ax, curves, colours.of_members)
    entries = colours.entries | _mark_lowest(ax, curves, noun, names)
    _set_scale(ax, curves)
    entries |= _mark_diverged(ax, curves, noun)
    if entries:
        legend(ax, list(entries), list(entries.values()))
    ax.set(xlabel="step", ylabel="support loss" if isinstance(result, Tasks) else "loss")
    whole_ticks(ax.xaxis)
    return ax


def _curves(result: object) -> np.ndarray:
    """Return the losses as `[members, steps]`, with NaN for those that are not finite."""
    if isinstance(result, Tasks):
        result = result.adapted
    if isinstance(result, Adapted):
        result = result.losses
    if not isinstance(result, Tensor):
        raise TypeError(
            f"plot.losses() takes Adapted, Tasks or a tensor, not {type(result).__name__}."
        )
    if result.ndim not in (1, 2) or result.numel() == 0:
        raise ValueError(f"losses must have the shape [members, steps], not {list(result.shape)}.")
    curves = np.atleast_2d(readable(result, "losses").cpu().double().numpy())
    return np.where(np.isfinite(curves), curves, np.nan)


class _Colours(NamedTuple):
    """A colour for each member, and the entries of the legend that explain those."""

    of_members: Any
    entries: dict[Artist, str]


def _colours(ax: Axes, names: list[Any] | None, count: int) -> _Colours:
    """Choose the colours: grey without `names`, one for each of a few, and else a colour bar's."""
    from matplotlib import cm, colors, lines

    if names is None:
        return _Colours(["grey" if count > 1 else "C0"] * count, {})
    kinds = sorted(set(names))
    if len(kinds) <= _MOST_COLOURS:
        entries: dict[Artist, str] = {}
        for index, text in enumerate(label_texts(kinds)):
            entries[lines.Line2D([], [], color=f"C{index}")] = text
        return _Colours([f"C{kinds.index(name)}" for name in names], entries)

    spans_decades = kinds[0] > 0 and kinds[-1] > 30 * kinds[0]
    scale = colors.LogNorm if spans_decades else colors.Normalize
    mapping = cm.ScalarMappable(scale(kinds[0], kinds[-1]), "viridis")
    ax.figure.colorbar(mapping, ax=ax, location="top", label="label", aspect=50)
    return _Colours(mapping.to_rgba(np.array(names)), {})


def _draw_curves(ax: Axes, curves: np.ndarray, colours: Any) -> None:
    from matplotlib.collections import LineCollection

    steps = np.broadcast_to(np.arange(curves.shape[1]), curves.shape)
    is_crowded = len(curves) > _FEW_MEMBERS
    alpha = max(_FEW_MEMBERS / len(curves), 0.15) if is_crowded else 0.9
    if curves.shape[1] == 1:
        ax.scatter(steps, curves, s=12, c=colours, alpha=alpha)
    lines = LineCollection(list(np.stack([steps, curves], axis=-1)), colors=colours, alpha=alpha)
    lines.set(linewidth=0.6 if is_crowded else 1.2, rasterized=is_crowded)
    ax.add_collection(lines, autolim=False)
    ax.set_xlim(-0.02 * curves.shape[1], 1.02 * curves.shape[1] - 1)


def _mark_lowest(
    ax: Axes, curves: np.ndarray, noun: str, names: list[Any] | None
) -> dict[Artist, str]:
    """Mark the members that end lowest: by a colour, or by a symbol if colours tell their names."""
    last = curves[:, -1]
    lowest = np.argsort(last, kind="stable")[: min(_MARKED_MEMBERS, len(curves) - 1)]
    entries: dict[Artist, str] = {}
    for member, symbol in zip(lowest[~np.isnan(last[lowest])], "o^s", strict=False):
        text = f"{noun} {member}"
        if names is None:
            (mark,) = ax.plot(curves[member], lw=1.5)
        else:
            end = (curves.shape[1] - 1, last[member])
            (mark,) = ax.plot(*end, symbol, color="grey", mfc="none", ms=6)
            text += f" ({label_texts([names[member]])[0]})"
        entries[mark] = f"{text} ends at {wording.number(last[member])}"
    return entries


def _set_scale(ax: Axes, curves: np.ndarray) -> None:
    is_log = bool((curves > 0).any() and not (curves < 0).any())
    visible = curves[curves > 0] if is_log else curves[~np.isnan(curves)]
    if visible.size == 0:
        return
    low = visible.min()
    high = visible.max()
    first = np.abs(np.nan_to_num(curves[:, 0])).max()
    if first > 0:
        high = min(high, _HEADROOM * first)

    if is_log:
        margin = max((np.log(high) - np.log(low)) / 25, 0.01)
        ax.set(yscale="log", ylim=(low / np.exp(margin), high * np.exp(margin)))
        log_ticks(ax.yaxis)
    else:
        margin = (high - low) / 25 or 1
        ax.set_ylim(low - margin, high + margin)


def _mark_diverged(ax: Axes, curves: np.ndarray, noun: str) -> dict[Artist, str]:
    """Put a cross on the last visible point of each curve that does not end in the picture."""
    _, top = ax.get_ylim()
    members = np.flatnonzero(~(curves[:, -1] <= top))
    if len(members) == 0:
        return {}
    is_visible = curves[members] <= top
    steps = np.where(is_visible, np.arange(curves.shape[1]), 0).max(axis=1)
    heights = np.fmin(curves[members, steps], top)
    (marks,) = ax.plot(steps, heights, "rx", ms=5, clip_on=False, scalex=False, scaley=False)
    return {marks: f"diverged: {wording.numbered(noun, members.tolist(), most=1)}"}
