"""What is proved linear is linear, and the backward passes of common layers are proved so."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from diffparams._compile import linearity

INDEX = torch.tensor([2, 0, 2, 1])
MASK = torch.eye(4, dtype=torch.bool)

LINEAR = [
    lambda a, x: a * x,
    lambda a, x: x @ a,
    lambda a, x: a / x.exp(),
    lambda a, x: a - 3 * a.T,
    lambda a, x: a + torch.zeros_like(x),
    lambda a, x: torch.ops.aten.copy(a, a),
    lambda a, x: a.cumsum(0).flip(1).tril(),
    lambda a, x: a.masked_fill(MASK, 0),
    lambda a, x: torch.where(x > 0, a, 0),
    lambda a, x: torch.zeros_like(a).index_add(0, INDEX, a),
    lambda a, x: torch.cat([a[2:], a.new_zeros(2, 4)]),
    lambda a, x: F.pad(a[1:], (0, 0, 1, 0)),
    lambda a, x: F.conv1d(a, x[..., None]),
    lambda a, x: torch.ops.aten.tanh_backward(a, x),
]
OTHER = [
    lambda a, x: a + 1,
    lambda a, x: a + x,
    lambda a, x: a * a,
    lambda a, x: a @ a,
    lambda a, x: x / a,
    lambda a, x: a / a.sum(),
    lambda a, x: a.abs(),
    lambda a, x: a.div(x, rounding_mode="floor"),
    lambda a, x: a.masked_fill(MASK, 1),
    lambda a, x: torch.where(MASK, a, x),
    lambda a, x: torch.where(a > 0, a, 0),
    lambda a, x: a + torch.ones_like(a),
    lambda a, x: x.index_add(0, INDEX, a),
    lambda a, x: torch.cat([a[2:], x[2:]]),
    lambda a, x: F.pad(a[1:], (0, 0, 1, 0), value=1.0),
    lambda a, x: F.conv1d(a, x[..., None], x[0]),
    lambda a, x: torch.ops.aten.tanh_backward(x, a),
    lambda a, x: a.scatter_reduce(0, INDEX.expand(4, 4), a, "prod"),
    lambda a, x: a + torch.randn_like(a),
    lambda a, x: a.new_ones(4, 4),
    lambda a, x: a * torch.ops.aten.copy(a, a),
]


def is_proved(fn, *inputs):
    graph = make_fx(torch.func.functionalize(fn))(*inputs).graph
    results = graph.output_node().all_input_nodes
    return linearity.is_linear(graph, graph.find_nodes(op="placeholder")[:1], results)


@pytest.mark.parametrize("fn", LINEAR + OTHER)
def test_one_op_is_told_apart(fn):
    assert is_proved(fn, *torch.randn(2, 4, 4)) == (fn in LINEAR)


@given(st.lists(st.sampled_from(LINEAR * 4 + OTHER), min_size=1, max_size=5))
def test_a_chain_that_is_proved_linear_adds_and_scales(chain):
    def fn(a, x):
        for link in chain:
            a = link(a, x)
        return a

    a, b, x = torch.randn(3, 4, 4, dtype=torch.float64)
    if is_proved(fn, a, x):
        assert_close(fn(a - 2 * b, x), fn(a, x) - 2 * fn(b, x))
    else:
        assert set(chain) & set(OTHER)


LAYERS = [
    lambda x: F.conv2d(x, x),
    lambda x: F.max_pool2d(x, 2),
    lambda x: F.adaptive_avg_pool2d(x, 2),
    lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    lambda x: F.pixel_shuffle(x, 2),
    lambda x: F.group_norm(x, 2),
    lambda x: F.layer_norm(x, [4]),
    lambda x: F.gelu(x).log_softmax(1),
    lambda x: F.l1_loss(x, x.sin()),
    lambda x: x[:, INDEX].sort().values,
]


@pytest.mark.parametrize("layer", LAYERS)
def test_the_backward_pass_of_a_layer_is_proved_linear(layer):
    x = torch.randn(2, 4, 4, 4)
    assert is_proved(lambda seed, x: torch.func.vjp(layer, x)[1](seed), layer(x), x)
