"""Equivalent forms of the ops that torch cannot vectorise, trace or differentiate correctly.

- `mode` is the function mode. A *rewrite* is the form that it runs in place of one op, and the
  modules that are imported below each hold those of one family of ops.
- `uses/` finds the ops that read a weight, and `terms/` keeps their gradients as a `low_rank`.
- `recompute` trades memory for a second run. Under a transform, a checkpointed block runs again
  from what `op_recorder` has noted, without its Python code.
"""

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
