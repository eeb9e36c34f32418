"""Run a compiled CPU graph without Inductor's wrapper, and a loop of it in one native call.

The kernels are compiled side by side and kept on disk, with the wrapper if it calls torch.
"""

from __future__ import annotations

import sys

from diffparams._compile.native.cpu_loop.building import is_stored, runner
from diffparams._compile.native.cpu_loop.each import for_each
from diffparams._compile.native.cpu_loop.scalars import store_scalars
from diffparams._compile.native.cpu_loop.scatters import BACKWARD_DECOMPOSITIONS
from diffparams._compile.native.cpu_loop.sweep import BlockSweep

__all__ = [
    "BACKWARD_DECOMPOSITIONS",
    "BlockSweep",
    "available",
    "for_each",
    "is_stored",
    "runner",
    "store_scalars",
]


def available() -> bool:
    return sys.platform != "win32"
