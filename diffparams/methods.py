"""Ways to differentiate a loop, for the `method=` of `unroll`, `adapt` and `maml`."""

from diffparams._unroll.reverse import Reverse

__all__ = ["Reverse"]
