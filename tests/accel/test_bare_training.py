import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._model import gradient
from diffparams._utils.accelerators import BARE_STEPS, FACTORED
from tests import oracles
from tests.clients.cases import batches, loss, mlp


def unknown(net, batch):
    return loss(net, batch).clone()


@pytest.mark.parametrize(
    ("make", "own_loss", "guarded"),
    [
        (mlp, loss, 1),
        (lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), mlp()), loss, 1),
        (mlp, unknown, 4),
        (lambda: mlp(nn.BatchNorm1d(12)), loss, 4),
    ],
)
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_only_known_code_steps_without_the_guards(make, own_loss, guarded, momentum, monkeypatch):
    net, data, passes, backward = make(), batches(3, 3, 2, 3), [], gradient._backward
    before = dp.stack([dp.functional(net).flat()]), data[1][0].clone()
    sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=momentum)
    copies = [(x.clone(), y) for x, y in data]
    expected, losses = oracles.plain_training(own_loss, net, sgd, copies)
    assert all([BARE_STEPS.get(), FACTORED.get()]), "their own checks take steps too"
    monkeypatch.setattr(gradient, "_backward", lambda *a: passes.append(1) or backward(*a))
    clients, updater = dp.clients([dp.steps(data)] * 2), dp.updaters.SGD(0.1, momentum)
    done = dp.federated_round(own_loss, net, updater, clients, vmap=False)
    assert_close(done.model.state_dict(), expected.state_dict())
    assert_close(done.losses, losses.mean().expand(2))
    assert len(passes) == 2 * guarded
    assert_close((dp.functional(net).flat()[None], data[1][0]), before, rtol=0, atol=0)
