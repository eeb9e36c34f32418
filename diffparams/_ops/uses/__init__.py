"""Find each use of a weight in a linear map, a convolution or a table lookup.

Tensors are followed, not modules, so a tied weight or one that a parent module reads gives one
`Use` each time. A use's input and the gradient of its output determine its part of the weight's
gradient, which is what factored gradients and K-FAC are made of.
"""

from diffparams._ops.uses.finder import GRAPH_ACCESS, UseFinder
from diffparams._ops.uses.use import Convolution, Linear, Lookup, Op, Use, channels_last, rows_of

__all__ = [
    "GRAPH_ACCESS",
    "Convolution",
    "Linear",
    "Lookup",
    "Op",
    "Use",
    "UseFinder",
    "channels_last",
    "rows_of",
]
