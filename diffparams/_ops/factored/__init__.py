"""Weights that are kept as a base, which many models can share, plus a thin `Change`.

The library passes such a weight around as just that pair. Two tensors without memory stand for it
where code expects a tensor: a `FactoredWeight` in the user's module, and a `FactoredValue` in an
update rule.
"""

from diffparams._ops.factored.change import Change
from diffparams._ops.factored.value import FactoredValue
from diffparams._ops.factored.weight import (
    FactoredWeight,
    FactoredWeights,
    UseListener,
    with_formed,
)

__all__ = [
    "Change",
    "FactoredValue",
    "FactoredWeight",
    "FactoredWeights",
    "UseListener",
    "with_formed",
]
