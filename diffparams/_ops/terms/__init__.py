"""Per-client gradients in their smallest form, and the algebra that needs no larger one.

One parameter's gradients for some clients are a sum of *terms*. A term is `Dense`, or else holds
the inputs and the output gradients of the parameter's uses, which are often far smaller. Every
tensor of a term has the clients along axis 0.
"""

from diffparams._ops.low_rank import LowRank
from diffparams._ops.terms.gram_matrix import gram
from diffparams._ops.terms.kinds import Compact, Dense, Patches, Rows, Term, Terms, Tied
from diffparams._ops.terms.norms import SquaredNorms, squared_norms
from diffparams._ops.terms.products import dots, weighted_squares, weighted_sums
from diffparams._ops.terms.structure import (
    block_entries,
    client_count,
    in_blocks,
    map_tensors,
    merge_clients,
    select,
    tensors,
    widen,
)
from diffparams._ops.terms.sums import accumulate, add_to, compact, dense, weighted_sum, write_to

__all__ = [
    "Compact",
    "Dense",
    "LowRank",
    "Patches",
    "Rows",
    "SquaredNorms",
    "Term",
    "Terms",
    "Tied",
    "accumulate",
    "add_to",
    "block_entries",
    "client_count",
    "compact",
    "dense",
    "dots",
    "gram",
    "in_blocks",
    "map_tensors",
    "merge_clients",
    "select",
    "squared_norms",
    "tensors",
    "weighted_squares",
    "weighted_sum",
    "weighted_sums",
    "widen",
    "write_to",
]
