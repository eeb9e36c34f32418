"""What a user's function can tell, by torch's public API, of the way in which it is run."""

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_TRACED = "a function is being traced"


def is_vmapped(tensor):
    return torch.func.debug_unwrap(tensor).ndim > tensor.ndim


def noting_traces(value):
    """Return `value`, and print a line if the caller is being traced.

    A counter would be Python state that the caller reads, and so itself cause traces.
    """
    if get_proxy_mode() is not None:
        print(_TRACED)
    return value


def new_traces(capsys):
    """Return how often `noting_traces` has run in a trace since the last call."""
    return capsys.readouterr().out.count(_TRACED)
