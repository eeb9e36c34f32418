"""Remember which tensors are a stack's parameters. In a plain dict, nothing else shows it."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_stacked = WeakIdKeyDictionary()


def mark(tensors: Iterable[Tensor]) -> None:
    """Note that axis 0 of these tensors holds the members of a stack."""
    for tensor in tensors:
        # A Parameter also belongs to a module, of which it is one weight.
        if isinstance(tensor, Tensor) and not isinstance(tensor, nn.Parameter):
            _stacked[tensor] = True


def are_marked(tensors: Collection[object]) -> bool:
    """Return whether there are tensors, and all of them have been marked."""
    return bool(tensors) and all(isinstance(t, Tensor) and t in _stacked for t in tensors)
