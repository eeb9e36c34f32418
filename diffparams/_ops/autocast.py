"""Autocast under `vmap`, whose batching rules split an op before autocast has seen it whole.

`CASTS` does to the arguments of such an op what autocast would have done.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import NotImplementedType
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import CASTS, Rewrites, rewrites
from diffparams._ops.watch import TorchFunction
from diffparams._torch import engine
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree

Argument = TypeVar("Argument")


def lowered(value: Argument) -> Argument:
    """Return an argument as autocast hands it to a matrix product or a convolution."""
    if isinstance(value, Tensor) and _is_cast(value):
        return cast(Argument, value.to(torch.get_autocast_dtype(value.device.type)))
    return value


def lowered_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype of `lowered(tensor)`."""
    if _is_cast(tensor):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear` under autocast, for use inside other rules, where the mode is off."""
    return F.linear(lowered(x), lowered(weight), lowered(bias))


def _is_cast(tensor: Tensor) -> bool:
    """Return whether autocast is on, and may change the dtype of `tensor`."""
    return (
        engine.any_autocast()
        and tensor.is_floating_point()
        and tensor.dtype != torch.float64
        and torch.is_autocast_enabled(tensor.device.type)
    )


def _in_float32(device_types: tuple[str, ...], value: object) -> object:
    if isinstance(value, Tensor) and value.device.type in device_types and _is_cast(value):
        return value.float()
    return value


def _functions(names: str, *namespaces: object) -> list[TorchFunction]:
    """Return the functions that any of the `namespaces` has under any of the `names`."""
    return [
        getattr(namespace, name)
        for name in names.split()
        for namespace in namespaces
        if hasattr(namespace, name)
    ]


_PRODUCTS = [*_functions("mm bmm matmul addmm baddbmm addbmm", torch, Tensor), F.linear, F.prelu]
_LOSSES = _functions(
    "binary_cross_entropy_with_logits cdist cosine_embedding_loss cross_entropy "
    "hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss "
    "multilabel_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss "
    "triplet_margin_loss",
    F,
    torch,
)
_FLOAT32_ON_CUDA = _functions(
    "cosine_similarity dist log_softmax pdist softmax softmin softplus", F, torch, Tensor
)

CASTS.update(dict.fromkeys(_PRODUCTS, lowered))
CASTS.update(dict.fromkeys(_LOSSES, functools.partial(_in_float32, engine.AUTOCAST_DEVICES)))
CASTS.update(dict.fromkeys(_FLOAT32_ON_CUDA, functools.partial(_in_float32, ("cuda",))))


DtypePolicy = Callable[[list[Tensor]], torch.dtype | None]
"""From an op's floating arguments to the dtype that autocast gives them, or None for their own."""


def _low_precision(tensors: list[Tensor]) -> torch.dtype:
    return torch.get_autocast_dtype(tensors[0].device.type)


def _widest(tensors: list[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])


def _unchanged(tensors: list[Tensor]) -> None:
    return None


def _register_whole(op: TorchFunction, *, on_cpu: DtypePolicy, elsewhere: DtypePolicy) -> None:
    """Cast for an op whose batching rule calls other ops, which autocast would cast once more."""

    @rewrites(op)
    def rule(mode: Rewrites, *args: Any, **kwargs: Any) -> Tensor | NotImplementedType:
        if not (engine.any_autocast() and mode.batched):
            return NotImplemented
        leaves, spec = pytrees.flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and _is_cast(leaf)]
        if not tensors:
            return NotImplemented
        policy = on_cpu if tensors[0].is_cpu else elsewhere
        dtype = policy(tensors)
        if dtype is not None:
            casts = {id(tensor): tensor.to(dtype) for tensor in tensors}
            arguments: PyTree = spec.unflatten([casts.get(id(leaf), leaf) for leaf in leaves])
            args, kwargs = arguments
        with engine.without_autocast():
            return op(*args, **kwargs)


for _op in _functions("dot vdot", torch, Tensor):
    _register_whole(_op, on_cpu=_unchanged, elsewhere=_widest)
for _op in _functions("mv addmv addr", torch, Tensor):
    _register_whole(_op, on_cpu=_unchanged, elsewhere=_low_precision)
for _op in (torch.linalg.vecdot, torch.linalg.multi_dot):
    _register_whole(_op, on_cpu=_low_precision, elsewhere=_low_precision)
_register_whole(torch.tensordot, on_cpu=_low_precision, elsewhere=_widest)
