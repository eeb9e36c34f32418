"""Attention, whose kernels have no batching rule, second derivative or `jvp`.

`rules` chooses a form for each call. A large problem runs in tiles (`tiled`), so that its scores
never exist all at once. Any other is built from plain ops (`composite`).
"""

from diffparams._ops.attention import multi_head  # noqa: F401
from diffparams._ops.attention.rules import in_training_loop

__all__ = ["in_training_loop"]
