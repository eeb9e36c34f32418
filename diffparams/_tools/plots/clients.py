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
    legend,
    log_ticks,
    readable,
    whole_ticks,
)
from diffparams._utils.tables import row_norms

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKED, _MOST_ROWS, _MOST_DOTS, _MOST_COSINES = 3, 80, 1000, 4096
_ROW_INCHES, _RUNS = 0.17, 30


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
        >>> found = dp.client_grads(lambda net, x: net(x).sum(), nn.Linear(2, 1), torch.rand(5, 2))
        >>> ax = dp.plot.norms(found)
    """
    given = result.norms if isinstance(result, ClientStats | Round) else result
    if isinstance(given, Tensor):
        if given.ndim != 1 or not len(given):
            raise ValueError(f"norms must have the shape [clients], not {list(given.shape)}.")
        return _by_client(readable(given, "norms").cpu().double(), ax, _noun(result))
    grads = given.grads if isinstance(given, ClientGrads) else given
    return _by_layer(_layer_norms(named_tensors(grads, "plot.norms()'s gradients")), ax)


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
        >>> found = dp.client_grads(lambda net, x: net(x).sum(), nn.Linear(2, 1), torch.rand(5, 2))
        >>> ax = dp.plot.gram(found)
    """
    products = _products(result).cpu().double()
    lengths = products.diagonal().sqrt()
    lengths = torch.where(lengths == 0, 1, lengths)
    side = 3.8 + min(len(products), 1000) / 250  # One odd client among many must stay visible.
    ax = axes(ax, side + 1, side)
    image = ax.imshow((products / lengths[:, None] / lengths).numpy(), "RdBu_r", vmin=-1, vmax=1)
    image.set_cmap(image.get_cmap().with_extremes(bad="grey"))
    ax.figure.colorbar(image, ax=ax, label=f"cosine between {_noun(result)}s")
    ax.set(xlabel="client", ylabel="client")
    whole_ticks(ax.xaxis, ax.yaxis)
    return ax


def _noun(result: object) -> str:
    return "update" if isinstance(result, Round) else "gradient"


def _products(result: ClientGrads | ClientStats | Round | Tensor) -> Tensor:
    if isinstance(result, Round):
        if result.clients is None or result.initial is None:
            raise ValueError("plot.gram() needs the clients' models: pass keep_clients=True.")
        last = result.clients.params
        updates = {name: last[name].detach() - first for name, first in result.initial.items()}
        result = ClientGrads(updates, result.losses[: result.clients.batch_shape[0]], {}, None, {})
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
    if matrix.ndim != 2 or not 0 < len(matrix) == matrix.shape[1]:
        raise ValueError(f"A Gram matrix is [clients, clients], not {list(matrix.shape)}.")
    _check_count(len(matrix))
    return readable(matrix, "gram")


def _check_count(clients: int) -> None:
    if clients > _MOST_COSINES:
        raise ValueError(
            f"plot.gram() draws at most {_MOST_COSINES} clients, not {clients}. Pass the Gram "
            "matrix of some: rows = found.flat()[:1000]; plot.gram(rows @ rows.T)."
        )


def _layer_norms(grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The clients' norms over each module's parameters. The root's own each stand alone."""
    counts = {tuple(grad.shape[:1]) for grad in grads.values()}
    if len(counts) != 1 or counts & {(), (0,)}:
        raise ValueError("plot.norms() needs gradients that all have the clients along axis 0.")
    layers: dict[str, Tensor] = {}
    for name, grad in grads.items():
        layer, own = str(name).rpartition(".")[0] or str(name), row_norms(readable(grad, "norms"))
        layers[layer] = own.hypot(layers[layer]) if layer in layers else own
    return layers


def _label_rows(ax: Axes, names: list[str], empty: list[bool], room: int) -> None:
    """Name every row. Without room for that, name the first and last of each run of layers."""
    own = [name + " (zero)" * zero for name, zero in zip(names, empty, strict=True)]
    last = len(names) - 1
    size = 1 if len(names) <= room else math.ceil(last / max(min(room // 2, _RUNS) - 1, 1))
    runs = [range(at, min(at + size, last)) for at in range(0, last, size)]
    texts = [f"{own[run[0]]}\nto {own[run[-1]]}" if len(run) > 1 else own[run[0]] for run in runs]
    ticks = [*((run[0] + run[-1]) / 2 for run in runs), last]
    ax.set_yticks(ticks, [*texts, own[-1]], fontsize="small", **PLAIN)
    if size > 1:
        ax.set_yticks([run.stop - 0.5 for run in runs], minor=True)
        ax.grid(axis="y", which="minor", linewidth=0.4)


def _by_layer(layers: dict[str, Tensor], ax: Axes | None) -> Axes:
    rows = min(len(layers) + 1, _MOST_ROWS)
    is_given, ax = ax is not None, axes(ax, 7.2, 1.6 + _ROW_INCHES * rows)
    room = int(ax.bbox.height / ax.figure.dpi / _ROW_INCHES) if is_given else rows
    table = torch.stack(list(layers.values()))
    total = row_norms(table.T)
    table, names = torch.cat([table, total[None]]), [*captions(list(layers), 32), "all layers"]
    shown = torch.where(table.isfinite() & (table > 0), table, math.nan)
    dots = [_ranks(row[~row.isnan()]) for row in shown]
    x = torch.cat(dots)
    y = torch.cat([torch.full_like(row, number) for number, row in enumerate(dots)])
    many = len(x) > _MOST_DOTS
    (others,) = ax.plot(x, y, "o", color="grey", alpha=0.3, mew=0, ms=3 if many else 6)
    others.set_rasterized(many)
    largest = _largest(total)
    lines = [ax.plot(shown[:, i], range(len(names)), "o-", ms=4, lw=1)[0] for i in largest]
    labels = [*(f"client {i}" for i in largest), f"all {len(total):,}"]
    legend(ax, [*lines, others], labels, "largest first")

    _label_rows(ax, names, (table == 0).all(1).tolist(), room)
    ax.set(ylim=(len(names) - 0.5, -0.5), ylabel="layer")
    if len(x):
        ax.set_xscale("log")
        log_ticks(ax.xaxis)
    ax.set_xlabel("gradient norm" + _left_out(total, zeros=True))
    return ax


def _by_client(total: Tensor, ax: Axes | None, noun: str) -> Axes:
    ax = axes(ax, 6.4, 2.8)
    ax.plot(total, "o", color="grey", mew=0, ms=6 if len(total) <= 100 else 2)
    largest = _largest(total)
    marks = [ax.plot([i], [total[i]], "o")[0] for i in largest]
    if marks:
        legend(ax, marks, [f"client {i}" for i in largest], "largest first")
    ax.update_datalim([(0, 0)])
    ax.autoscale_view()
    ax.set(xlabel="client" + _left_out(total, zeros=False), ylabel=f"{noun} norm")
    whole_ticks(ax.xaxis)
    return ax


def _ranks(values: Tensor) -> Tensor:
    if len(values) <= _MOST_DOTS:
        return values
    ranks = torch.linspace(0, len(values) - 1, _MOST_DOTS, device=values.device)
    return values.sort().values[ranks.round().long()]


def _largest(total: Tensor) -> list[int]:
    order = total.argsort(descending=True, stable=True)
    return order[total[order].isfinite()][:_MARKED].tolist()


def _left_out(total: Tensor, *, zeros: bool) -> str:
    """The lines of an axis label that name the clients with no dot."""
    text = ""
    for kind, missing in (("not finite", ~total.isfinite()), ("zero", (total == 0) & zeros)):
        if clients := missing.nonzero()[:, 0].tolist():
            more = f" and {len(clients) - 5:,} more" * (len(clients) > 5)
            text += f"\n{kind}: client {', '.join(map(str, clients[:5]))}{more}"
    return text
