"""Differentiable optimisers: `torch.optim`'s, with its names and defaults, and learned ones."""

from diffparams.updaters._adam import Adam, Adamax, AdamW, NAdam, RAdam
from diffparams.updaters._adaptive import Adadelta, Adagrad, RMSprop, Rprop
from diffparams.updaters._celo import Celo
from diffparams.updaters._clip import Clip
from diffparams.updaters._export import to_torch
from diffparams.updaters._import import from_torch
from diffparams.updaters._learned import Coordinatewise, MetaSGD
from diffparams.updaters._matrix import Adafactor, Muon
from diffparams.updaters._networks import LSTM, MLP
from diffparams.updaters._sgd import ASGD, SGD

__all__ = [
    "ASGD",
    "LSTM",
    "MLP",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Celo",
    "Clip",
    "Coordinatewise",
    "MetaSGD",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "from_torch",
    "to_torch",
]
