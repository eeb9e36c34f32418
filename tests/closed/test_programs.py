"""Random programs of ops, views, writes, sharing and branches, on each verb and path."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.closed.verbs import VERBS, assert_right, data


def _through_a_reshape(net, x):
    h = x.clone()
    h.reshape(-1)[::3] = 0.5
    return h


def _through_a_slice(net, x):
    h = x.sin() + 1
    h[:, 1:3] += net.first(x)[:, :2]
    return h


def _into_zeros(net, x):
    h = torch.zeros(4, 4, dtype=x.dtype)
    h[1:] = x[:3]
    return h + x


def _into_a_buffer(net, x):
    net.total.add_(0.1)
    return x * net.total.clone()


def _caught(net, x):
    try:
        return x * (1 + bool(x[0, 0] > 0))
    except RuntimeError:
        return x


STEPS = {
    "linear": lambda net, x: net.first(x).tanh(),
    "tied": lambda net, x: net.tied(x),
    "transposed weight": lambda net, x: x @ net.first.weight,
    "listed weight": lambda net, x: x * net.listed[0],
    "convolution": lambda net, x: net.convolution(x[None])[0],
    "batch norm": lambda net, x: net.norm(x),
    "layer norm": lambda net, x: torch.ops.aten.layer_norm(x, [4], net.norm.weight, net.norm.bias),
    "group norm": lambda net, x: F.group_norm(x[None], 2)[0],
    "transpose": lambda net, x: x.T,
    "expand": lambda net, x: x[:1].expand(4, 4) + x.flip(0),
    "in place": lambda net, x: (x * 2).sigmoid_(),
    "through a reshape": _through_a_reshape,
    "through a slice": _through_a_slice,
    "into zeros": _into_zeros,
    "into a buffer": _into_a_buffer,
    "branch": lambda net, x: net.tied(x) if x.sum() > 0.123 else x.cos(),
    "caught": _caught,
}
PATHS = [{}, {"vmap": False}, {"chunk_size": 2}, {"compile": True}]


class Program(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names = tuple(names)
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight, self.listed = self.first.weight, [self.first.bias]
        self.convolution, self.norm = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, eps=0.1)
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        x = self.tied(x)
        for name in self.names:
            x = STEPS[name](self, x)
        return x


@pytest.mark.slow
@pytest.mark.parametrize("verb", VERBS)
@settings(max_examples=5, phases=[Phase.generate, Phase.shrink])
@given(st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=5), st.sampled_from(PATHS))
def test_a_random_program_gives_what_the_plain_loop_does(verb, names, path):
    torch.manual_seed(0)
    weights = torch.linspace(-1, 1, 16, dtype=torch.float64).view(4, 4)

    def loss(net, x):
        return (net(x).sin() * weights).mean()

    assert_right(loss, lambda: Program(names), data(4, 4), [verb], warns=..., tol=1e-5, **path)
