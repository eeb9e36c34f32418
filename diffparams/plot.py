"""Pictures of gradients and of autograd's graph. They need matplotlib: the extra `plot`.

Each function draws on `ax=`, or on a new figure, and returns the axes.
"""

from diffparams._tools.plots.clients import gram, norms
from diffparams._tools.plots.graph import graph
from diffparams._tools.plots.record import record
from diffparams._tools.plots.rollout import rollout

__all__ = ["gram", "graph", "norms", "record", "rollout"]
