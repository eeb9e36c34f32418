"""Per-client weights that are never formed: one shared matrix, plus a product of thin factors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffparams._clients.factored.factors import Outer
from diffparams._model import trees
from diffparams._ops.uses import TRANSPOSES
from diffparams._torch import faking, functorch
from diffparams._utils import objects

_FACTS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__
    for name in (
        *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "_version"),
        *("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse"),
    )
}
_BLIND = _FACTS | TRANSPOSES | {Tensor.untyped_storage}
"""The ops that read no value."""
_UNREADABLE = "This op needs the clients' own weights."


class Drift(NamedTuple):
    """The weights `base + change.dense()`, of which only the change has a client axis."""

    base: Tensor
    change: Outer

    def dense(self) -> Tensor:
        return torch.baddbmm(self.base, self.change.left.mT, self.change.right)

    def of_one(self) -> Tensor:
        """`dense` for one client, under `vmap`."""
        return self.base + self.change.left.mT @ self.change.right

    def correction(self, rows: Tensor, transposed: bool) -> Tensor:
        """What the change adds to one client's `Linear(transposed)` of `rows`."""
        outputs, inputs = self.change[::-1] if transposed else self.change
        return torch.mm(torch.mm(rows, inputs.t()), outputs)

    def stand_in(self) -> Tensor:
        """What the model holds instead."""
        return self.base.new_full((), torch.nan).expand_as(self.base).as_subclass(_Unreadable)


class _Unreadable(Tensor):
    """Stops the reads that pass no function mode, and so no `Guard`, such as TorchScript's."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not faking.is_view(func):
            raise RuntimeError(_UNREADABLE)
        views = super().__torch_dispatch__(func, types, args, kwargs or {})
        return trees.map_tensors(lambda view: view.as_subclass(cls), views)


class Guard(TorchFunctionMode):
    """The `Probe` that stops a pass in which an op would read one of the stand-ins at `slots`."""

    covers_params = False

    def __init__(self, slots: Sequence[int]) -> None:
        self._slots, self.tripped = slots, False

    def watch(self, params: list[Tensor]) -> Guard:
        self._storages = {functorch.storage_id(params[slot]) for slot in self._slots}
        return self

    def targets(self) -> list[Any]:
        return []

    def read(self, grads: Sequence[Tensor | None]) -> None:
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _BLIND:
            for value in objects.nested([args, kwargs], set()):
                if isinstance(value, Tensor) and functorch.storage_id(value) in self._storages:
                    self.tripped = True
                    raise RuntimeError(_UNREADABLE)
        return func(*args, **kwargs or {})
