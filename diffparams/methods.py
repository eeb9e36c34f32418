"""Ways to differentiate a loop, for the `method=` of `unroll`, `adapt` and `maml`."""

from diffparams._unroll.checkpoint import Checkpoint
from diffparams._unroll.forward import Forward
from diffparams._unroll.implicit import Implicit
from diffparams._unroll.reverse import Reverse
from diffparams._unroll.truncate import Truncate

__all__ = ["Checkpoint", "Forward", "Implicit", "Reverse", "Truncate"]
