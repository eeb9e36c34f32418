"""Weights that are kept as a base, which many models can share, plus a thin `Change`.

Outside the user's code such a weight is just that pair. Inside, a `FactoredWeight` stands in the
module for it.
"""

from diffparams._ops.factored.change import Change
from diffparams._ops.factored.weight import (
    FactoredWeight,
    FactoredWeights,
    UseListener,
    with_formed,
)

__all__ = ["Change", "FactoredWeight", "FactoredWeights", "UseListener", "with_formed"]
