"""Pictures of the clients' gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from diffparams._clients.client_stats import ClientStats
from diffparams._clients.federated_round import Round
from diffparams._clients.results import ClientGrads
from diffparams._model.model import named_tensors
from diffparams._tools.plots.axes import (
    PLAIN,
    axes,
    captions,
    check_axes,
    legend,
    log_ticks,
    readable,
    whole_ticks,
)
from diffparams._utils.tables import row_norms

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

_MARKED_CLIENTS = 3
_LISTED_CLIENTS = 5
_MOST_ROWS = 80
_MOST_DOTS = 1000
_MOST_COSINES = 4096
_MOST_LABELS_OF_RANGES = 30
_ROW_INCHES = 0.17


def norms(
    result: ClientGrads | ClientStats | Round | Mapping[str, Tensor] | Tensor,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the clients' gradient norms, and name the three largest.

    Gradients give a row for each layer, with a dot for each client, on a log scale. Without room
    for every layer's name, runs of layers are named by their ends. Past 1000 clients, the
    dots are 1000 evenly spaced ranks, the extremes among them. `ClientStats` has only the total
    norms, which are drawn against the client's number; so has a `Round`, of its updates.

    Args:
        result: `ClientGrads` or its `grads`; or `ClientStats`, a `Round` or their `norms`.
        ax: The axes to draw on; by default those of a new figure.

    Returns:
        The matplotlib axes.

    Example:
        >>> result = dp.client_grads(lambda net, x: net(x).sum(), nn.Linear(2, 1), torch.rand(5, 2))
        >>> ax = dp.plot.norms(result)
    """
    if isinstance(result, ClientStats | Round):
        assert result.norms is not None
        return _draw_by_client(result.norms, ax, _noun(result))
    if isinstance(result, Tensor):
        return _draw_by_client(result, ax, _noun(result))
    if isinstance(result, ClientGrads):
        result = result.grads
    grads = named_tensors(result, "plot.norms()'s gradients")
    return _draw_by_layer(_layer_norms(grads), ax)


def gram(result: ClientGrads | ClientStats | Round | Tensor, *, ax: Axes | None = None) -> Axes:
    """Draw the cosines between the clients' gradients, or a round's updates, as a heat map.

    A client whose gradient is zero has cosines of zero, and one that is not finite is grey.

    Args:
        result: `ClientGrads`, `ClientStats` from `gram=True`, a `Round` from `keep_clients=True`,
            or a Gram matrix; of at most 4096 clients. Updates are drawn as before `transform`.
        ax: The axes to draw on; by default those of a new figure.

    Returns:
        The matplotlib axes.

    Example:
        >>> result = dp.client_grads(lambda net, x: net(x).sum(), nn.Linear(2, 1), torch.rand(5, 2))
        >>> ax = dp.plot.gram(result)
    """
    products = _inner_products(result).cpu().double()
    lengths = products.diagonal().sqrt()
    lengths = torch.where(lengths == 0, 1, lengths)
    cosines = products / lengths[:, None] / lengths

    # The figure grows with the clients, so that one odd client among many stays visible.
    side = 3.8 + min(len(cosines), 1000) / 250
    ax = axes(ax, side + 1, side)
    image = ax.imshow(cosines.numpy(), "RdBu_r", vmin=-1, vmax=1)
    image.set_cmap(image.get_cmap().with_extremes(bad="grey"))
    ax.figure.colorbar(image, ax=ax, label=f"cosine between {_noun(result)}s")
    ax.set(xlabel="client", ylabel="client")
    whole_ticks(ax.xaxis)
    whole_ticks(ax.yaxis)
    return ax


def _noun(result: object) -> str:
    if isinstance(result, Round):
        return "update"
    return "gradient"


def _updates_as_grads(result: Round) -> ClientGrads:
    """Return how far each client of a round has moved its weights."""
    if result.clients is None or result.initial is None:
        raise ValueError("plot.gram() needs the clients' models: pass keep_clients=True.")
    trained = result.clients.params
    updates = {name: trained[name].detach() - start for name, start in result.initial.items()}
    (count,) = result.clients.batch_shape
    return ClientGrads(grads=updates, losses=result.losses[:count], buffers={}, aux=None, taps={})


def _inner_products(result: ClientGrads | ClientStats | Round | Tensor) -> Tensor:
    """Return the Gram matrix that `result` holds or determines."""
    if isinstance(result, Round):
        result = _updates_as_grads(result)
    if isinstance(result, ClientGrads):
        _check_count(len(readable(result.losses, "gram")))
        with torch.no_grad():
            return result.gram()

    matrix = result.gram if isinstance(result, ClientStats) else result
    if matrix is None:
        raise ValueError("plot.gram() needs the inner products: pass gram=True to client_stats().")
    if not isinstance(matrix, Tensor):
        raise TypeError(
            f"plot.gram() takes ClientGrads, ClientStats, a Round or a tensor, not "
            f"{type(matrix).__name__}."
        )
    if matrix.ndim != 2 or len(matrix) == 0 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"A Gram matrix is [clients, clients], not {list(matrix.shape)}.")
    _check_count(len(matrix))
    return readable(matrix, "gram")


def _check_count(clients: int) -> None:
    if clients > _MOST_COSINES:
        raise ValueError(
            f"plot.gram() draws at most {_MOST_COSINES} clients, not {clients}. Pass the Gram "
            "matrix of some: rows = result.flat()[:1000]; plot.gram(rows @ rows.T)."
        )


def _layer_norms(grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the clients' norms for each submodule, and for each parameter of the root module."""
    leading_axes = {tuple(grad.shape[:1]) for grad in grads.values()}
    if len(leading_axes) != 1 or leading_axes & {(), (0,)}:
        raise ValueError("plot.norms() needs gradients that all have the clients along axis 0.")

    layers: dict[str, Tensor] = {}
    for name, grad in grads.items():
        layer = str(name).rpartition(".")[0] or str(name)
        layer_norms = row_norms(readable(grad, "norms"))
        if layer in layers:
            layer_norms = layer_norms.hypot(layers[layer])
        layers[layer] = layer_norms
    return layers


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


def _draw_by_layer(layers: dict[str, Tensor], ax: Axes | None) -> Axes:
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
    shown = torch.where(table.isfinite() & (table > 0), table, math.nan)

    dots = _draw_dots(ax, shown)
    largest = _largest_clients(totals)
    lines = []
    for client in largest:
        lines += ax.plot(shown[:, client], range(len(table)), "o-", ms=4, lw=1)
    names = [f"client {client}" for client in largest]
    legend(ax, [*lines, dots], [*names, f"all {len(totals):,}"], "largest first")

    labels = [*captions(list(layers), 32), "all layers"]
    for row in _indices((table == 0).all(1)):
        labels[row] += " (zero)"
    _label_rows(ax, labels, room)
    ax.set(ylim=(len(table) - 0.5, -0.5), ylabel="layer")
    if not shown.isnan().all():
        ax.set_xscale("log")
        log_ticks(ax.xaxis)
    not_finite = _list_clients("not finite", ~totals.isfinite())
    ax.set_xlabel("gradient norm" + not_finite + _list_clients("zero", totals == 0))
    return ax


def _draw_dots(ax: Axes, table: Tensor) -> Line2D:
    """Draw a grey dot for each entry of a `[rows, clients]` table that is not NaN."""
    rows = [_thinned(row[~row.isnan()]) for row in table]
    x = torch.cat(rows)
    y = torch.cat([torch.full_like(row, number) for number, row in enumerate(rows)])
    is_crowded = len(x) > _MOST_DOTS
    (dots,) = ax.plot(x, y, "o", color="grey", alpha=0.3, mew=0, ms=3 if is_crowded else 6)
    dots.set_rasterized(is_crowded)
    return dots


def _draw_by_client(totals: Tensor, ax: Axes | None, noun: str) -> Axes:
    """Draw each client's norm against its number."""
    if totals.ndim != 1 or len(totals) == 0:
        raise ValueError(f"norms must have the shape [clients], not {list(totals.shape)}.")
    totals = readable(totals, "norms").cpu().double()

    ax = axes(ax, 6.4, 2.8)
    ax.plot(totals, "o", color="grey", mew=0, ms=6 if len(totals) <= 100 else 2)
    largest = _largest_clients(totals)
    marks = []
    for client in largest:
        marks += ax.plot([client], [totals[client]], "o")
    if marks:
        legend(ax, marks, [f"client {client}" for client in largest], "largest first")

    ax.update_datalim([(0, 0)])
    ax.autoscale_view()
    ax.set_xlabel("client" + _list_clients("not finite", ~totals.isfinite()))
    ax.set_ylabel(f"{noun} norm")
    whole_ticks(ax.xaxis)
    return ax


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


def _list_clients(reason: str, missing: Tensor) -> str:
    """Return a further line for an axis label, which names the clients that have no dot."""
    clients = _indices(missing)
    if not clients:
        return ""
    text = f"\n{reason}: client {', '.join(map(str, clients[:_LISTED_CLIENTS]))}"
    if len(clients) > _LISTED_CLIENTS:
        text += f" and {len(clients) - _LISTED_CLIENTS:,} more"
    return text
