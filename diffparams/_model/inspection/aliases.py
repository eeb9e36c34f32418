"""Notice code whose meaning depends on how a tensor lies in memory.

`reshape` gives a view or a copy, as the layout allows, and `vmap`, a rewrite or a trace may choose
another layout than plain torch. That shows only when one side is written and the other is read.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from diffparams._ops import protection
from diffparams._ops.mode import is_called_by_us
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import functorch, mode_stack
from diffparams._utils import objects
from diffparams._utils.fallbacks import FallbackReason

_MAY_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_READS_LAYOUT = {"as_strided", "as_strided_", "as_strided_scatter", "stride", "storage_offset"}
_READS_VALUES = {"item", "tolist", "numpy", "__bool__"}
_REASON = "it writes through a reshape, which is a view or a copy as the memory layout allows."


@dataclasses.dataclass(eq=False)
class _Side:
    """Tensors that are views of each other under any layout.

    Attributes:
        family: All the sides that it may share memory with, itself included.
        missed_write: A write to another of those, which this side may not have seen.
    """

    family: list[_Side]
    missed_write: FallbackReason | None = None

    @classmethod
    def joining(cls, family: list[_Side]) -> _Side:
        """Make a new side, and add it to `family`."""
        side = cls(family)
        family.append(side)
        return side


class Aliases(TorchFunctionMode):
    """Follows the tensors that may share memory.

    Attributes:
        fallback_reason: The write on which a result depends, if there is one.
        reads_layout: Whether the code has asked for strides, or has indexed the memory by them.
    """

    def __init__(self) -> None:
        self.fallback_reason: FallbackReason | None = None
        self.reads_layout = False
        # The keys are tensors; and storages, for the tensors that no reshape has made.
        self._sides = WeakIdKeyDictionary()

    def read(self, values: Iterable[object]) -> None:
        """Count the tensors among `values` as used."""
        if not self._sides or self.fallback_reason is not None:
            return
        for tensor in _dense_tensors(values):
            side = self._side_of(tensor)
            if side is not None and side.missed_write is not None:
                self.fallback_reason = side.missed_write
                return

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        is_reshape = name in _MAY_COPY and not is_called_by_us()
        if name in _READS_LAYOUT and not is_called_by_us():
            self.reads_layout = True

        if not (is_reshape or self._sides):
            return result

        with mode_stack.unseen():
            source = self._follow(name, func, args, kwargs, result)
        if is_reshape and source is not None:
            return self._note_reshape(source, result)
        return result

    def _follow(
        self, name: str, func: TorchFunction, args: Arguments, kwargs: Keywords, result: object
    ) -> Tensor | None:
        """Note what an op has read, written and viewed. Return what its outputs come from."""
        written = _dense_tensors(protection.targets(func, args, kwargs))
        outputs = _dense_tensors([result])
        if not (outputs or written or name in _READS_VALUES):
            return None
        self.read([args, kwargs])
        for tensor in written:
            self._note_write(tensor)

        inputs = _dense_tensors([args, kwargs])
        if not (inputs and outputs):
            return None
        self._note_views(inputs[0], outputs)
        return inputs[0]

    def _side_of(self, tensor: Tensor) -> _Side | None:
        return self._sides.get(tensor) or self._sides.get(_storage(tensor))

    def _note_write(self, tensor: Tensor) -> None:
        side = self._side_of(tensor)
        if side is None:
            return
        for other in side.family:
            if other is not side and other.missed_write is None:
                other.missed_write = FallbackReason(_REASON)

    def _note_views(self, source: Tensor, outputs: list[Tensor]) -> None:
        side = self._sides.get(source)
        if side is None:
            return
        for output in outputs:
            if _storage(output) is _storage(source):
                self._sides[output] = side

    def _note_reshape(self, source: Tensor, result: Tensor) -> Tensor:
        """Put `result` on a new side, and return it as an object that is not `source`."""
        if isinstance(result, nn.Parameter):
            return result
        side = self._side_of(source)
        if side is None:
            side = _Side.joining([])
            self._sides[_storage(source)] = side
        if result is source:
            result = result.view_as(result)
        self._sides[result] = _Side.joining(side.family)
        return result


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    return functorch.unwrapped(tensor).untyped_storage()


def _dense_tensors(values: Iterable[object]) -> list[Tensor]:
    tensors = [value for value in objects.nested(list(values), set()) if isinstance(value, Tensor)]
    return [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]
