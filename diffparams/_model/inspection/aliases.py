"""Notice code whose meaning depends on how a tensor lies in memory.

`reshape` gives a view or a copy, as the layout allows, and `vmap`, a rewrite or a trace may choose
another layout than plain torch. That shows only when one side is written and the other is read.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from diffparams._ops import protection
from diffparams._ops.mode import caller
from diffparams._torch import functorch
from diffparams._utils import objects, scope

_MAY_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_READS_LAYOUT = {"as_strided", "as_strided_", "as_strided_scatter", "stride", "storage_offset"}
_REASON = "it writes through a reshape, which is a view or a copy as the memory layout allows."


@dataclasses.dataclass(eq=False)
class _Side:
    """Tensors that are views of each other under any layout."""

    others: list[_Side]
    """All the sides that it may share memory with, itself included."""
    missed: scope.FallbackReason | None = None
    """A write to another of those, which this one may not have seen."""


class Aliases(TorchFunctionMode):
    """Follows the tensors that may share memory.

    Attributes:
        setback: The write on which a result depends, if there is one.
        reads_layout: Whether the code has asked for strides, or has indexed the memory by them.
    """

    def __init__(self) -> None:
        self.fallback_reason: scope.FallbackReason | None = None
        self.reads_layout = False
        self._sides = WeakIdKeyDictionary()
        """By tensor; and by storage, for the tensors that no reshape has made."""

    def _side(self, tensor: Tensor) -> _Side | None:
        return self._sides.get(tensor) or self._sides.get(_memory(tensor))

    def read(self, values: Iterable[Any]) -> None:
        """Count these as used."""
        for tensor in _dense(values) if self._sides else ():
            if side := self._side(tensor):
                self.fallback_reason = self.fallback_reason or side.missed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in _READS_LAYOUT and caller()[0] != "diffparams":
            self.reads_layout = True
        written, made = _dense(protection.targets(func, args, kwargs)), _dense([result])
        if not (made or written or name in ("item", "tolist", "numpy", "__bool__")):
            return result
        self.read([args, kwargs])
        for side in filter(None, map(self._side, written)):
            for other in side.others:
                if other is not side:
                    other.missed = other.missed or scope.FallbackReason(RuntimeError(_REASON))
        source = next(iter(_dense([args, kwargs])), None)
        if source is None or not made:
            return result
        if name in _MAY_COPY and caller()[0] != "diffparams":
            return self._reshaped(source, result)
        if side := self._sides.get(source):
            for tensor in made:
                if _memory(tensor) is _memory(source):
                    self._sides[tensor] = side
        return result

    def _reshaped(self, source: Tensor, result: Tensor) -> Tensor:
        if isinstance(result, nn.Parameter):
            return result
        if (side := self._side(source)) is None:
            side = self._sides[_memory(source)] = _Side([])
            side.others.append(side)
        result = result.view_as(result) if result is source else result
        self._sides[result] = _Side(side.others)
        side.others.append(self._sides[result])
        return result


def _memory(tensor: Tensor) -> Any:
    return functorch.unwrapped(tensor).untyped_storage()


def _dense(values: Iterable[Any]) -> list[Tensor]:
    tensors = (t for t in objects.nested(list(values), set()) if isinstance(t, Tensor))
    return [t for t in tensors if t.layout == torch.strided and not t.is_nested]
