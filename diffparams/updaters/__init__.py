"""Differentiable optimisers, with `torch.optim`'s names, arguments and defaults."""

from diffparams.updaters._adam import Adam, AdamW
from diffparams.updaters._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW"]
