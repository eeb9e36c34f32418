"""The picture of the clients' norms: against their numbers, or layer by layer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from diffparams._clients import weighting
from diffparams._clients.client_stats import ClientStats
from diffparams._clients.federated_round import Round
from diffparams._clients.results import ClientGrads
from diffparams._model import named_grads
from diffparams._model.batches import checks
from diffparams._tools.plots.axes import (
    PLAIN,
    axes,
    captions,
    check_axes,
    check_client_axis,
    legend,
    log_ticks,
    readable,
    whole_ticks,
)
from diffparams._tools.plots.layers import layer_norms
from diffparams._utils import wording
from diffparams._utils.cells.measures import measure, row_norms

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

Grads = Mapping[str, named_grads.Grad]

_MARKED_CLIENTS = 3
_MOST_ROWS = 80
_MOST_DOTS = 1000
_MOST_LABELS_OF_RANGES = 30
_ROW_INCHES = 0.17


def norms(
    result: ClientGrads | ClientStats | Round | Grads | Tensor,
    *,
    ax: Axes | None = None,
    clip: float | Tensor | None = None,
    depth: int | None = None,
) -> Axes:
    """Draw the clients' gradient norms on a log scale, and name the three largest.

    Gradients give a row for each layer, with a dot for each client. Without room for every layer's
    name, runs of layers are named by their ends. Past 1000 clients, the dots are 1000 evenly spaced
    ranks, the extremes among them. The total norms of `ClientStats` are drawn against the client's
    number, and so are those of a `Round`'s updates.

    Args:
        result: `ClientGrads` or its `grads`; `ClientStats`, a `Round` or their `norms`; or the
            `parameter_norms` of `ClientStats`.
        ax: The axes to draw on; by default those of a new figure.
        clip: A bound on the total norm, to mark. By default it is the result's own.
        depth: Group the parameters by so many parts of their names: at 2, `layers.0.fc.weight`
            counts for `layers.0`. By default each layer has a row, and over 48 are grouped. With
            it, `ClientStats` from `per_parameter=True` is drawn by layer too.

    Returns:
        The matplotlib axes.

    Example:
        >>> result = dp.client_grads(lambda net, x: net(x).sum(), nn.Linear(2, 1), torch.rand(5, 2))
        >>> ax = dp.plot.norms(result, clip=1.2)
    """
    checks.check_count(depth, "depth", least=1)
    check_client_axis(result, "norms")
    bound = _bound(result, clip)
    if isinstance(result, ClientGrads):
        result = result.grads
    elif isinstance(result, ClientStats | Round | Tensor) and depth is not None:
        if not isinstance(result, ClientStats) or result.parameter_norms is None:
            raise ValueError(
                "depth needs the norm of each parameter's gradient. Pass the result of "
                "client_grads(), or that of client_stats() with per_parameter=True."
            )
        result = result.parameter_norms

    if not isinstance(result, ClientStats | Round | Tensor):
        return _draw_by_layer(layer_norms(_parameter_norms(result), depth), ax, bound)
    totals = result if isinstance(result, Tensor) else result.norms
    assert totals is not None
    return _draw_by_client(totals, ax, bound, "update" if isinstance(result, Round) else "gradient")


def _bound(result: object, clip: float | Tensor | None) -> float | None:
    """Return the bound to mark. One for each parameter is no bound on the total norm."""
    if clip is None and isinstance(result, ClientStats | Round) and isinstance(result.clip, Tensor):
        clip = result.clip
    if clip is None:
        return None
    weighting.check_bound(clip, "clip")
    if isinstance(clip, Tensor):
        return float(readable(clip, "norms"))
    return clip


def _parameter_norms(grads: Grads) -> dict[str, Tensor]:
    checked = named_grads.checked(grads, "plot.norms()'s gradients")
    tensors = [readable(named_grads.first_tensor(grad), "norms") for grad in checked.values()]
    leading_axes = {tuple(tensor.shape[:1]) for tensor in tensors}
    if len(leading_axes) != 1 or leading_axes & {(), (0,)}:
        raise ValueError("plot.norms() needs gradients that all have the clients along axis 0.")

    by_name = {}
    for name, grad in grads.items():
        grad_norms = measure(grad, stacked=True).norms
        if grad_norms is None or grad_norms.ndim != 1:
            raise ValueError(f"plot.norms() finds no norm for each client in {name!r}.")
        by_name[str(name)] = torch.from_numpy(grad_norms)
    return by_name


def _label_rows(ax: Axes, labels: list[str], room: int) -> None:
    """Label every row. With `room` for fewer labels, name the ends of ranges of rows instead.

    The last row is the total, and always has its label.
    """
    last = len(labels) - 1
    rows_per_label = 1
    if len(labels) > room:
        range_count = min(room // 2, _MOST_LABELS_OF_RANGES) - 1
        rows_per_label = math.ceil(last / max(range_count, 1))

    ticks = []
    texts = []
    borders = []
    for start in range(0, last, rows_per_label):
        end = min(start + rows_per_label, last) - 1
        ticks.append((start + end) / 2)
        borders.append(end + 0.5)
        if end > start:
            texts.append(f"{labels[start]}\nto {labels[end]}")
        else:
            texts.append(labels[start])

    ax.set_yticks([*ticks, last], [*texts, labels[last]], fontsize="small", **PLAIN)
    if rows_per_label > 1:
        ax.set_yticks(borders, minor=True)
        ax.grid(axis="y", which="minor", linewidth=0.4)


def _draw_by_layer(layers: dict[str, Tensor], ax: Axes | None, bound: float | None) -> Axes:
    """Draw a row of dots for each layer, and one for all layers together."""
    if ax is None:
        room = min(len(layers) + 1, _MOST_ROWS)
        ax = axes(None, 7.2, 1.6 + _ROW_INCHES * room)
    else:
        check_axes(ax)
        room = int(ax.bbox.height / ax.figure.dpi / _ROW_INCHES)

    table = torch.stack(list(layers.values()))
    totals = row_norms(table.T)
    table = torch.cat([table, totals[None]])
    shown = _on_log_scale(table)

    dots = _draw_dots(ax, shown)
    entries = {}
    for client in _largest_clients(totals):
        (line,) = ax.plot(shown[:, client], range(len(table)), "o-", ms=4, lw=1)
        entries[line] = f"client {client}"
    entries[dots] = f"all {len(totals):,}"
    if bound is not None:
        entries[ax.axvline(bound, color="C3", ls="--", lw=1)] = _describe_clip(totals, bound)
    legend(ax, list(entries), list(entries.values()), "largest first")

    labels = [*captions(list(layers), 32), "all layers"]
    for row in _indices((table == 0).all(1)):
        labels[row] += " (zero)"
    _label_rows(ax, labels, room)
    ax.set(ylim=(len(table) - 0.5, -0.5), ylabel="layer")
    if not shown.isnan().all():
        ax.set_xscale("log")
        log_ticks(ax.xaxis)
    ax.set_xlabel("gradient norm" + _missing_clients(totals))
    return ax


def _draw_dots(ax: Axes, table: Tensor) -> Line2D:
    """Draw a grey dot for each entry of a `[rows, clients]` table that is not NaN."""
    rows = [_thinned(row[~row.isnan()]) for row in table]
    x = torch.cat(rows)
    y = torch.cat([torch.full_like(row, number) for number, row in enumerate(rows)])
    is_crowded = len(x) > _MOST_DOTS
    (dots,) = ax.plot(x, y, "o", color="grey", alpha=0.6, mew=0, ms=5)
    if is_crowded:
        dots.set(alpha=0.3, ms=3, rasterized=True)
    return dots


def _draw_by_client(totals: Tensor, ax: Axes | None, bound: float | None, noun: str) -> Axes:
    """Draw each client's norm against its number."""
    if totals.ndim != 1 or len(totals) == 0:
        raise ValueError(f"norms must have the shape [clients], not {list(totals.shape)}.")
    totals = readable(totals, "norms").cpu().double()
    shown = _on_log_scale(totals)

    ax = axes(ax, 7.2, 3.0)
    ax.plot(shown, "o", color="grey", mew=0, ms=6 if len(totals) <= 100 else 2.5)
    entries = {}
    for client in _largest_clients(totals):
        (mark,) = ax.plot([client], [shown[client]], "o")
        entries[mark] = f"client {client}"
    if bound is not None:
        entries[ax.axhline(bound, color="C3", ls="--", lw=1)] = _describe_clip(totals, bound)
    if entries:
        legend(ax, list(entries), list(entries.values()), "largest first")

    if not shown.isnan().all():
        ax.set_yscale("log")
        log_ticks(ax.yaxis)
    ax.set(xlabel="client" + _missing_clients(totals), ylabel=f"{noun} norm")
    whole_ticks(ax.xaxis)
    return ax


def _on_log_scale(values: Tensor) -> Tensor:
    """Return `values` with NaN for those that a log scale has no place for."""
    return torch.where(values.isfinite() & (values > 0), values, math.nan)


def _describe_clip(totals: Tensor, bound: float) -> str:
    above = int((totals.isfinite() & (totals > bound)).sum())
    return f"clip {wording.number(bound)}: {wording.percent(above / len(totals))} above"


def _thinned(values: Tensor) -> Tensor:
    """Return at most `_MOST_DOTS` of the values, at evenly spaced ranks."""
    if len(values) <= _MOST_DOTS:
        return values
    ranks = torch.linspace(0, len(values) - 1, _MOST_DOTS, device=values.device)
    return values.sort().values[ranks.round().long()]


def _largest_clients(totals: Tensor) -> list[int]:
    order = totals.argsort(descending=True, stable=True)
    finite = order[totals[order].isfinite()]
    return finite[:_MARKED_CLIENTS].tolist()


def _indices(mask: Tensor) -> list[int]:
    return mask.nonzero().flatten().tolist()


def _missing_clients(totals: Tensor) -> str:
    """Return further lines for an axis label, which name the clients that have no dot."""
    text = ""
    for reason, missing in {"not finite": ~totals.isfinite(), "zero": totals == 0}.items():
        if missing.any():
            text += f"\n{reason}: client {wording.listed(_indices(missing))}"
    return text
