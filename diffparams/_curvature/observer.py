"""Report the uses of weights, and of blocks of their rows, while the ops run unchanged."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from diffparams._curvature.blocks import Layout
from diffparams._model.taps.modes import inside_attention
from diffparams._ops.uses import Convolution, Linear, Lookup, Use, Uses

_SPLITS = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("split", "chunk", "split_with_sizes")
}


class Observer(Uses):
    """Calls `used(use, layout, output, flipped)` after each use of one of `parameters`.

    `flipped` says that the weight was the left operand, so that the output's last two axes are
    those of the standard form, swapped.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], used: Callable[[Use, Layout, Tensor, bool], None]
    ) -> None:
        super().__init__(list(parameters.values()), self._note)
        self._origins = [(name, 0) for name in parameters]
        self._used = used
        self._use: Use | None = None

    def _note(self, use: Use) -> Any:
        self._use = use
        return NotImplemented

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (result := inside_attention(self, func, args, kwargs)) is not NotImplemented:
            return result
        self._use = None
        result = super().__torch_function__(func, types, args, kwargs)
        if (use := self._use) is not None:
            operands = (*args, *kwargs.values())
            flipped = isinstance(use.op, Linear) and not any(use.input is x for x in operands)
            self._used(use, self._layout(use), result, flipped)
        elif args and (slot := self.slot_of(args[0])) is not None:
            self._follow_rows(slot, func, args, kwargs, result)
        return result

    def _follow_rows(self, slot: int, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Cross-attention cuts one weight into the projections of queries, keys and values."""
        name, start = self._origins[slot]
        pieces: Any = ()
        if func in _SPLITS and (args[2] if len(args) > 2 else kwargs.get("dim", 0)) == 0:
            pieces = result
        elif func is Tensor.__getitem__ and isinstance(args[1], slice):
            first, _, stride = args[1].indices(len(args[0]))
            start, pieces = start + first, (result,) * (stride == 1)
        for piece in pieces:
            self._slots[id(piece)] = len(self._weights)
            self._weights.append(piece)
            self._origins.append((name, start))
            start += len(piece)

    def _layout(self, use: Use) -> Layout:
        op = use.op
        name, start = self._origins[use.slot]
        groups = op.groups if isinstance(op, Convolution) else 1
        transposed = isinstance(op, Lookup) or op.transposed
        bias = self.slot_of(use.bias)
        # The bias of a transposed convolution is not one per row of its patches.
        joined = bias is not None and not (isinstance(op, Convolution) and transposed)
        origin = self._origins[bias] if joined and bias is not None else (None, 0)
        stop = start + len(use.weight)
        return Layout(name, start, stop, groups, transposed, isinstance(op, Lookup), *origin)
