"""Products with a sparse matrix whose entries are learned."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import internals


@rewrites(torch.sparse_coo_tensor)
def _sparse(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
    """It has no second derivative, so a product with it is taken from its entries."""
    given = dict(zip(("indices", "values"), args, strict=False)) | kwargs
    indices, values = given.get("indices"), given.get("values")
    if not (mode.exact and isinstance(indices, Tensor) and isinstance(values, Tensor)):
        return NotImplemented
    matrix = torch.sparse_coo_tensor(*args, **kwargs)
    if values.requires_grad and matrix.ndim == 2 and values.ndim == 1:
        mode.memo[id(matrix)] = matrix, indices, values.to(matrix.dtype)
    return matrix


@rewrites(Tensor.coalesce)
def _coalesced(mode: Rewrites, matrix: Tensor) -> Tensor:
    result = matrix.coalesce()
    if id(matrix) in mode.memo and matrix.is_sparse:
        mode.memo[id(result)] = result, *mode.memo[id(matrix)][1:]
    return result


def _register_product(op: Any) -> None:
    @rewrites(op)
    def rule(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and id(args[0]) in mode.memo and args[0].is_sparse and not kwargs:
            (matrix, (rows, columns), values), dense = mode.memo[id(args[0])], args[1]
            if dense.layout == torch.strided and dense.shape[:-1] == matrix.shape[1:]:
                zeros = dense.new_zeros(len(matrix), dense.shape[1])
                return zeros.index_add(0, rows, values[:, None] * dense[columns])
        return NotImplemented


for _op in (internals.SPARSE_MM, torch.spmm, torch.mm, Tensor.mm, torch.matmul, Tensor.matmul):
    _register_product(_op)
