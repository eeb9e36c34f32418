"""Ways to differentiate a loop, for the `method=` of `unroll`, `adapt` and `maml`."""

from diffparams._loops.method import Reverse
from diffparams._loops.methods.checkpoint import Checkpoint
from diffparams._loops.methods.forward import Forward
from diffparams._loops.methods.implicit import Implicit
from diffparams._loops.methods.truncate import Truncate

__all__ = ["Checkpoint", "Forward", "Implicit", "Reverse", "Truncate"]
