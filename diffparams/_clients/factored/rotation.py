"""EK-FAC's eigenvalues from factors, which are far cheaper to rotate than gradients."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._clients.factored.factors import Outer, Rows, Tied
from diffparams._clients.terms import Term
from diffparams._curvature.blocks import Layout
from diffparams._curvature.eigen import Basis


def rotated_squares(term: Term, bias: Tensor | None, layout: Layout, basis: Basis) -> Tensor | None:
    """The sum over the clients of `basis.rotated(layout.matrix(...)) ** 2`, if factors give it."""
    if not isinstance(term, (Outer, Rows, Tied)):
        return None
    height = term.height if isinstance(term, Rows) else term.left.shape[2]
    first, second = basis if layout.transposed else basis[::-1]
    if (layout.start, layout.stop, layout.groups) != (0, height, 1):
        return None
    if not isinstance(term, Outer) and (first is not None or bias is not None):
        return None
    if isinstance(term, Outer) and bias is not None:
        if bias.shape[1] != term[layout.transposed].shape[2]:
            return None
        term = _with_bias(term, bias, layout.transposed)
    turned = {"left": first, "right": second, "rows": second}
    sides = {
        k: getattr(term, k) @ q[0] for k, q in turned.items() if q is not None and k in term._fields
    }
    squares = term._replace(**sides).weighted_squares(term.right.new_ones(len(term.right)))
    return (squares.T if layout.transposed else squares)[None]


def _with_bias(term: Outer, bias: Tensor, transposed: bool) -> Outer:
    """One more row of the factors: the bias's gradient, for an input of 1 in one more column."""
    grads, inputs = term[::-1] if transposed else term
    grads, inputs = torch.cat([grads, bias[:, None]], 1), F.pad(inputs, (0, 1, 0, 1))
    inputs[:, -1, -1] = 1
    return Outer(inputs, grads) if transposed else Outer(grads, inputs)
