"""Have another process build a large backward graph, while this one builds the forward graph.

Most of that work is Inductor's Python, which no thread could share. The other process only fills
the store, so a wrong guess at the graph changes no result.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from threading import Event

from torch import Tensor, fx

from diffparams._compile import backends, background
from diffparams._compile.native.cpu_loop import libraries, store

FEWEST_NODES = 150
"""A smaller graph is built here before the other process has imported torch's compiler."""
_started: dict[tuple[int, str], Event] = {}
"""By process, since nobody would set the event of a forked one; and by the key in the store."""


def build_ahead(graph: fx.GraphModule, inputs: Sequence[Tensor], results: int) -> None:
    """Start on a graph that will probably be asked for, unless an earlier one is still in work."""
    if len(graph.graph.nodes) < FEWEST_NODES or libraries.cores() < 2:
        return
    key, root = store.key(backends.facts(graph, inputs, results)), store.folder()
    if root and not (root / key).exists() and all(map(Event.is_set, _started.values())):
        _started.clear()
        _started[os.getpid(), key] = background.ticket(graph, inputs, results)


def wait(key: str, name: str) -> None:
    """Until the other process is done with this entry of the store, if it is working on it."""
    if done := _started.get((os.getpid(), key)):
        with backends.compiling(name):
            done.wait()
