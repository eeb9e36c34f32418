"""Equivalent forms of the ops that torch cannot vectorise, trace or differentiate correctly."""

from diffparams._core.rewrites import (  # noqa: F401  (importing them registers their rules)
    attention,
    autocast,
    embedding,
    introspection,
    losses,
    norms,
    ops,
    recurrent,
)
from diffparams._core.rewrites.mode import Rewrites
from diffparams._core.rewrites.norms import prepare

__all__ = ["Rewrites", "prepare"]
