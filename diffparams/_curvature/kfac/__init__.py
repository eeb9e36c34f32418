"""The K-FAC optimiser.

A `Collector` watches the module's passes, and adds up each block's moments. At a step those become
a `Batch` of factors and gradients, over all ranks if there is a group. A `Stepper` then updates the
running factors and their inverses (`blocks`), and lets `trust_region` decide how far to go.

The user's loss is taken to be a mean. Its addends, one for each prediction, are its *loss terms*.
"""

from diffparams._curvature.kfac.optimizer import KFAC

__all__ = ["KFAC"]
