"""Parameters that are not leaves: an updater network rewrites a model again and again."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp


def linear(weight, bias, dtype):
    net = nn.Linear(1, 1, dtype=dtype)
    nn.init.constant_(net.weight, weight)
    nn.init.constant_(net.bias, bias)
    return net


def rewritten_loss(updates, dtype):
    net, updater_net = linear(0.5, -0.25, dtype), linear(0.75, 0.125, dtype)
    first = hidden = torch.tensor([-1.5], dtype=dtype, requires_grad=True)
    x = torch.tensor([0.5], dtype=dtype)

    model = dp.functional(net)
    for _ in range(updates):
        new = {}
        for name, w in model.named_parameters():
            hidden = updater_net(hidden)
            new[name] = w + (w + hidden.view(()))
        model = model.replace(params=new)
    loss = (0.5 * (12 * x**2 - model(x)) ** 2).sum()
    loss.backward()
    leaves = [net.weight, net.bias, updater_net.weight, updater_net.bias, first]
    return loss, torch.cat([leaf.grad.reshape(1) for leaf in leaves])


def test_two_updates_give_the_known_values():
    loss, grads = rewritten_loss(2, torch.float32)
    assert (loss.item(), grads[-1].item()) == (15.427276611328125, -13.344268798828125)


@pytest.mark.parametrize("updates", [1, 2, 3, 50])
def test_gradients_reach_the_updater_and_its_initial_state(updates):
    start = torch.tensor([0.5, -0.25, 0.75, 0.125, -1.5], dtype=torch.float64, requires_grad=True)
    weight, bias, slope, offset, hidden = start
    for _ in range(updates):
        hidden = slope * hidden + offset
        weight = 2 * weight + hidden
        hidden = slope * hidden + offset
        bias = 2 * bias + hidden
    expected = 0.5 * (3 - (weight * 0.5 + bias)) ** 2
    loss, grads = rewritten_loss(updates, torch.float64)
    assert_close((loss, grads), (expected, torch.autograd.grad(expected, start)[0]))
