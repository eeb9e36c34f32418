"""Rounds of plain SGD, in which large weights stay a shared matrix plus factors."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import diffparams as dp
from diffparams._clients.factored import recorder
from diffparams._clients.factored import sgd as plain_sgd
from diffparams._clients.factored.drift import Drift
from diffparams._utils.accelerators import FACTORED
from tests.accel.test_factored import USES
from tests.clients.cases import batch, loss
from tests.verbs.test_federated import assert_round, plain_round, steps_of
from tests.zoo import CASES

SGD, sgd = partial(torch.optim.SGD, lr=0.1), dp.updaters.SGD(0.1)


@pytest.fixture(autouse=True)
def held(monkeypatch):
    """Factors for weights of any size; and for each pass, how many weights had some."""
    counts, gradient = [], recorder.gradient

    def counting(chunk, objective):
        counts.append(len(chunk.own))
        return gradient(chunk, objective)

    assert FACTORED.get()
    monkeypatch.setattr(plain_sgd, "_WORTH_FACTORS", 0)
    monkeypatch.setattr(recorder, "gradient", counting)
    return counts


def wide():
    layers = nn.Linear(40, 24), nn.BatchNorm1d(24), nn.Tanh(), nn.Linear(24, 12), nn.Linear(12, 3)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.cpu
@pytest.mark.parametrize("compile", [False, True])
def test_each_weight_is_formed_when_its_factors_would_outgrow_it(held, keep, compile):
    net, data, weights = wide(), batch(3, 4, 3, example=(40,)), [1, 2, 3]
    net.register_parameter("ballast", nn.Parameter(torch.ones(2**15).double()))
    options = {"weights": weights, "keep_clients": keep, "compile": compile}
    found = dp.federated_round(loss, net, sgd, dp.per_step(data), **options)
    assert_round(found, plain_round(loss, net, SGD, list(map(steps_of, steps_of(data))), weights))
    assert held == [0, 2, 2, 1]


@pytest.mark.parametrize("stacked", [False, True])
def test_unequal_step_counts(stacked):
    net, data = wide(), [batch(steps, 3, example=(40,)) for steps in (2, 4, 2, 3, 3)]
    clients = dp.clients([dp.per_step(client) for client in data])
    found = dp.federated_round(loss, dp.stack([net] * 5) if stacked else net, sgd, clients)
    assert_round(found, plain_round(loss, net, SGD, list(map(steps_of, data)), [1] * 5))


@pytest.mark.parametrize("name", [name for name in CASES if name != "dropout"])
def test_the_zoo_equals_torch_optim(name):
    case = CASES[name]()
    data = [[case.batch(2, 2 * seed + step) for step in range(2)] for seed in range(2)]
    stacked = dp.per_step(dp.stack([dp.stack(client) for client in data]))
    with pytest.warns(match="in a loop") if name == "python_branch" else contextlib.nullcontext():
        found = dp.federated_round(case.loss, case.model, sgd, stacked)
    assert_round(found, plain_round(case.loss, case.model, SGD, data, [1, 1]))


class Scaled(torch.autograd.Function):
    """Reads a weight in the backward pass alone."""

    generate_vmap_rule = True

    @staticmethod
    def forward(h, w):
        return h * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0][0], None


def _caught(w, x):
    try:
        scale = w.detach().abs().max()
    except RuntimeError:
        scale = 1
    return x @ w * scale


def _unseen(w, x):
    """TorchScript and C++ extensions pass no function mode."""
    with torch._C.DisableTorchFunction():
        mask = w[0] > 0
    return x @ w * mask


READS = {name: use for name, (use, _) in USES.items()} | {
    "detached": lambda w, x: x @ w / w.detach().norm(),
    "compared": lambda w, x: x @ w * (w[0] > 0),
    "transposed": lambda w, x: x @ w.T * (w.T.data[1] > 0),
    "in a list": lambda w, x: x @ w + torch.cat(tensors=[w, w]).argmax(0) / 9,
    "in a backward pass": lambda w, x: Scaled.apply(x @ w, w),
    "caught": _caught,
    "unseen": _unseen,
    "twice": lambda w, x: F.linear(F.linear(x, w).tanh(), w.t()),
}


@pytest.mark.parametrize("name", READS)
def test_any_other_read_of_a_weight_sees_the_clients_own(name):
    def loss(net, x):
        return READS[name](net["w"], x).sin().mean()

    net = nn.ParameterDict({"w": torch.randn(16, 16).double() / 3})
    data = torch.randn(3, 2, 16).double()
    found = dp.federated_round(loss, net, sgd, data, steps=3)
    assert_round(found, plain_round(loss, net, SGD, [[x] * 3 for x in data], [1] * 3))


def test_a_loss_that_leaves_vmap_in_a_later_step(held):
    def branching(net, data):
        value = loss(net, data)
        return -value if len(held) > 1 and value < 0 else value

    net, data = wide(), batch(2, 3, example=(40,))
    with pytest.warns(match="in a loop"):
        found = dp.federated_round(branching, net, sgd, data, steps=3)
    assert_round(found, plain_round(loss, net, SGD, [[own] * 3 for own in steps_of(data)], [1, 1]))


@pytest.mark.parametrize("step", [0, 1])
def test_a_nan_in_the_factors_names_its_client_unless_its_weight_is_zero(step):
    net, data = nn.Linear(40, 24, bias=False).double(), batch(3, 2, 3, example=(40,))
    data[0][1, step, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="for client 1,"):
        dp.federated_round(loss, net, sgd, dp.per_step(data))
    found = dp.federated_round(loss, net, sgd, dp.per_step(data), weights=[1, 0, 2])
    own = list(map(steps_of, steps_of(data)))[::2]
    torch.testing.assert_close(
        found.model.params["weight"], plain_round(loss, net, SGD, own, [1, 2])[0].weight
    )


def test_linear_maps_never_form_a_weight_that_has_factors(held, monkeypatch):
    monkeypatch.delattr(Drift, "of_one")
    dp.federated_round(loss, wide(), sgd, batch(3, 3, example=(40,)), steps=3)
    assert held == [0, 2, 2]


@pytest.mark.parametrize("stacked", [False, True])
def test_kept_clients_own_the_parameters_that_no_loss_used(stacked):
    net = wide()
    net.register_parameter("spare", nn.Parameter(torch.ones(2).double()))
    model = dp.stack([net] * 3) if stacked else dp.functional(net)
    found = dp.federated_round(loss, model, sgd, batch(3, 3, example=(40,)), keep_clients=True)
    found.clients.params["spare"][0].zero_()
    assert found.clients.params["spare"].tolist() == [[0, 0], [1, 1], [1, 1]]
    assert model.params["spare"].eq(1).all()
