"""Vector norms and distances, whose second derivatives are missing, or NaN at zero.

A squared Euclidean norm is smooth at zero, where the chain rule through the root is not. So each
norm leaves a note in `mode.memo`, and squaring the norm then goes around the root.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._ops.watch import TorchFunction
from diffparams._torch import engine
from diffparams._utils.numerics import widen

_MOST_POINTS_WITHOUT_PRODUCT = 25
"""With more points than this, `torch.cdist` by default takes a matrix product."""


class _KnownSquare(NamedTuple):
    """How to square a norm without its root.

    Attributes:
        tensors: The norm and its inputs, which the note keeps alive.
        versions: Their versions when the norm was taken.
    """

    compute: Callable[[], Tensor]
    tensors: tuple[Tensor, ...]
    versions: list[int]


def _note_square(
    mode: Rewrites, norm: Tensor, compute: Callable[[], Tensor], *inputs: Tensor
) -> None:
    tensors = (norm, *inputs)
    if any(tensor.is_inference() for tensor in tensors):
        # Their writes are not counted.
        return
    if all(input.dtype == norm.dtype for input in inputs):
        versions = list(map(engine.version, tensors))
        mode.memo[id(norm)] = _KnownSquare(compute=compute, tensors=tensors, versions=versions)


@rewrites(Tensor.__pow__, Tensor.pow, torch.pow, Tensor.square, torch.square)
def _squared(
    mode: Rewrites, input: object = None, exponent: object = 2, **others: object
) -> Tensor | NotImplementedType:
    note = mode.memo.get(id(input))
    if not isinstance(note, _KnownSquare) or others:
        return NotImplemented
    if isinstance(exponent, Tensor) or exponent != 2:
        return NotImplemented
    norm, *inputs = note.tensors
    is_detached = not norm.requires_grad and any(tensor.requires_grad for tensor in inputs)
    if is_detached or note.versions != list(map(engine.version, note.tensors)):
        return NotImplemented
    return note.compute()


@rewrites(Tensor.__mul__, Tensor.mul, torch.mul)
def _times_itself(
    mode: Rewrites, input: object = None, other: object = None, **others: object
) -> Tensor | NotImplementedType:
    if input is not other:
        return NotImplemented
    return _squared(mode, input, **others)


def _root(total: Tensor, p: float = 2) -> Tensor:
    """Return `total ** (1 / p)`, with derivatives of zero at zero, as the kernels' first one is."""
    is_zero = total <= 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, total) ** (1 / p))


def _noted_root(mode: Rewrites, squares: Tensor) -> Tensor:
    lengths = _root(squares)
    _note_square(mode, lengths, squares.clone, squares)
    return lengths


def _count_axes(x: Tensor, dim: int | Sequence[int] | None) -> int:
    if dim is None:
        return x.ndim
    return 1 if isinstance(dim, int) else len(dim)


def _register_norm(op: TorchFunction, order_name: str) -> None:
    @rewrites(op)
    def rule(
        mode: Rewrites, x: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor | NotImplementedType:
        options = dict(zip((order_name, "dim", "keepdim"), args, strict=False)) | kwargs
        order = options.get(order_name)
        dim = options.get("dim")
        if not mode.beyond_one_backward or x is None or order not in (None, 2, "fro"):
            return NotImplemented
        norm = op(x, *args, **kwargs)
        is_spectral = op is torch.linalg.norm and order == 2 and _count_axes(x, dim) == 2
        if is_spectral:
            return norm
        shape = norm.shape

        def sum_of_squares() -> Tensor:
            return (x * x).sum(dim).reshape(shape)

        if mode.orders > 2 and norm.dtype == x.dtype and options.get("out") is None:
            # The kernel's formulas write in place, which a third derivative trips over.
            norm = _root(sum_of_squares())
        _note_square(mode, norm, sum_of_squares, x)
        return norm


_register_norm(Tensor.norm, "p")
_register_norm(torch.norm, "p")
_register_norm(torch.linalg.norm, "ord")
_register_norm(torch.linalg.vector_norm, "ord")


@rewrites(torch.dist, Tensor.dist)
def _dist(
    mode: Rewrites, input: Tensor, other: Tensor, p: float = 2
) -> Tensor | NotImplementedType:
    if not mode.beyond_one_backward or p != 2:
        return NotImplemented
    norm = torch.dist(input, other)
    _note_square(mode, norm, lambda: (input - other).square().sum(), input, other)
    return norm


def _lengths(mode: Rewrites, vectors: Tensor, p: float) -> Tensor:
    """Return the `p`-norms over the last axis."""
    if p == 2:
        return _noted_root(mode, vectors.square().sum(-1))
    if p in (0, 1, torch.inf):
        return torch.linalg.vector_norm(vectors, p, -1)
    is_zero = vectors == 0
    powers = torch.where(is_zero, 0, torch.where(is_zero, 1, vectors).abs() ** p)
    return _root(powers.sum(-1), p)


@rewrites(torch.cdist)
def _cdist(
    mode: Rewrites,
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor | NotImplementedType:
    if (
        not mode.beyond_one_backward
        or min(x1.ndim, x2.ndim) < 2
        or x1.shape[-1] != x2.shape[-1]
        or p < 0
    ):
        return NotImplemented
    # Autocast runs the kernel in float32.
    x1 = widen(x1)
    x2 = widen(x2)
    if compute_mode == "use_mm_for_euclid_dist_if_necessary":
        takes_product = max(x1.shape[-2], x2.shape[-2]) > _MOST_POINTS_WITHOUT_PRODUCT
    else:
        takes_product = compute_mode == "use_mm_for_euclid_dist"
    if p != 2 or not takes_product:
        return _lengths(mode, x1.unsqueeze(-2) - x2.unsqueeze(-3), p)
    # This is the kernel's trade of precision for memory.
    with engine.without_autocast():
        squares = x1.square().sum(-1)[..., None] + x2.square().sum(-1)[..., None, :]
        squares = squares - 2 * x1 @ x2.mT
    return _noted_root(mode, squares)


@rewrites(F.pdist)
def _pdist(mode: Rewrites, input: Tensor, p: float = 2.0) -> Tensor | NotImplementedType:
    if mode.ordinary or input.ndim != 2 or p < 0:
        return NotImplemented
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return _lengths(mode, input[first] - input[second], p)


def _unit_vectors(x: Tensor, dim: int, eps: float) -> Tensor:
    squares = widen(x).square().sum(dim, keepdim=True)
    return (x / _root(squares).clamp(min=eps)).to(x.dtype)


@rewrites(F.normalize)
def _normalize(
    mode: Rewrites,
    input: Tensor,
    p: float = 2.0,
    dim: int = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
) -> Tensor | NotImplementedType:
    if out is not None and not mode.ordinary:
        # Spectral norm's power iteration passes `out=`, which no transform takes.
        return out.copy_(F.normalize(input.detach(), p, dim, eps))
    if out is not None or not mode.beyond_one_backward or p != 2 or not input.is_floating_point():
        return NotImplemented
    return _unit_vectors(input, dim, eps)


@rewrites(F.cosine_similarity)
def _cosine_similarity(
    mode: Rewrites, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8
) -> Tensor | NotImplementedType:
    if not (mode.beyond_one_backward and x1.is_floating_point() and x2.is_floating_point()):
        return NotImplemented
    x1, x2 = torch.broadcast_tensors(x1, x2)
    return (_unit_vectors(x1, dim, eps) * _unit_vectors(x2, dim, eps)).sum(dim)
