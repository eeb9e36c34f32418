"""`evaluate`'s function is tried and checked as a loss is."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.closed.verbs import data, fallbacks, fresh, mlp


def python_noise():
    random.seed(0)
    return lambda net, x: {"size": x.sum(), "score": net(x) + random.random()}


def counter():
    calls = [0]

    def fn(net, x):
        calls[0] += 1
        return {"size": x.sum(), "score": net(x) * calls[0]}

    return fn


class WrongUnderVmap(torch.autograd.Function):
    forward = staticmethod(lambda x: x.sin())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    vmap = staticmethod(lambda info, in_dims, x: (x.sin().roll(1, in_dims[0]), in_dims[0]))


def mixing():
    def fn(net, x):
        logits = WrongUnderVmap.apply(net(x))
        return {"size": x.sum(), "score": logits.masked_fill(torch.eye(5, 2).bool(), -torch.inf)}

    return fn


@pytest.mark.parametrize("make", [python_noise, counter, mixing])
def test_what_vmap_would_get_wrong_runs_in_a_loop(make):
    net, batches = fresh(lambda: mlp(3, 4, 2)), data()
    fn = make()
    expected = torch.stack([fn(net, x)["score"] for x in batches])
    with fallbacks() as said:
        found = dp.evaluate(make(), net, dp.stack(batches))
    assert_close(found["score"], expected)
    assert "in a loop" in said[0]


def test_a_function_with_dropout_and_integer_results_stays_vectorised():
    net = nn.Sequential(nn.Linear(3, 8), nn.Dropout())
    x = torch.randn(1, 50, 3).expand(4, 50, 3)
    kept, largest = dp.evaluate(lambda net, x: (net(x) != 0, net(x).argmax(1)), net, x, vmap=True)
    assert not kept[0].equal(kept[1])
    assert largest.shape == (4, 50)
