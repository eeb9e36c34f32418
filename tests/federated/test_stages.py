"""Clients whose steps differ in number and shape, with `compile=True`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._compile import backends
from diffparams._compile.program import Program
from tests.clients.cases import batch, loss, mlp
from tests.verbs.test_federated import SGD, assert_round, plain_round, sgd


def epochs_of(lengths):
    """Each client has full batches of 4, and then a short one."""
    return [[batch(4) for _ in range(n)] + [batch(2 + n % 2)] for n in lengths]


def compiled_round(loss, model, data, **options):
    clients = dp.clients([dp.steps(batches, epochs=2) for batches in data])
    return dp.federated_round(loss, model, sgd, clients, compile=True, keep_clients=True, **options)


def plain(nets, data):
    weights = [1.1**index for index in range(len(data))]
    return weights, plain_round(loss, nets, SGD, [2 * batches for batches in data], weights)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_compiled_round_equals_torch_optim(stacked):
    data = epochs_of([3, 1, 0, 2, 4, 2])
    nets = [mlp(nn.BatchNorm1d(12)) for _ in data]
    weights, expected = plain(nets if stacked else nets[0], data)
    model = dp.stack(nets) if stacked else nets[0]
    assert_round(compiled_round(loss, model, data, weights=weights), expected)


def test_other_clients_share_the_programs_and_rare_shapes_have_none(monkeypatch):
    net, shapes = mlp(), set()
    compiled_round(loss, net, epochs_of([5, 4, 3, 2, 1, 1]), vmap=True)

    def noting(self, tensors, constants, call=Program.__call__):
        shapes.update(tensor.shape for tensor in tensors if tensor.dtype == torch.int64)
        return call(self, tensors, constants)

    monkeypatch.setattr(Program, "__call__", noting)
    monkeypatch.setattr(backends, "build", None)
    compiled_round(loss, net, epochs_of([2, 6, 1, 1, 3, 1, 2]), vmap=True)
    assert shapes == {(4, 4), (16, 4)}


def test_the_plan_says_when_it_compiles():
    clients = dp.clients([dp.steps(batches) for batches in epochs_of([3, 2, 2, 2, 2, 2, 2])])
    arguments = (dp.federated_round, loss, mlp(), sgd, clients)
    assert dp.explain(*arguments, compile=True).compiled
    for options in ({"create_graph": True}, {"vmap": False}):
        plan = dp.explain(*arguments, compile=True, **options)
        assert not plan.compiled
        assert any("compile=True has no effect" in reason for reason in plan.reasons)


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["large", "convolutional"])
def test_a_cpu_does_not_fill_costly_stages_with_copies(kind):
    if kind == "large":
        net = nn.Sequential(nn.Flatten(), nn.Linear(784, 100))
    else:
        net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(1352, 10))
    images = torch.randn(4, 1, 28, 28), torch.randint(10, (4,))
    clients = dp.clients([dp.steps([images] * length) for length in (1, 2, 3)])
    plan = dp.explain(dp.federated_round, loss, net, sgd, clients, compile=True, vmap=True)
    assert not plan.compiled
    assert any("copies that fill each stage" in reason for reason in plan.reasons)


def test_each_client_gets_its_own_arguments_and_outputs():
    def scaled(net, batch, scale):
        return scale * loss(net, batch), scale + len(batch[0])

    data, net = epochs_of([3, 1, 2, 2, 2]), mlp()
    options = {"client_args": (torch.arange(5.0).double(),), "has_aux": True, "vmap": True}
    clients = dp.clients([dp.steps(batches, epochs=2) for batches in data])
    looped = dp.federated_round(scaled, net, sgd, clients, **options | {"vmap": False})
    found = compiled_round(scaled, net, data, **options)
    assert_close((found.model.params, found.aux), (looped.model.params, looped.aux))


@pytest.mark.cpu
@pytest.mark.inductor
@pytest.mark.accelerator
def test_a_small_model_has_one_native_program_for_any_number_of_clients(monkeypatch):
    net = mlp()
    for lengths in ([3, 2, 1, 2], [2] * 19 + [3]):
        data = epochs_of(lengths)
        if len(lengths) > 4:
            data = [batches[:-1] for batches in data]
        weights, expected = plain(net, data)
        assert_round(compiled_round(loss, net, data, weights=weights, vmap=True), expected)
        monkeypatch.setattr(backends, "build", None)
