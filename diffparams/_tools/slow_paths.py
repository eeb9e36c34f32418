"""What `check` and `explain` both report: why some code would run the slow way."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from diffparams._compile import cache
from diffparams._model import trees
from diffparams._utils.call_context import CallContext
from diffparams._utils.pytrees import PyTree


def describe_slow_ops(ops: Iterable[str]) -> list[str]:
    """Return a message for each of the `ops` that `vmap` runs in a loop."""
    return [f"torch runs {op} once per client: it has no batching rule." for op in sorted(ops)]


def obstacles_to_tracing(fn: Callable[..., PyTree], *args: PyTree, name: str) -> list[str]:
    """Return why `fn(*args)` cannot be traced, if it cannot. Nothing is handed to Inductor.

    Args:
        name: What messages call the user's part of `fn`.
    """
    tensors, tree_spec = trees.split(args)
    with CallContext(differentiable=True) as context:
        try:
            cache.find(fn, tensors, tree_spec, name)
        except RuntimeError as error:
            return [f"compile=True raises: {error}"]
        finally:
            # The context would warn of any note that it still had.
            notes = context.take_notes("uncompiled")
    return notes
