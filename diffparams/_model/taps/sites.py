"""The gradient by a tensor as it is now, whatever is later written to it in place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from diffparams._torch import engine

_unheard: set[int] = set()


@contextlib.contextmanager
def unheard(loss: Tensor) -> Iterator[None]:
    """Keep a backward pass from `loss`, which is not the user's, from every listener."""
    pass_ids: list[int] = []

    def note(_: Tensor) -> None:
        pass_ids.append(engine.backward_pass_id())
        _unheard.update(pass_ids)

    try:
        with loss.register_hook(note):
            yield
    finally:
        _unheard.difference_update(pass_ids)


def _is_heard(grad: Tensor | None) -> bool:
    return grad is not None and not (_unheard and engine.backward_pass_id() in _unheard)


class Site:
    """Where in autograd's graph a tensor's gradient arrives. It holds none of the graph.

    A write in place leaves a tensor's present node in the graph, unless the tensor is a view: its
    node is then bypassed, and the gradient is found in that of its base.
    """

    def __init__(self, tensor: Tensor) -> None:
        base = engine.view_base(tensor)
        self._alias = None
        if base is not None and base.grad_fn is not None and base.dtype == tensor.dtype:
            self._alias, self._version = tensor.detach(), engine.version(tensor)
            self._own, self._base = _geometry(tensor), _geometry(base)

    def _sources(self, tensor: Tensor) -> list[Any]:
        return [tensor] if self._alias is None else [tensor, engine.view_base(tensor)]

    def _was_written(self) -> bool:
        return self._alias is not None and engine.version(self._alias) != self._version

    def edges(self, tensor: Tensor) -> list[Any]:
        """What to differentiate by, for `gradient`."""
        return list(map(get_gradient_edge, self._sources(tensor)))

    def gradient(self, grads: Sequence[Tensor | None]) -> Tensor | None:
        """The tensor's gradient, from those by `edges`."""
        if not self._was_written():
            return grads[0]
        return None if grads[1] is None else self._from_base(grads[1])

    def listen(self, tensor: Tensor, receive: Callable[[Tensor], None]) -> None:
        """Have each backward pass that reaches the tensor call `receive` with its gradient."""
        if tensor.is_leaf:
            # A leaf outlives its graph, and would keep the hook for good.
            def once(grad: Tensor) -> None:
                if _is_heard(grad):
                    handle.remove()
                    receive(grad)

            handle = tensor.register_hook(once)
            return

        def own(grad: Tensor) -> None:
            if _is_heard(grad) and not self._was_written():
                receive(grad)

        def of_base(grad: Tensor) -> None:
            if _is_heard(grad) and self._was_written():
                receive(self._from_base(grad))

        for source, hook in zip(self._sources(tensor), (own, of_base), strict=False):
            source.register_hook(hook)

    def _from_base(self, grad: Tensor) -> Tensor:
        (shape, strides, start), (base_shape, base_strides, base_start) = self._own, self._base
        if shape.numel() == base_shape.numel() and all(map(_is_dense, (self._own, self._base))):
            return grad.reshape(shape)
        # Offsets, not `as_strided`: under `vmap` the memory holds other clients' values too.
        places = _offsets(base_shape, base_strides, 0, grad.device).flatten()
        wanted = _offsets(shape, strides, start - base_start, grad.device)
        ordered, order = places.sort()
        return grad.flatten()[order[torch.searchsorted(ordered, wanted.flatten())]].reshape(shape)


_Geometry = tuple[torch.Size, tuple[int, ...], int]


def _geometry(tensor: Tensor) -> _Geometry:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def _is_dense(geometry: _Geometry) -> bool:
    shape, strides, _ = geometry
    return all(
        n == 1 or s == shape[i + 1 :].numel()
        for i, (n, s) in enumerate(zip(shape, strides, strict=True))
    )


def _offsets(shape: torch.Size, strides: Sequence[int], start: int, device: torch.device) -> Tensor:
    offsets = torch.full((), start, device=device)
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + stride * torch.arange(size, device=device)
    return offsets
