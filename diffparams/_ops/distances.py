"""Vector norms and distances, whose second derivatives are missing, or NaN at zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import engine


def _root(total: Tensor, p: float = 2) -> Tensor:
    """`total ** (1 / p)`, whose derivatives are zero at zero, as the kernels' first one is."""
    zero = total <= 0
    return torch.where(zero, 0, torch.where(zero, 1, total) ** (1 / p))


def _remember(mode: Rewrites, norm: Tensor, square: Callable[[], Tensor], *inputs: Tensor) -> None:
    """A squared Euclidean norm is smooth at zero, where the chain rule through the root is not."""
    if all(x.dtype == norm.dtype for x in inputs):
        tensors = (norm, *inputs)
        mode.memo[id(norm)] = (tensors, square, list(map(engine.version, tensors)))


def _register_norm(op: Any, order_name: str) -> None:
    @rewrites(op)
    def rule(mode: Rewrites, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip((order_name, "dim", "keepdim"), args, strict=False)) | kwargs
        order, dim = named.get(order_name), named.get("dim")
        if not mode.exact or x is None or order not in (None, 2, "fro"):
            return NotImplemented
        norm = op(x, *args, **kwargs)
        axes = x.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
        if op is torch.linalg.norm and order == 2 and axes == 2:  # the spectral norm
            return norm
        shape = norm.shape
        if mode.orders > 2 and norm.dtype == x.dtype and named.get("out") is None:
            # The kernel's own formulas write in place, which a third derivative trips over.
            norm = _root((x * x).sum(dim).reshape(shape))
        _remember(mode, norm, lambda: (x * x).sum(dim).reshape(shape), x)
        return norm


_register_norm(Tensor.norm, "p")
_register_norm(torch.norm, "p")
_register_norm(torch.linalg.norm, "ord")
_register_norm(torch.linalg.vector_norm, "ord")


@rewrites(torch.dist, Tensor.dist)
def _dist(mode: Rewrites, input: Tensor, other: Tensor, p: float = 2) -> Any:
    if not mode.exact or p != 2:
        return NotImplemented
    norm = torch.dist(input, other)
    _remember(mode, norm, lambda: (input - other).square().sum(), input, other)
    return norm


@rewrites(Tensor.__pow__, Tensor.pow, torch.pow, Tensor.square, torch.square)
def _squared(mode: Rewrites, input: Any = None, exponent: Any = 2, **rest: Any) -> Any:
    if id(input) not in mode.memo or rest or isinstance(exponent, Tensor) or exponent != 2:
        return NotImplemented
    if input.is_sparse:
        return NotImplemented
    tensors, square, versions = mode.memo[id(input)]
    cut = not input.requires_grad and any(t.requires_grad for t in tensors)
    return NotImplemented if cut or versions != list(map(engine.version, tensors)) else square()


@rewrites(Tensor.__mul__, Tensor.mul, torch.mul)
def _times_itself(mode: Rewrites, input: Any = None, other: Any = None, **rest: Any) -> Any:
    return _squared(mode, input, **rest) if input is other else NotImplemented


def _lengths(mode: Rewrites, vectors: Tensor, p: float) -> Tensor:
    if p == 2:
        squares = vectors.square().sum(-1)
        _remember(mode, lengths := _root(squares), squares.clone, squares)
        return lengths
    if p in (0, 1, torch.inf):
        return torch.linalg.vector_norm(vectors, p, -1)
    zero = vectors == 0
    return _root(torch.where(zero, 0, torch.where(zero, 1, vectors).abs() ** p).sum(-1), p)


@rewrites(torch.cdist)
def _cdist(
    mode: Rewrites,
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Any:
    if not mode.exact or min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        return NotImplemented
    # Autocast runs the kernel in float32.
    x1, x2 = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (x1, x2))
    many = max(x1.shape[-2], x2.shape[-2]) > 25
    if p != 2 or not (many if compute_mode.endswith("necessary") else compute_mode[0] == "u"):
        return _lengths(mode, x1.unsqueeze(-2) - x2.unsqueeze(-3), p)
    # The kernel's own trade of precision for memory.
    with engine.without_autocast():
        squares = x1.square().sum(-1)[..., None] + x2.square().sum(-1)[..., None, :]
        squares = squares - 2 * x1 @ x2.mT
    _remember(mode, lengths := _root(squares), squares.clone, squares)
    return lengths


@rewrites(F.pdist)
def _pdist(mode: Rewrites, input: Tensor, p: float = 2.0) -> Any:
    if mode.ordinary or input.ndim != 2 or p < 0:
        return NotImplemented
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return _lengths(mode, input[first] - input[second], p)


def _directions(x: Tensor, dim: Any, eps: float) -> Tensor:
    squares = x.to(torch.promote_types(x.dtype, torch.float32)).square().sum(dim, keepdim=True)
    return (x / _root(squares).clamp(min=eps)).to(x.dtype)


@rewrites(F.normalize)
def _normalize(
    mode: Rewrites, input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None
) -> Any:
    if out is not None and not mode.ordinary:
        # Spectral norm's power iteration; no transform takes `out=`.
        return out.copy_(F.normalize(input.detach(), p, dim, eps))
    if out is not None or not mode.exact or p != 2 or not input.is_floating_point():
        return NotImplemented
    return _directions(input, dim, eps)


@rewrites(F.cosine_similarity)
def _cosine(mode: Rewrites, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    if not (mode.exact and x1.is_floating_point() and x2.is_floating_point()):
        return NotImplemented
    x1, x2 = torch.broadcast_tensors(x1, x2)
    return (_directions(x1, dim, eps) * _directions(x2, dim, eps)).sum(dim)
