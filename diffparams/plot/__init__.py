"""Pictures of gradients and of autograd's graph. They need matplotlib: the extra `plot`.

Each function draws on `ax=`, or on a new figure, and returns the axes.
"""

from diffparams.plot._clients import gram, norms
from diffparams.plot._graph import graph
from diffparams.plot._rollout import rollout

__all__ = ["gram", "graph", "norms", "rollout"]
