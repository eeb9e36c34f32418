"""Pictures of gradients and of autograd's graph. They need matplotlib: the extra `plot`.

Each function draws on `ax=`, or on a new figure, and returns the axes.
"""

from diffparams._tools.plots.gram import gram
from diffparams._tools.plots.graph import graph
from diffparams._tools.plots.losses import losses
from diffparams._tools.plots.norms import norms
from diffparams._tools.plots.record import record
from diffparams._tools.plots.rollout import rollout

__all__ = ["gram", "graph", "losses", "norms", "record", "rollout"]
