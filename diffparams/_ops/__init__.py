"""Equivalent forms of the ops that torch cannot vectorise, trace or differentiate correctly."""

# Importing a module of rules registers them.
from diffparams._ops import (  # noqa: F401
    activations,
    attention,
    autocast,
    backward,
    checkpoints,
    convolution,
    distances,
    embedding,
    indexing,
    introspection,
    linalg,
    losses,
    norms,
    recurrent,
    reductions,
    sampling,
    sparse,
    spellings,
    writes,
)
from diffparams._ops.checkpoints import in_recorded_block
from diffparams._ops.mode import Rewrites

__all__ = ["Rewrites", "in_recorded_block"]
