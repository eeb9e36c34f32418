"""Prove that a traced backward pass is linear: a client's zero cotangent then adds nothing.

torch's own formulas all are. A custom one may add a penalty, or divide by the gradient's norm.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from diffparams._torch import faking

_TERMS = {
    (0,): (
        "_conj_physical _fft_c2c _fft_c2r _fft_r2c _to_copy _unsafe_view cat channel_shuffle clone "
        "col2im cumsum diag_embed div embedding flip gate gather im2col index index_select mean "
        "neg pixel_shuffle pixel_unshuffle repeat roll stack sum trace tril triu xlogy"
    ),
    (1,): "copy fill linalg_solve_triangular",
    (2,): "linalg_lu_solve",
    (0, 1): "add sub complex diagonal_scatter select_scatter slice_scatter",
    (0, 2): "constant_pad_nd index_put masked_fill masked_scatter",
    (0, 3): "index_add index_copy index_fill scatter scatter_add",
    (1, 2): "where",
}
"""These ops are linear in the arguments at such places together, if no other one varies."""
_SUMS = {name: places for places, names in _TERMS.items() for name in names.split()}
_RESAMPLING = ("adaptive_avg_pool", "avg_pool", "reflection_pad", "replication_pad", "upsample_")
"""So are all ops of these families in their first argument."""
_PRODUCTS = {"mul", "mm", "bmm", "mv", "dot", "convolution"}
"""These are linear in either of their first two arguments, if there is no bias."""
_ZEROS = {"zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"}
_FILLED = {"scalar_tensor": 0, "full": 1, "full_like": 1, "fill": 1, "new_full": 2}


def operands(node: fx.Node) -> list[fx.Node]:
    """The nodes whose values it reads."""
    found: list[fx.Node] = []
    fx.node.map_arg((node.args[_takes_only_a_shape(node) :], node.kwargs), found.append)
    return found


def _takes_only_a_shape(node: fx.Node) -> bool:
    """Whether the op ignores the values of its first argument."""
    name = _name(node)
    return name.startswith("new_") or name.endswith("_like") or name in ("copy", "fill", "zero")


def _name(node: fx.Node) -> str:
    """That of an op whose meaning is known, without its overload."""
    space, name, *_ = str(node.target).split(".") if faking.is_op(node.target) else ("", "")
    return name if space == "aten" or f"{space}.{name}" in ("prims.add", "diffparams.gate") else ""


def _is_zero(node: fx.Node) -> bool:
    name, args = _name(node), node.args
    return name in _ZEROS or (name in _FILLED and bool(args[_FILLED[name]] == 0))


def keeps_zero(node: fx.Node, varying: set[fx.Node], zeros: set[fx.Node]) -> bool:
    """Whether the op is linear in those of its operands that are `varying`."""
    if not (places := _places(node, varying)) or node.kwargs.keys() & {"rounding_mode", "reduce"}:
        return False

    def is_term(value: Any) -> bool:
        if isinstance(value, (list, tuple)):
            return all(map(is_term, value))
        return value in varying or value in zeros or (not isinstance(value, fx.Node) and not value)

    given, factors = dict(list(enumerate(node.args))[_takes_only_a_shape(node) :]), list[fx.Node]()
    terms = [given.pop(place, None) for place in places]
    fx.node.map_arg([*given.values(), *node.kwargs.values()], factors.append)
    return is_term(terms) and varying.isdisjoint(factors)


def _places(node: fx.Node, varying: set[fx.Node]) -> Sequence[int]:
    """The arguments in which together the op is linear; none if it is not known."""
    if (name := _name(node)) in _PRODUCTS:
        return [int(node.args[0] not in varying), 2]
    if node.target is operator.getitem or (name and faking.is_view(node.target)):
        return [0]
    if name.removesuffix("_data").endswith("_backward"):
        return [0] if faking.first_argument(node.target).startswith("grad") else []
    return [0] if name.lstrip("_").startswith(_RESAMPLING) else _SUMS.get(name, ())
