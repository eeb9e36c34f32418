"""Results share a module's frozen weights, and never follow a change of them in silence."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp

SGD = dp.updaters.SGD(0.1)


def loss(net, x):
    return net(x).square().mean()


RESULTS = {
    "adapt": lambda net, x: dp.adapt(loss, net, SGD, x[0]).model,
    "members": lambda net, x: dp.adapt(loss, net, dp.stack([SGD] * len(x)), x).model[0],
    "maml": lambda net, x: dp.maml(loss, net, SGD, x, x).adapted.model[1],
    "round": lambda net, x: dp.federated_round(loss, net, SGD, x).model,
    "clients": lambda net, x: dp.federated_round(loss, net, SGD, x, keep_clients=True).clients[0],
    "stack": lambda net, x: dp.stack([net, net])[0],
    "detach": lambda net, x: dp.detach(net),
}


def partly_frozen():
    return nn.Sequential(nn.LayerNorm(512).requires_grad_(False), nn.Linear(512, 1))


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_raises_once_a_frozen_weight_has_moved(name):
    net, x = partly_frozen(), torch.randn(3, 2, 512)
    model = RESULTS[name](net, x)
    net[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"frozen parameter '0\.weight'"):
        model(x)


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_can_be_loaded_into_its_module_and_used_again(name):
    net, x = partly_frozen(), torch.randn(3, 2, 512)
    model = RESULTS[name](net, x)
    expected = model(x).detach()
    net.load_state_dict(model.state_dict())
    assert_close(model(x), expected)
    assert_close(net(x), expected)
