"""Random architectures, batch trees and chunk sizes, against a plain loop."""

import collections
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import diffparams as dp
from tests import oracles

SIZE = 4
"""Every layer maps `[examples, SIZE, SIZE]` to the same shape."""


class Around(nn.Module):
    def __init__(self, how, *layers):
        super().__init__()
        self.how, self.layers = how, nn.ModuleList(layers)

    def forward(self, x):
        return self.how(x, *self.layers)


LAYERS = {
    "linear": lambda: nn.Linear(SIZE, SIZE),
    "frozen": lambda: nn.Linear(SIZE, SIZE).requires_grad_(False),
    "conv": lambda: nn.Conv1d(SIZE, SIZE, 3, padding=1, groups=2),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(SIZE, SIZE)),
    "batch_norm": lambda: nn.BatchNorm1d(SIZE),
    "layer_norm": lambda: nn.LayerNorm(SIZE),
    "group_norm": lambda: nn.GroupNorm(2, SIZE),
    "gelu": nn.GELU,
    "prelu": nn.PReLU,
    "gru": lambda: Around(lambda x, gru: gru(x)[0], nn.GRU(SIZE, SIZE, batch_first=True)),
    "attention": lambda: nn.TransformerEncoderLayer(SIZE, 2, SIZE, 0.0, batch_first=True),
}
JOINS = {
    "sequence": lambda x, a, b: b(a(x)),
    "residual": lambda x, a, b: b(x + a(x)),
    "product": lambda x, a, b: a(x) * b(x).tanh(),
    "twice": lambda x, a, b: a(b(a(x).tanh())),
    "unused": lambda x, a, b: a(x),
    "checkpoint": lambda x, a, b: b(checkpoint(a, x, use_reentrant=False)),
}
PLANS = st.recursive(
    st.sampled_from(list(LAYERS)),
    lambda plans: st.tuples(st.sampled_from(list(JOINS)), plans, plans),
    max_leaves=4,
)
Pair = collections.namedtuple("Pair", "first second")
TREES = st.lists(
    st.sampled_from(
        [
            (lambda x: [None, x], lambda tree: tree[1]),
            (lambda x: {"z": x, "a": "text"}, lambda tree: tree["z"]),
            (lambda x: Pair((), x), lambda tree: tree.second),
            (lambda x: collections.UserDict(item=x), lambda tree: tree["item"]),
        ]
    ),
    max_size=3,
)


def build(plan):
    if isinstance(plan, str):
        return LAYERS[plan]()
    return Around(JOINS[plan[0]], *map(build, plan[1:]))


def problem(plan, tree, clients, training):
    torch.manual_seed(0)
    net = nn.Sequential(build(plan), nn.Linear(SIZE, 2)).double().train(training)
    inputs = torch.randn(clients, 3, SIZE, SIZE, dtype=torch.float64)
    batches = [functools.reduce(lambda x, kind: kind[0](x), tree, x) for x in inputs]

    def loss(net, batch):
        x = functools.reduce(lambda x, kind: kind[1](x), tree[::-1], batch)
        return (net(x) - x[..., :2]).square().mean()

    return loss, net, batches


SETTINGS = {
    "plan": PLANS,
    "tree": TREES,
    "clients": st.integers(1, 4),
    "chunk_size": st.none() | st.integers(1, 5),
    "training": st.booleans(),
}


@given(**SETTINGS)
def test_client_grads_match_a_loop(plan, tree, clients, chunk_size, training):
    loss, net, batches = problem(plan, tree, clients, training)
    found = dp.client_grads(loss, net, dp.stack(batches), chunk_size=chunk_size)
    assert_close((found.losses, found.grads), oracles.plain_client_grads(loss, net, batches))


@pytest.mark.slow
@given(**SETTINGS, steps=st.integers(1, 2))
def test_meta_gradients_match_finite_differences(plan, tree, clients, chunk_size, training, steps):
    loss, net, batches = problem(plan, tree, clients, training)
    support, query = dp.stack(batches), dp.stack(batches[::-1])
    sgd = functools.partial(torch.optim.SGD, lr=0.05)
    updater = dp.updaters.SGD(0.05)
    tasks = dp.maml(loss, net, updater, support, query, steps=steps, chunk_size=chunk_size)
    oracles.assert_gradient(
        tasks.losses.sum(),
        lambda: oracles.plain_maml_losses(loss, net, sgd, batches, batches[::-1], steps).sum(),
        oracles.trainable(net).values(),
        rtol=1e-5,
        atol=1e-7,
    )
