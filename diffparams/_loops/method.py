"""How a loop is differentiated."""

from diffparams._loops.loop import Method
from diffparams._loops.unroll import DEFAULT_METHOD, check_method

__all__ = ["DEFAULT_METHOD", "Method", "check_method"]
