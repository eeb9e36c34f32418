"""Teach `_utils/cells` and IPython about Models and results. Importing this registers them."""

from diffparams._tools.views import factors, ipython, models, results
from diffparams._utils.tracebacks import running_shell

__all__ = ["factors", "ipython", "models", "results"]

if (_shell := running_shell()) is not None:
    ipython.extend(_shell)
