"""Products with a sparse matrix whose entries are learned.

`sparse_coo_tensor` has no second derivative. So it leaves its entries in `mode.memo`, and a product
with the matrix is then computed from those.
"""

from __future__ import annotations

from types import NotImplementedType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import internals


class _SparseEntries(NamedTuple):
    """A sparse matrix, which the note keeps alive, and what it was made from."""

    matrix: Tensor
    indices: Tensor
    values: Tensor


@rewrites(torch.sparse_coo_tensor)
def _sparse_coo_tensor(mode: Rewrites, *args: Any, **kwargs: Any) -> Tensor | NotImplementedType:
    arguments = dict(zip(("indices", "values"), args, strict=False)) | kwargs
    indices = arguments.get("indices")
    values = arguments.get("values")
    if not (
        mode.beyond_one_backward and isinstance(indices, Tensor) and isinstance(values, Tensor)
    ):
        return NotImplemented
    matrix = torch.sparse_coo_tensor(*args, **kwargs)
    if values.requires_grad and matrix.ndim == 2 and values.ndim == 1:
        entries = _SparseEntries(matrix=matrix, indices=indices, values=values.to(matrix.dtype))
        mode.memo[id(matrix)] = entries
    return matrix


@rewrites(Tensor.coalesce)
def _coalesce(mode: Rewrites, matrix: Tensor) -> Tensor:
    coalesced = matrix.coalesce()
    entries = mode.memo.get(id(matrix))
    if isinstance(entries, _SparseEntries):
        mode.memo[id(coalesced)] = entries._replace(matrix=coalesced)
    return coalesced


@rewrites(internals.SPARSE_MM, torch.spmm, torch.mm, Tensor.mm, torch.matmul, Tensor.matmul)
def _product(mode: Rewrites, *args: Tensor, **kwargs: object) -> Tensor | NotImplementedType:
    if not mode.memo or len(args) != 2 or kwargs:
        return NotImplemented
    matrix, dense = args
    entries = mode.memo.get(id(matrix))
    if not isinstance(entries, _SparseEntries):
        return NotImplemented
    if dense.layout != torch.strided or dense.shape[:-1] != matrix.shape[1:]:
        return NotImplemented
    rows, columns = entries.indices
    zeros = dense.new_zeros(len(matrix), dense.shape[1])
    return zeros.index_add(0, rows, entries.values[:, None] * dense[columns])
