"""The gradient by a tensor as it is now, whatever is later written to it in place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from diffparams._torch import engine

_unheard: set[int] = set()
"""The ids of the running backward passes that are the library's, and not the user's."""


@contextlib.contextmanager
def unheard(loss: Tensor) -> Iterator[None]:
    """Hide the backward passes from `loss` inside this block from every `Site.listen`."""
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
    if grad is None:
        return False
    return not _unheard or engine.backward_pass_id() not in _unheard


class _MemoryLayout(NamedTuple):
    """Where a tensor's entries lie in its storage."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> _MemoryLayout:
        return cls(shape=tensor.shape, strides=tensor.stride(), offset=int(tensor.storage_offset()))

    def is_contiguous(self) -> bool:
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            if size != 1 and stride != self.shape[axis + 1 :].numel():
                return False
        return True

    def addresses(self, device: torch.device) -> Tensor:
        """Return the place of each entry in the storage, as one vector."""
        addresses = torch.full((), self.offset, device=device)
        for size, stride in zip(self.shape, self.strides, strict=True):
            addresses = addresses[..., None] + stride * torch.arange(size, device=device)
        return addresses.flatten()


class Site:
    """Where in autograd's graph a tensor's gradient arrives. It holds none of the graph.

    A write in place leaves a tensor's present node in the graph, unless the tensor is a view: its
    node is then bypassed, and the gradient is found in that of its base.
    """

    def __init__(self, tensor: Tensor) -> None:
        base = engine.view_base(tensor)
        self._view: Tensor | None = None
        if base is not None and base.grad_fn is not None and base.dtype == tensor.dtype:
            self._view = tensor.detach()
            self._version = engine.version(tensor)
            self._layout = _MemoryLayout.of(tensor)
            self._base_layout = _MemoryLayout.of(base)

    def _base(self, tensor: Tensor) -> Tensor | None:
        if self._view is None:
            return None
        return engine.view_base(tensor)

    def _was_written(self) -> bool:
        return self._view is not None and engine.version(self._view) != self._version

    def edges(self, tensor: Tensor) -> list[GradientEdge]:
        """Return what to differentiate by: the tensor's edge, and for a view its base's."""
        base = self._base(tensor)
        if base is None:
            return [get_gradient_edge(tensor)]
        return [get_gradient_edge(tensor), get_gradient_edge(base)]

    def gradient(self, grads: Sequence[Tensor | None]) -> Tensor | None:
        """Return the tensor's gradient, given the gradients by its `edges`."""
        if not self._was_written():
            return grads[0]
        if grads[1] is None:
            return None
        return self._from_base(grads[1])

    def listen(self, tensor: Tensor, receive: Callable[[Tensor], None]) -> None:
        """Have each backward pass that reaches the tensor call `receive` with its gradient."""
        if tensor.is_leaf:
            # A leaf outlives its graph, and would keep the hook for good.
            def on_leaf_grad(grad: Tensor) -> None:
                if _is_heard(grad):
                    handle.remove()
                    receive(grad)

            handle = tensor.register_hook(on_leaf_grad)
            return

        def on_grad(grad: Tensor) -> None:
            if _is_heard(grad) and not self._was_written():
                receive(grad)

        def on_base_grad(grad: Tensor) -> None:
            if _is_heard(grad) and self._was_written():
                receive(self._from_base(grad))

        tensor.register_hook(on_grad)
        base = self._base(tensor)
        if base is not None:
            base.register_hook(on_base_grad)

    def _from_base(self, grad: Tensor) -> Tensor:
        """Pick the view's entries out of the gradient of its base."""
        view = self._layout
        base = self._base_layout
        if (
            view.shape.numel() == base.shape.numel()
            and view.is_contiguous()
            and base.is_contiguous()
        ):
            return grad.reshape(view.shape)
        # `as_strided` would not do: under `vmap` the memory holds other clients' values too.
        addresses, order = base.addresses(grad.device).sort()
        indices = order[torch.searchsorted(addresses, view.addresses(grad.device))]
        return grad.flatten()[indices].reshape(view.shape)
