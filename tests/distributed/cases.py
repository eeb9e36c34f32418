"""Problems that every rank builds alike from one seed, and each rank's share of them."""

import contextlib
from unittest import mock

import optree
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import diffparams as dp

CLIENTS = 5
SPLITS = {
    "unequal": {2: [4, 1], 3: [1, 3, 1]},
    "first idle": {2: [0, 5], 3: [0, 2, 3]},
    "last idle": {2: [5, 0], 3: [5, 0, 0]},
}


class Net(nn.Module):
    """With buffers, a frozen parameter and an unused one."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.unused = nn.Parameter(torch.randn(2))
        self.first.bias.requires_grad_(False)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh())


def loss(net, batch, scale=1.0):
    x, y = batch
    return scale * F.mse_loss(net(x), y)


def data(*shape):
    shape = shape or (CLIENTS, 4)
    return torch.randn(*shape, 3), torch.randn(*shape, 2)


def share(group, split="unequal"):
    """This rank's clients, as a slice."""
    counts = SPLITS[split][group.size()] if isinstance(split, str) else split
    start = sum(counts[: group.rank()])
    return slice(start, start + counts[group.rank()])


def cut(tree, own):
    return optree.tree_map(lambda tensor: tensor[own], tree, namespace="diffparams")


def same(found, expected):
    """To 1e-10, with the same structure and dtypes."""
    ours, spec = optree.tree_flatten(found, namespace="diffparams")
    theirs, other = optree.tree_flatten(expected, namespace="diffparams")
    assert spec.paths() == other.paths()
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-10)


def taken_grads(*tensors):
    """Their `.grad`, which is then cleared."""
    grads = [tensor.grad for tensor in tensors]
    for tensor in tensors:
        tensor.grad = None
    return grads


def small_round(group, net=None, loss=loss, **options):
    """Two clients on each rank."""
    batches = options.pop("batches", None) or data(2, 4)
    updater = options.pop("updater", dp.updaters.SGD(0.1))
    return dp.federated_round(loss, net or Net(), updater, batches, group=group, **options)


@contextlib.contextmanager
def collectives():
    """The names of the collectives that are made inside."""
    made = []

    def counted(name, original):
        return lambda *args, **kwargs: made.append(name) or original(*args, **kwargs)

    with contextlib.ExitStack() as patches:
        for name in ("all_reduce", "all_gather", "broadcast", "barrier", "all_gather_object"):
            patches.enter_context(mock.patch.object(dist, name, counted(name, getattr(dist, name))))
        yield made
