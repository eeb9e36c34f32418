"""The packing of separable clients."""

from diffparams._clients.factored.packing import packed

__all__ = ["available", "packed"]


def available() -> bool:
    return True
