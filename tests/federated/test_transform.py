"""A `transform` with Python state acts as it would in a loop over the clients."""

import queue
import random
from random import random as noise

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp

CLIENTS = 5


def kept_by(draw, **options):
    def transform(update):
        return update, torch.tensor(float(draw()))

    net, x = nn.Linear(2, 1), torch.ones(CLIENTS, 3, 2)
    sgd = dp.updaters.SGD(0.1)
    done = dp.federated_round(
        lambda net, x: net(x).sum(), net, sgd, x, transform=transform, **options
    )
    return done.kept


def from_numpy():
    np.random.seed(3)
    return np.random.normal


def from_python():
    return random.Random(3).random


def from_a_generator():
    generator = np.random.default_rng(3)
    return lambda: generator.laplace()


def counting():
    count = 0

    def draw():
        nonlocal count
        count += 1
        return count

    return draw


def from_a_renamed_import():
    random.seed(3)
    return lambda: noise()


def from_a_plugin():
    """The function that draws lies in a queue, where it shows only when it runs."""
    plugins = queue.SimpleQueue()
    namespace = {"__name__": "plugin", "jitter": random.random}
    exec("def plugin(): return jitter()", namespace)
    plugins.put(namespace["plugin"])
    random.seed(3)

    def draw():
        plugin = plugins.get()
        plugins.put(plugin)
        return plugin()

    return draw


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        from_numpy,
        from_python,
        from_a_generator,
        from_a_renamed_import,
        from_a_plugin,
        counting,
    ],
)
def test_each_client_gets_the_next_number(make, threaded, request):
    if threaded:
        request.getfixturevalue("other_thread")
    draw = make()
    expected = torch.tensor([float(draw()) for _ in range(CLIENTS)])
    with pytest.warns(UserWarning, match="in a loop over the clients"):
        assert_close(kept_by(make(), chunk_size=3), expected)
    with pytest.raises(RuntimeError, match="vmap=True, but"):
        kept_by(make(), vmap=True)


def test_an_iterator_is_refused_unless_the_clients_loop():
    items = iter(range(100))
    assert kept_by(lambda: next(items), vmap=False).tolist() == list(range(CLIENTS))
    with pytest.raises(RuntimeError, match="takes items from an iterator"):
        kept_by(lambda: next(items))
