"""Keep the copies that fill up a compiled chunk from adding to a gradient.

A copy's results are dropped, so it gets a zero gradient. A custom backward pass or a hook may turn
that into something else, which would reach the weights that all clients share. With a graph, only
programs whose backward pass is known to be linear may therefore run on copies.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

_in_graph = contextvars.ContextVar("diffparams.copies", default=False)


class Unfit(BaseException):
    """The chunk must run again without its copies. It passes through the fallbacks."""


@contextlib.contextmanager
def in_graph(are: bool) -> Iterator[None]:
    """Encloses work that does, or does not, record a graph of copies."""
    token = _in_graph.set(are)
    try:
        yield
    finally:
        _in_graph.reset(token)


def are_in_graph() -> bool:
    return _in_graph.get()


def refuse() -> None:
    """Called before code runs on a chunk, unless its backward pass is known to be linear."""
    if _in_graph.get():
        raise Unfit
