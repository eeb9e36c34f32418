"""EK-FAC's eigenvalues from low-rank gradients, which are far cheaper to rotate than dense ones."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._curvature.eigen import Eigenbasis
from diffparams._curvature.layout import BlockLayout
from diffparams._ops import terms
from diffparams._ops.terms import Compact, Dense, LowRank, Rows, Tied


def rotated_squares(
    term: Compact,
    bias_grads: Tensor | None,
    layout: BlockLayout,
    basis: Eigenbasis,
    weights: Tensor,
) -> Tensor | None:
    """Return the weighted sum of the squares of a block's rotated gradients.

    The result is None where the factors cannot give it, and the gradients must be formed.

    Args:
        term: The gradients of the block's weight.
        bias_grads: Those of its bias, `[clients, outputs]`, if it has one.
    """
    if isinstance(term, Dense) or not _covers_whole_weight(layout, term):
        return None
    if layout.transposed:
        row_basis = basis.inputs
        column_basis = basis.outputs
    else:
        row_basis = basis.outputs
        column_basis = basis.inputs

    rotated: Compact
    if isinstance(term, LowRank):
        if bias_grads is not None:
            with_bias = _append_bias(term, bias_grads, transposed=layout.transposed)
            if with_bias is None:
                return None
            term = with_bias
        rotated = _rotate_low_rank(term, row_basis, column_basis)
    elif row_basis is not None or bias_grads is not None:
        # A rotation of a table's rows would spread each lookup over all of them.
        return None
    elif isinstance(term, Rows):
        rotated = _rotate_rows(term, column_basis)
    else:
        linear = _rotate_low_rank(term.linear, None, column_basis)
        rotated = Tied(linear=linear, lookup=_rotate_rows(term.lookup, column_basis))

    squares = terms.weighted_squares(rotated, weights)
    if layout.transposed:
        squares = squares.T
    return squares[None]


def _covers_whole_weight(layout: BlockLayout, term: LowRank | Rows | Tied) -> bool:
    if isinstance(term, Tied):
        term = term.lookup
    if isinstance(term, Rows):
        height = term.height
    else:
        height = term.left.shape[1]
    return layout.start == 0 and layout.stop == height and layout.groups == 1


def _rotate_low_rank(
    term: LowRank, row_basis: Tensor | None, column_basis: Tensor | None
) -> LowRank:
    left = _rotate(term.left.mT, row_basis).mT
    return LowRank(left=left, right=_rotate(term.right, column_basis))


def _rotate_rows(term: Rows, column_basis: Tensor | None) -> Rows:
    return term._replace(rows=_rotate(term.rows, column_basis))


def _rotate(rows: Tensor, vectors: Tensor | None) -> Tensor:
    """Express `rows` in the one group of `vectors`. None stands for the identity."""
    if vectors is None:
        return rows
    return rows @ vectors[0]


def _append_bias(term: LowRank, bias_grads: Tensor, *, transposed: bool) -> LowRank | None:
    """Give the factors one more row: the bias's gradient, for an input of 1 in one more column.

    The result is None if the layer uses only a part of the bias.
    """
    if transposed:
        inputs = term.left.mT
        output_grads = term.right
    else:
        inputs = term.right
        output_grads = term.left.mT
    if bias_grads.shape[1] != output_grads.shape[2]:
        return None

    output_grads = torch.cat([output_grads, bias_grads[:, None]], dim=1)
    inputs = F.pad(inputs, (0, 1, 0, 1))
    inputs[:, -1, -1] = 1
    if transposed:
        return LowRank(left=inputs.mT, right=output_grads)
    return LowRank(left=output_grads.mT, right=inputs)
