"""What the library does depends on the device's memory, and not on the host's."""

import types

import pytest
import torch
from torch import nn

import diffparams as dp
from diffparams._utils import memory


@pytest.fixture
def resize(device, monkeypatch):
    """Give the device so many bytes."""

    def resize(size):
        properties = types.SimpleNamespace(total_memory=size)
        module = torch.get_device_module(device)
        monkeypatch.setattr(module, "get_device_properties", lambda _: properties)
        memory.total.cache_clear()

    torch.ones(1, 1, device=device) @ torch.ones(1, 1, device=device)
    yield resize
    memory.total.cache_clear()


def stats(loss, net, batches):
    return dp.client_stats(loss, net, batches).norms


def grads(loss, net, batches):
    return dp.client_grads(loss, net, batches).norms()


def trained(loss, net, batches):
    return dp.federated_round(loss, net, dp.updaters.SGD(0.1), batches).losses


@pytest.mark.parametrize("verb", [stats, grads, trained])
def test_a_smaller_device_gets_more_chunks_and_the_same_result(verb, device, resize):
    net, batches = nn.Linear(1, 256).to(device), torch.randn(64, 1024, 1, device=device)
    calls = []

    def loss(net, x):
        calls.append(None)
        return net(x).mean()

    verb(loss, net, batches)
    chunks, results = [], []
    for gigabytes in (64, 2, 1):
        resize(gigabytes * 2**30)
        calls.clear()
        results.append(verb(loss, net, batches))
        chunks.append(len(calls))
    assert 1 == chunks[0] < chunks[1] < chunks[2]
    torch.testing.assert_close(results[1:], [results[0]] * 2)


def test_a_result_that_the_device_could_never_hold_is_refused(device, resize):
    resize(2**20)
    net, batches = nn.Linear(256, 256).to(device), torch.randn(8, 1, 256, device=device)
    with pytest.raises(MemoryError, match=f"but {device} has"):
        dp.client_grads(lambda net, x: net(x).sum(), net, batches)
