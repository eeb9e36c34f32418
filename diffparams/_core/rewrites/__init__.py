"""Equivalent forms of the ops that torch cannot vectorise, trace or differentiate correctly."""

from diffparams._core.rewrites import (  # noqa: F401  (importing them registers their rules)
    activations,
    attention,
    autocast,
    distances,
    embedding,
    introspection,
    linalg,
    losses,
    norms,
    recurrent,
    reductions,
    sampling,
    writes,
)
from diffparams._core.rewrites.layers import prepare
from diffparams._core.rewrites.mode import HigherOrder, Rewrites

__all__ = ["HigherOrder", "Rewrites", "prepare"]
