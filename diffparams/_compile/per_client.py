"""Compile a function for one client, and run it for any number of them in one native call."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from diffparams._compile import backends, cache
from diffparams._compile.accelerator import CPU_LOOP
from diffparams._model.trees import TreeSpec
from diffparams._utils import scope
from diffparams._utils.pytrees import PyTree


def is_available() -> bool:
    """Return whether native loops over clients can be built for CPU tensors."""
    # Traced ops stand in while a program is built in the background, and they are too slow.
    if scope.compiles_in_background():
        return False
    return CPU_LOOP.get() is not None and backends.is_native(on_cpu=True)


def run(
    fn: Callable[..., PyTree],
    tensors: list[Tensor],
    tree_spec: TreeSpec,
    *,
    stacked: int,
    name: str,
    is_wanted: Callable[[], bool] | None = None,
) -> PyTree | None:
    """Return `fn(*tree_spec.fill(tensors))`, or None if a native loop cannot compute it.

    Args:
        stacked: How many of the first `tensors` have the client axis. `fn` is traced with that
            axis cut to length one, and each tensor that it returns must have such an axis too.
        name: What messages call the user's part of `fn`.
        is_wanted: Is asked before `fn` is traced. A refusal is remembered as a trace is.
    """
    native = CPU_LOOP.get()
    if native is None:
        return None
    firsts = [tensor[:1] for tensor in tensors[:stacked]]
    bound = cache.find(fn, firsts + tensors[stacked:], tree_spec, name, is_wanted or _always)
    if bound is None:
        return None
    return native.for_each(bound, tensors, firsts)


def _always() -> bool:
    return True
