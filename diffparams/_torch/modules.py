"""The tables in which an `nn.Module` keeps its tensors, children and hooks."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator

from torch import nn
from torch.nn.utils import parametrize

BASE_STATE = vars(nn.Module())
"""The attributes that every module has."""
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
CHILDREN = "_modules"
TABLES = (PARAMETERS, BUFFERS, CHILDREN)
HOOKS = tuple(name for name, value in BASE_STATE.items() if isinstance(value, OrderedDict))
NON_PERSISTENT = "_non_persistent_buffers_set"
COMPILED_CALL = "_compiled_call_impl"


def has_legacy_backward_hooks(module: nn.Module) -> bool:
    """Return whether `register_backward_hook` was used. The graph holds such a module weakly."""
    return module._is_full_backward_hook is False


def separate_parametrization_cache() -> contextlib.AbstractContextManager[None]:
    """Keep a block apart from the weights that `parametrize.cached()` has cached around it.

    That cache has one entry for a module and all its copies, whichever tensors they hold.
    """
    if parametrize._cache_enabled:
        return _empty_parametrization_cache()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _empty_parametrization_cache() -> Iterator[None]:
    outer = parametrize._cache
    parametrize._cache = {}
    try:
        yield
    finally:
        parametrize._cache = outer
