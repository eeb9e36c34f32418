"""Matrix products for compiled CPU code: those of one client are too small or skinny for BLAS.

`products` puts the kernel of `matmul.h` into a graph, `orientation` chooses which way round each
product is computed, and `verification` compares both with torch.
"""

from __future__ import annotations

from diffparams._compile import backends
from diffparams._compile.build_request import BuildRequest
from diffparams._compile.native.cpu_matmul.orientation import orient
from diffparams._compile.native.cpu_matmul.products import DECOMPOSITIONS
from diffparams._compile.native.cpu_matmul.verification import agrees, check_kernels
from diffparams._torch.inductor import KernelBuilder, NativeCode

__all__ = ["agrees", "native_code"]


def native_code(request: BuildRequest, builder: KernelBuilder | None) -> NativeCode:
    """Compile the graph with our products, and raise if one of them differs from torch's."""
    request = request.record_again()
    orient(request.graph)
    code = backends.run_inductor(request, builder, DECOMPOSITIONS)
    check_kernels(code)
    return code
