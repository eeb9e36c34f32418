"""Compile a function for one client, and run it for any number of them in one native call."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from diffparams._compile import backends, cache
from diffparams._compile.accelerator import CPU_LOOP
from diffparams._model.trees import TreeSpec
from diffparams._utils import call_context
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.pytrees import PyTree


def is_available() -> bool:
    """Return whether native loops over clients can be built for CPU tensors."""
    # Traced ops run while a program is built in the background, and they are too slow for this.
    if call_context.compiles_in_background():
        return False
    return CPU_LOOP.get() is not None and backends.is_native(on_cpu=True)


def run(
    fn: Callable[..., PyTree],
    tensors: list[Tensor],
    tree_spec: TreeSpec,
    *,
    stacked: int,
    name: str,
    trace: bool = True,
    backward: bool = False,
) -> PyTree | None:
    """Return `fn(*tree_spec.fill(tensors))`, or None if a native loop cannot compute it.

    Args:
        stacked: How many of the first `tensors` have the client axis. `fn` is traced with that
            axis cut to length one, and each tensor that it returns must have such an axis too.
        name: What messages call the user's part of `fn`.
        trace: Whether to trace `fn` if it has no program yet.
        backward: Return `KnownGradients` of the mean of the first tensor of the result.

    Raises:
        Unsupported: If a kernel fails, as on a bad label. The uncompiled run then raises the error
            in torch's words, or has another way to go on.
    """
    cpu_loop = CPU_LOOP.get()
    if cpu_loop is None:
        return None
    first_client = [tensor[:1] for tensor in tensors[:stacked]]
    templates = first_client + tensors[stacked:]
    bound = cache.find(fn, templates, tree_spec, name, trace=trace, warn=False)
    if bound is None:
        return None
    try:
        if backward:
            return cpu_loop.differentiate_each_client(bound, tensors, first_client)
        return cpu_loop.for_each_client(bound, tensors, first_client)
    except (RuntimeError, IndexError, MemoryError) as error:
        raise Unsupported(error) from error
