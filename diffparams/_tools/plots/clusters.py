"""An order of the clients in which similar ones are neighbours."""

from __future__ import annotations

import numpy as np


def cluster_order(similarities: np.ndarray) -> list[int]:
    """Return the leaves of the average-linkage tree of a symmetric matrix, from left to right.

    It follows a chain of nearest neighbours until two clusters are each other's, and merges those.
    That takes quadratic time. Clients whose own similarity is not finite come last.
    """
    is_finite = np.isfinite(similarities.diagonal())
    clients = np.flatnonzero(is_finite)
    between = np.nan_to_num(similarities[np.ix_(clients, clients)], posinf=0, neginf=0)
    between = (between + between.T) / 2
    np.fill_diagonal(between, -np.inf)

    clusters = {row: [client] for row, client in enumerate(clients.tolist())}
    chain: list[int] = []
    while len(clusters) > 1:
        if not chain:
            chain.append(next(iter(clusters)))
        last = chain[-1]
        nearest = int(between[last].argmax())
        if len(chain) > 1 and between[last, chain[-2]] == between[last, nearest]:
            _merge(between, clusters, chain.pop(), chain.pop())
        else:
            chain.append(nearest)
    return next(iter(clusters.values()), []) + np.flatnonzero(~is_finite).tolist()


def _merge(between: np.ndarray, clusters: dict[int, list[int]], one: int, other: int) -> None:
    """Join two clusters in the row of the larger, and give it their members' mean similarities."""
    gone, kept = sorted((one, other), key=lambda row: (len(clusters[row]), -row))
    sizes = [len(clusters[kept]), len(clusters[gone])]
    between[kept] = between[:, kept] = np.average(between[[kept, gone]], axis=0, weights=sizes)
    between[gone] = between[:, gone] = -np.inf
    clusters[kept] += clusters.pop(gone)
