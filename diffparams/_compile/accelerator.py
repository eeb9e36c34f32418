"""The only way into `native/`."""

from diffparams._utils.accelerators import CPU_LOOP, CPU_MATMUL

__all__ = ["CPU_LOOP", "CPU_MATMUL"]
