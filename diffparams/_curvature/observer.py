"""Report the uses of weights, and of pieces of their rows, while the ops run unchanged."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._curvature.layout import BlockLayout
from diffparams._ops.uses import Convolution, Lookup, Use, UseFinder
from diffparams._ops.watch import Arguments, Keywords, TorchFunction, Watch
from diffparams._utils.pytrees import PyTree

OnUse = Callable[[Use, BlockLayout, Tensor], None]

_SPLITS = {
    torch.chunk,
    torch.split,
    torch.split_with_sizes,
    Tensor.chunk,
    Tensor.split,
    Tensor.split_with_sizes,
}


def observe_uses(parameters: Mapping[str, Tensor], on_use: OnUse) -> Watch:
    """Return a mode that calls `on_use(use, layout, result)` after each use of a parameter."""
    observer = _Observer(parameters, on_use)
    return Watch(after=observer.after_op, inside_attention=True)


class _Origin(NamedTuple):
    """The parameter of which a watched tensor is a piece, and the piece's first row in it."""

    name: str
    start: int


class _Observer:
    def __init__(self, parameters: Mapping[str, Tensor], on_use: OnUse) -> None:
        self._finder = UseFinder(list(parameters.values()))
        self._origins = [_Origin(name=name, start=0) for name in parameters]
        self._on_use = on_use

    def after_op(
        self, func: TorchFunction, args: Arguments, kwargs: Keywords, result: PyTree
    ) -> None:
        use = self._finder.find(func, args, kwargs)
        if use is not None:
            self._on_use(use, self._layout_of(use), result)
            return
        if not args:
            return
        slot = self._finder.slot_of(args[0])
        if slot is None:
            return

        self._finder.follow(func, args, kwargs, result)
        # Cross-attention cuts one weight into the projections of queries, keys and values.
        if func in _SPLITS:
            dim = args[2] if len(args) > 2 else kwargs.get("dim", 0)
            if dim == 0:
                self._watch_pieces(result, slot, offset=0)
        elif func is Tensor.__getitem__ and isinstance(args[1], slice):
            first, _, stride = args[1].indices(len(args[0]))
            if stride == 1:
                self._watch_pieces([result], slot, offset=first)

    def _watch_pieces(self, pieces: Iterable[Tensor], slot: int, *, offset: int) -> None:
        """Watch consecutive pieces of the tensor in `slot`, from its row `offset` on."""
        whole = self._origins[slot]
        start = whole.start + offset
        for piece in pieces:
            self._finder.add_weight(piece)
            self._origins.append(_Origin(name=whole.name, start=start))
            start += len(piece)

    def _layout_of(self, use: Use) -> BlockLayout:
        op = use.op
        origin = self._origins[use.slot]
        layout = BlockLayout(
            weight=origin.name,
            start=origin.start,
            stop=origin.start + len(use.weight),
            groups=op.groups if isinstance(op, Convolution) else 1,
            transposed=isinstance(op, Lookup) or op.transposed,
            lookup=isinstance(op, Lookup),
        )
        bias_slot = self._finder.slot_of(use.bias)
        # The bias of a transposed convolution has no entry for each row of its patches.
        if bias_slot is None or (isinstance(op, Convolution) and op.transposed):
            return layout
        bias = self._origins[bias_slot]
        return layout._replace(bias=bias.name, bias_start=bias.start)
