"""Small float64 models and batches for the tests of the client verbs."""

import torch
import torch.nn.functional as F
from torch import nn


def loss(net, batch):
    x, y = batch
    return F.cross_entropy(net(x), y)


def mlp(*middle, width=12):
    """Wide enough that a few examples' factors are smaller than a gradient."""
    return nn.Sequential(nn.Linear(10, width), *middle, nn.Tanh(), nn.Linear(width, 3)).double()


def batch(*shape, example=(10,)):
    return torch.randn(*shape, *example, dtype=torch.float64), torch.randint(3, shape)


def batches(*sizes, example=(10,)):
    return [batch(size, example=example) for size in sizes]


def as_matrix(grads):
    return torch.cat([grad.reshape(len(grad), -1) for grad in grads.values()], 1)
