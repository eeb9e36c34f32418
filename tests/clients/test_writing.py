"""Every way in which terms reach the result gives the plain loop's gradients."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import batches, loss
from tests.oracles import plain_client_grads


class Mixed(nn.Module):
    """Each kind of term, a sum of two kinds, and a parameter with none."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(70, 64), nn.Conv1d(2, 2, 3, padding=1)
        self.wide, self.norm = nn.Linear(64, 64), nn.LayerNorm(64)
        self.spare = nn.Parameter(torch.ones(65, 65))

    def forward(self, ids):
        h = self.wide(self.wide(self.conv(self.table(ids))).tanh())
        return F.linear(self.norm(h).mean(1), self.table.weight)


@pytest.mark.parametrize("sizes", [(3, 1, 4, 3, 2), (2, 1) * 8])
@pytest.mark.parametrize("separable", [False, True])
def test_scattered_and_packed_clients_overwrite_an_earlier_result(sizes, separable):
    net, data = Mixed().double(), [(torch.randint(70, (n, 2)), torch.arange(n)) for n in sizes]
    out = dp.client_grads(loss, net, dp.clients(data))
    out.flat().fill_(torch.nan)
    found = dp.client_grads(loss, net, dp.clients(data, separable=separable), out=out)
    assert_close((found.losses, found.grads), plain_client_grads(loss, net, data))


@pytest.mark.accelerator
@given(
    st.sampled_from(["Conv1d", "Conv2d", "Conv3d", "ConvTranspose2d"]),
    st.fixed_dictionaries(dict.fromkeys(["stride", "dilation", "groups"], st.integers(1, 2))),
)
def test_a_convolution_called_once_per_client_is_exact(kind, options):
    def loss(net, x):
        return net(x).sin().sum()

    # A client gets a call of its own from two million multiplications, which these just exceed.
    axes = int(kind[-2])
    side = {1: 400, 2: 12, 3: 4}[axes]
    if "Transpose" not in kind:
        side = (side - 1) * options["stride"] + 2 * options["dilation"] + 1
    net = getattr(nn, kind)(32, 64, 3, **options).double()
    data = torch.randn(3, 2, 32, *[side] * axes).double()
    found = dp.client_grads(loss, net, data, vmap=True, chunk_size=3)
    assert_close(found.grads, plain_client_grads(loss, net, list(data))[1])


@pytest.mark.parametrize("separable", [False, True])
def test_a_nan_stays_with_its_client(separable):
    shared = nn.Linear(20, 20)
    net = nn.Sequential(nn.Linear(17, 20), shared, nn.Tanh(), shared, nn.Linear(20, 3)).double()
    data = batches(3, 100, 1, 3, 7, example=(17,))
    data[3][0][1, 0] = torch.nan
    found = dp.client_grads(loss, net, dp.clients(data, separable=separable))
    assert_close((found.losses, found.grads), plain_client_grads(loss, net, data), equal_nan=True)
