"""The former names of `call_context` and `fallbacks`, until their last caller has moved."""

from diffparams._utils.call_context import (
    CallContext,
    compiles_in_background,
    current,
    is_eager,
    is_tracing,
    keeps_graphs,
    probes,
    running,
)
from diffparams._utils.fallbacks import FallbackReason, Unsupported, raise_interruption

__all__ = [
    "FallbackReason",
    "Unsupported",
    "compiles_in_background",
    "current",
    "is_eager",
    "probes",
    "raise_interruption",
    "running",
]
Scope = CallContext
tracing = is_tracing
in_differentiable_scope = keeps_graphs
Unvectorisable = Unsafe = Unsupported
