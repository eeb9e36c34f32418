"""The picture of the cosines between the clients' gradients."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from diffparams._clients.client_stats import ClientStats
from diffparams._clients.federated_round import Round
from diffparams._clients.results import ClientGrads
from diffparams._tools.plots.axes import (
    PLAIN,
    axes,
    check_client_axis,
    label_texts,
    labels_as_list,
    readable,
    whole_ticks,
)
from diffparams._tools.plots.clusters import cluster_order

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_COSINES = 4096
_MOST_TICKS = 32


def gram(
    result: ClientGrads | ClientStats | Round | Tensor,
    *,
    ax: Axes | None = None,
    order: Literal["cluster"] | Sequence[object] | Tensor | None = None,
) -> Axes:
    """Draw the cosines between the clients' gradients, or a round's updates, as a heat map.

    A client whose gradient is zero has cosines of zero, and one that is not finite is grey. Past 32
    clients, the colours span the cosines that occur, and not all from -1 to 1.

    Args:
        result: `ClientGrads`, `ClientStats` from `gram=True`, a `Round` from `keep_clients=True`,
            or a Gram matrix; of at most 4096 clients. Updates are drawn as before `transform`.
        ax: The axes to draw on; by default those of a new figure.
        order: A label for each client, such as its class, to sort them by. Or "cluster", which puts
            similar clients side by side, by hierarchical clustering with average linkage.

    Returns:
        The matplotlib axes.

    Example:
        >>> result = dp.client_grads(lambda net, x: net(x).sum(), nn.Linear(2, 1), torch.rand(5, 2))
        >>> ax = dp.plot.gram(result, order=["cat", "dog", "cat", "dog", "dog"])
    """
    check_client_axis(result, "gram")
    products = _inner_products(result).cpu().double()
    lengths = products.diagonal().sqrt()
    lengths = torch.where(lengths == 0, 1, lengths)
    cosines = (products / lengths[:, None] / lengths).numpy()

    clients = list(range(len(cosines)))
    labels = None
    if isinstance(order, str):
        if order != "cluster":
            raise ValueError(f'order must be "cluster" or a label for each client, not {order!r}.')
        clients = cluster_order(cosines)
    elif order is not None:
        labels = labels_as_list(order, len(clients), "order")
        clients.sort(key=labels.__getitem__)

    noun = "update" if isinstance(result, Round) else "gradient"
    ax = _draw_cosines(cosines[np.ix_(clients, clients)], ax, noun)
    if labels is None:
        _number_clients(ax, clients)
    else:
        _name_groups(ax, [labels[client] for client in clients])
    return ax


def _draw_cosines(cosines: np.ndarray, ax: Axes | None, noun: str) -> Axes:
    # The figure grows with the clients, so that one odd client among many stays visible.
    side = 3.8 + min(len(cosines), 1000) / 250
    ax = axes(ax, side + 1, side)
    limit = _colour_limit(cosines)
    image = ax.imshow(cosines, "RdBu_r", vmin=-limit, vmax=limit)
    image.set_cmap(image.get_cmap().with_extremes(bad="grey"))
    extend: Literal["both", "neither"] = "both" if limit < 1 else "neither"
    ax.figure.colorbar(image, ax=ax, label=f"cosine between {noun}s", extend=extend)
    return ax


def _colour_limit(cosines: np.ndarray) -> float:
    """Return the cosine that gets the full colour. Those of many clients are mostly near zero."""
    if len(cosines) <= _MOST_TICKS:
        return 1.0
    sizes = np.abs(cosines[np.triu(np.isfinite(cosines), k=1)])
    if not sizes.any():
        return 1.0
    return min(float(np.quantile(sizes[sizes > 0], 0.99)), 1.0)


def _number_clients(ax: Axes, clients: list[int]) -> None:
    """Label the axes with the numbers of the `clients`, who are drawn in this order."""
    if clients == sorted(clients):
        ax.set(xlabel="client", ylabel="client")
        whole_ticks(ax.xaxis)
        whole_ticks(ax.yaxis)
        return
    places = range(0, len(clients), -(-len(clients) // _MOST_TICKS))
    _set_ticks(ax, list(places), [str(clients[place]) for place in places])
    ax.set(xlabel="client, by cluster", ylabel="client, by cluster")


def _name_groups(ax: Axes, labels: list[object]) -> None:
    """Draw a border around each run of equal `labels`, and name as many as there is room for."""
    runs = [list(run) for _, run in itertools.groupby(range(len(labels)), labels.__getitem__)]
    if len(runs) <= _MOST_TICKS:
        for run in runs[1:]:
            ax.axhline(run[0] - 0.5, color="0.2", lw=0.5)
            ax.axvline(run[0] - 0.5, color="0.2", lw=0.5)

    places: list[float] = []
    named = []
    for run in runs:
        middle = (run[0] + run[-1]) / 2
        if not places or middle - places[-1] >= len(labels) / _MOST_TICKS:
            places.append(middle)
            named.append(labels[run[0]])
    _set_ticks(ax, places, label_texts(named))
    ax.set(xlabel="client, by label", ylabel="client, by label")


def _set_ticks(ax: Axes, places: Sequence[float], texts: list[str]) -> None:
    is_crowded = sum(len(text) + 1 for text in texts) > _MOST_TICKS
    ax.set_xticks(places, texts, fontsize="small", rotation=90 if is_crowded else 0, **PLAIN)
    ax.set_yticks(places, texts, fontsize="small", **PLAIN)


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
            f"plot.gram() draws at most {_MOST_COSINES} clients, not {clients}. Pass some of them, "
            "as in plot.gram(result[:1000])."
        )
