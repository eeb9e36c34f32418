"""A mode that lets a callback compute each use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffparams._ops.uses.finder import UseFinder
from diffparams._ops.uses.use import Use


class Uses(TorchFunctionMode):
    """Lets `handle` compute each use of one of `weights`, or return `NotImplemented`."""

    def __init__(self, weights: Sequence[Tensor], handle: Callable[[Use], Any]) -> None:
        self._finder = UseFinder(weights)
        self._weights = self._finder.weights
        self._slots = self._finder._slots
        self.slot_of = self._finder.slot_of
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        use = self._finder.find(func, args, kwargs)
        if use is not None:
            output = self._handle(use)
            if output is not NotImplemented:
                return use.result(output)
        result = func(*args, **kwargs)
        self._finder.follow(func, args, kwargs, result)
        return result
