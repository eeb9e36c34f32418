"""Tensors that have a shape and no memory."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils import _pytree

_ATTRIBUTES = "shape ndim dtype device layout itemsize is_cpu is_cuda is_mps is_meta is_sparse"
_METHODS = "size dim numel nelement element_size is_complex is_floating_point is_inference __len__"

FACTS = frozenset(
    [
        *(vars(Tensor.__base__)[name].__get__ for name in f"{_ATTRIBUTES} is_nested".split()),
        *(getattr(Tensor, name) for name in _METHODS.split()),
        Tensor.__hash__,
        Tensor.untyped_storage,
        torch.is_complex,
        torch.is_floating_point,
        torch.numel,
    ]
)
"""The functions that torch can answer for a HollowTensor. Its storage is empty, and its own."""

REQUIRES_GRAD = vars(Tensor.__base__)["requires_grad"].__get__


class HollowTensor(Tensor):
    """A subclass gives it a meaning by `__torch_function__`. No kernel can read it."""

    @classmethod
    def of_shape(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        """Return an instance without attributes."""
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @staticmethod
    def answering_facts() -> contextlib.AbstractContextManager[object]:
        """Return a context in which torch answers the `FACTS` at once, and modes still see ops."""
        return torch._C.DisableTorchFunctionSubclass()

    def pose_as_parameter(self) -> None:
        """Make `isinstance(self, nn.Parameter)` true."""
        self._is_param = True

    def read_natively(self) -> NoReturn:
        """Raise the error for an op that has passed by `__torch_function__`, as a script's does."""
        raise RuntimeError(f"A kernel was given a {type(self).__name__}, which has no memory.")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = _pytree.tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, cls)).read_natively()
