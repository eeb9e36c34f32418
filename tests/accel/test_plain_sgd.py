"""Rounds of SGD that keep no graph, and add the gradients' terms to the weights in place."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests import oracles
from tests.accel.test_factored import USES
from tests.clients.cases import batch, batches, loss, mlp
from tests.verbs.test_federated import assert_round, plain_round, steps_of
from tests.zoo import CASES

SGD, sgd = partial(torch.optim.SGD, lr=0.1), dp.updaters.SGD(0.1)


def wide():
    layers = nn.Linear(40, 24), nn.BatchNorm1d(24), nn.Tanh(), nn.Linear(24, 12), nn.Linear(12, 3)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.cpu
@pytest.mark.parametrize("compile", [False, True])
def test_a_round_equals_torch_optim(keep, compile):
    net, data, weights = wide(), batch(3, 4, 3, example=(40,)), [1, 2, 3]
    net.register_parameter("ballast", nn.Parameter(torch.ones(2**15).double()))
    options = {"weights": weights, "keep_clients": keep, "compile": compile}
    found = dp.federated_round(loss, net, sgd, dp.per_step(data), **options)
    assert_round(found, plain_round(loss, net, SGD, list(map(steps_of, steps_of(data))), weights))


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


def test_a_loss_that_leaves_vmap_in_a_later_step():
    def branching(net, data):
        value = loss(net, data)
        is_later_step = len(data[0]) == 2
        return -value if is_later_step and value < 0 else value

    net, data = wide(), [batch(2, size, example=(40,)) for size in (3, 2, 2)]
    with pytest.warns(match="in a loop"):
        found = dp.federated_round(branching, net, sgd, dp.steps(data))
    by_client = list(zip(*map(steps_of, data), strict=True))
    assert_round(found, plain_round(loss, net, SGD, by_client, [1, 1]))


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


@pytest.mark.parametrize("stacked", [False, True])
def test_kept_clients_own_the_parameters_that_no_loss_used(stacked):
    net = wide()
    net.register_parameter("spare", nn.Parameter(torch.ones(2).double()))
    model = dp.stack([net] * 3) if stacked else dp.functional(net)
    found = dp.federated_round(loss, model, sgd, batch(3, 3, example=(40,)), keep_clients=True)
    found.clients.params["spare"][0].zero_()
    assert found.clients.params["spare"].tolist() == [[0, 0], [1, 1], [1, 1]]
    assert model.params["spare"].eq(1).all()


@pytest.mark.parametrize("vmap", [False, True])
@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize(
    "make",
    [
        mlp,
        lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), mlp()),
        lambda: mlp(nn.BatchNorm1d(12)),
    ],
)
def test_steps_in_place_leave_the_module_and_the_data_alone(make, momentum, vmap):
    net, data = make(), batches(3, 3, 2, 3)
    before = dp.functional(net).flat(), data[1][0].clone()
    copies = [(x.clone(), y) for x, y in data]
    expected, losses = oracles.plain_training(loss, net, partial(SGD, momentum=momentum), copies)
    clients, updater = dp.clients([dp.steps(data)] * 2), dp.updaters.SGD(0.1, momentum)
    done = dp.federated_round(loss, net, updater, clients, vmap=vmap)
    assert_close(done.model.state_dict(), expected.state_dict())
    assert_close(done.losses, losses.mean().expand(2))
    assert_close((dp.functional(net).flat(), data[1][0]), before, rtol=0, atol=0)


def test_a_given_momentum_is_not_written_and_rests_while_its_weight_is_unused():
    def alternating(net, x):
        return net["even" if len(x) % 2 == 0 else "odd"](x).square().mean()

    net = nn.ModuleDict({"even": nn.Linear(2, 1), "odd": nn.Linear(2, 1)}).double()
    data = [torch.randn(size, 2).double() for size in (2, 3, 3, 2)]
    updater = dp.updaters.SGD(0.1, 0.9)
    state = updater.init(dp.functional(net).params)
    with torch.no_grad():
        adapted = dp.adapt(alternating, net, updater, dp.steps(data), state=state)
    expected, _ = oracles.plain_training(alternating, net, partial(SGD, momentum=0.9), data)
    assert_close(adapted.model.state_dict(), expected.state_dict())
    assert not any(slots["momentum_buffer"].any() for slots in state.values())


def test_a_loss_that_is_a_view_of_a_weight_keeps_its_value():
    net = nn.ParameterDict({"w": torch.tensor([1.0])})
    with torch.no_grad():
        adapted = dp.adapt(lambda net, _: net["w"][0], net, dp.updaters.SGD(0.25), None, steps=3)
    assert adapted.losses.tolist() == [1.0, 0.75, 0.5]


@pytest.mark.parametrize("updater", [sgd, dp.updaters.Adam(0.1)], ids=["SGD", "Adam"])
def test_a_branch_on_a_buffer_that_no_client_writes_stays_vectorised(updater):
    def gated(net, data):
        return loss(net, data) * (2 if net.is_doubled else 1)

    net, data = mlp(), batch(3, 4)
    net.register_buffer("is_doubled", torch.tensor(True))
    together = dp.federated_round(gated, net, updater, data, steps=3, vmap=True)
    looped = dp.federated_round(gated, net, updater, data, steps=3, vmap=False)
    assert_close(together.model.params, looped.model.params)


def test_later_steps_cannot_write_to_the_modules_frozen_table():
    table = nn.Embedding.from_pretrained(3 * torch.ones(4, 2), max_norm=1.0)
    net = nn.Sequential(table, nn.Linear(2, 1))
    ids = torch.tensor([[0, 1], [2, 3]])
    dp.federated_round(lambda net, ids: net(ids).sum(), net, sgd, ids, steps=3, vmap=False)
    assert table.weight.eq(3).all()
