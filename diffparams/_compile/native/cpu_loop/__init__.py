"""Run a compiled CPU graph without Inductor's wrapper, and a loop of it in one native call.

`building` has Inductor write a graph's C++. `wrapper` reads from that which kernels run on which
buffers, `driver` writes the C++ that calls them, and `store` keeps the compiled libraries on disk.
`kernels` runs them once; `each` runs them for many clients, and `sweep` for many steps.
"""

from diffparams._compile.native.cpu_loop.building import build, is_stored
from diffparams._compile.native.cpu_loop.each import differentiate_each_client, for_each_client
from diffparams._compile.native.cpu_loop.scalars import store_scalars
from diffparams._compile.native.cpu_loop.scatters import BACKWARD_DECOMPOSITIONS
from diffparams._compile.native.cpu_loop.sweep import BlockSweep

__all__ = [
    "BACKWARD_DECOMPOSITIONS",
    "BlockSweep",
    "build",
    "differentiate_each_client",
    "for_each_client",
    "is_stored",
    "store_scalars",
]
