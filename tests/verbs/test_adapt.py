import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import assert_gradient, plain_gradient, plain_training, trainable
from tests.zoo import CASES

both = pytest.mark.parametrize("compile", [False, True])


@both
@pytest.mark.parametrize("name", ["tied_weights", "frozen_params", "unused_params", "batch_norm"])
def test_adapt_follows_torch_optim(name, compile):
    case = CASES[name]()
    batches, before = [case.batch(5, seed) for seed in range(4)], copy.deepcopy(case.model)
    options = {"lr": 0.05, "weight_decay": 0.1, "eps": 1e-4}
    expected, losses = plain_training(
        case.loss, case.model, lambda params: torch.optim.AdamW(params, **options), batches
    )
    updater, data = dp.updaters.AdamW(**options), dp.per_step(dp.stack(batches))
    with torch.no_grad():
        adapted = dp.adapt(case.loss, case.model, updater, data, compile=compile)
    assert_close((adapted.model.state_dict(), adapted.losses), (expected.state_dict(), losses))
    assert_close(case.model.state_dict(), before.state_dict())


@both
def test_gradients_reach_the_weights_the_rate_the_data_and_args(compile):
    case = CASES["mlp"]()
    (x, y), held_out = case.batch(5, 0), case.batch(5, 1)
    log_lr, decay = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (-1, 0.3))

    def loss(net, batch, decay):
        return case.loss(net, batch) + decay * net[0].weight.square().sum()

    def oracle():
        def sgd(params):
            return torch.optim.SGD(params, log_lr.exp().item(), momentum=0.9)

        net, losses = plain_training(loss, case.model, sgd, [(x.detach(), y)] * 3, decay.detach())
        return case.loss(net, held_out) + losses.sum()

    updater = dp.updaters.SGD(log_lr.exp(), momentum=0.9)
    batch = (x.requires_grad_(), y)
    adapted = dp.adapt(loss, case.model, updater, batch, args=(decay,), steps=3, compile=compile)
    value = case.loss(adapted.model, held_out) + adapted.losses.sum()
    assert_gradient(value, oracle, [*case.model.parameters(), log_lr, x, decay])


class Recurrent(dp.Updater):
    """Its network has the layers that raw torch.func fails on, and a learned initial state."""

    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRUCell(1, 3), nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 1))
        self.initial = nn.Parameter(torch.randn(3))

    def init(self, params):
        return self.initial.expand(sum(p.numel() for p in params.values()), 3)

    def update(self, grads, state, params, **extra):
        state = self.cell(dp.ravel(grads)[0][:, None], state)
        vector, unravel = dp.ravel(params)
        return unravel(vector - 0.1 * self.out(state)[:, 0]), state


def plain_learned_training(case, updater, batch, steps):
    net = copy.deepcopy(case.model)
    state = updater.init(trainable(net))
    for _ in range(steps):
        grads = plain_gradient(case.loss, net, batch)[1]
        params, state = updater.update(grads, state, trainable(net))
        net.load_state_dict(params)
    return net


@both
def test_any_module_can_be_the_updater_network(compile):
    case, updater = CASES["raw_mm"](), Recurrent().double()
    support, query = ([case.batch(4, seed + task) for task in range(2)] for seed in (0, 2))

    def oracle():
        nets = [plain_learned_training(case, updater, batch, 2) for batch in support]
        return sum(map(case.loss, nets, query))

    tasks = dp.maml(
        case.loss, case.model, updater, dp.stack(support), dp.stack(query), steps=2, compile=compile
    )
    assert_gradient(tasks.losses.sum(), oracle, [*updater.parameters(), *case.model.parameters()])
    adapted = dp.adapt(case.loss, dp.detach(case.model), updater, support[0], steps=2)
    assert_gradient(
        case.loss(adapted.model, query[0]),
        lambda: case.loss(plain_learned_training(case, updater, support[0], 2), query[0]),
        updater.parameters(),
    )


def bowl(net, centre):
    return (net.weight - centre).square().sum() / 2


@given(st.floats(0.05, 0.9), st.floats(0, 1), st.integers(0, 5), st.booleans())
def test_proximal_and_first_order_match_the_closed_form(lr, proximal, steps, first_order):
    net = nn.Linear(1, 1, bias=False, dtype=torch.float64)
    options = {"steps": steps, "proximal": proximal, "first_order": first_order}
    adapted = dp.adapt(bowl, net, dp.updaters.SGD(lr), torch.tensor(2.0), **options)
    weight = adapted.model.params["weight"]
    shrink = (1 - lr * (1 + proximal)) ** steps
    slope = shrink + (1 - shrink) * proximal / (1 + proximal)
    assert_close(weight, slope * net.weight + (1 - slope) * 2)
    assert adapted.losses.shape == (steps,)
    derivative = torch.autograd.grad(weight.sum(), net.weight)[0].item()
    assert derivative == pytest.approx(1 if first_order else slope)


def test_training_continues_from_a_returned_state():
    case, adam = CASES["mlp"](), dp.updaters.Adam(0.1)
    batch = case.batch(5, 0)
    half = dp.adapt(case.loss, case.model, adam, batch, steps=2)
    rest = dp.adapt(case.loss, half.model, adam, batch, steps=2, state=half.state)
    expected, _ = plain_training(
        case.loss, case.model, lambda p: torch.optim.Adam(p, 0.1), [batch] * 4
    )
    assert_close(rest.model.state_dict(), expected.state_dict())


def test_a_rate_per_run_with_vmap_and_its_gradient_with_torch_func():
    net = nn.Linear(1, 1, bias=False)

    def trained(lr):
        adapted = dp.adapt(bowl, net, dp.updaters.SGD(lr), torch.zeros(()), steps=2, compile=True)
        return adapted.model.params["weight"].sum()

    rates, weight = torch.tensor([0.1, 0.5]), net.weight.item()
    assert_close(torch.func.vmap(trained)(rates), weight * (1 - rates) ** 2)
    assert_close(torch.func.vmap(torch.func.grad(trained))(rates), -2 * weight * (1 - rates))


def test_training_a_detached_model_keeps_no_graph():
    case = CASES["mlp"]()
    adapted = dp.adapt(case.loss, dp.detach(case.model), dp.updaters.SGD(0.1), case.batch(4, 0))
    assert not any(t.requires_grad for t in (*adapted.model.params.values(), adapted.losses))


class Forgetful(dp.Updater):
    def update(self, grads, state, params, **extra):
        return {"weight": params["weight"]}, state


SGD, X = dp.updaters.SGD(0.1), torch.ones(3, 2)


@pytest.mark.parametrize(
    ("updater", "batch", "options", "error", "message"),
    [
        (nn.Linear(1, 1), X, {}, TypeError, "updater must be an Updater"),
        (Forgetful(), X, {}, ValueError, "no entry for the parameter 'bias'"),
        (SGD, X, {"steps": -1}, ValueError, "steps must be at least 0"),
        (SGD, X, {"steps": 1.5}, TypeError, "steps must be an int"),
        (SGD, dp.per_step(X), {"steps": 2}, ValueError, "3 steps .* steps has 2"),
        (SGD, X, {"proximal": -1.0}, ValueError, "proximal"),
        (SGD, X, {"method": dp.methods.Reverse}, TypeError, r"methods.Reverse\(\)"),
        (SGD, X.to("meta"), {}, ValueError, "batch is on device meta"),
    ],
)
def test_bad_input_is_named(updater, batch, options, error, message):
    with pytest.raises(error, match=message):
        dp.adapt(
            lambda net, x: F.softplus(net(x)).sum(), nn.Linear(2, 1), updater, batch, **options
        )


def test_a_loader_without_a_batch_is_refused_unless_no_step_is_asked_for():
    net, sgd = nn.Linear(2, 1), dp.updaters.SGD(0.1)
    loader = torch.utils.data.DataLoader(torch.ones(3, 2), batch_size=4, drop_last=True)
    with pytest.raises(ValueError, match="gave no batch.*drop_last"):
        dp.adapt(lambda net, x: net(x).sum(), net, sgd, dp.steps(loader))
    adapted = dp.adapt(lambda net, x: net(x).sum(), net, sgd, dp.steps(loader, length=0))
    assert adapted.losses.shape == (0,)


class Baseline(nn.Module):
    """Subtracts the sum of the rewards that it has seen while training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, rewards):
        if self.training:
            self.total += rewards.sum()
        return rewards - self.total


def test_a_module_in_args_may_not_keep_state_that_a_later_step_reads():
    def loss(net, x, helper):
        return (net(x) * helper(x)).mean()

    net, x, baseline = nn.Linear(2, 2), torch.rand(4, 2), Baseline()
    with pytest.raises(ValueError, match="module in args, keeps state"):
        dp.adapt(loss, net, dp.updaters.SGD(0.1), x, args=(baseline,), steps=3)
    assert baseline.total == 0

    for helper in (baseline.eval(), nn.BatchNorm1d(2, affine=False)):
        adapted = dp.adapt(loss, net, dp.updaters.SGD(0.1), x, args=(helper,), steps=3)
        expected, _ = plain_training(
            lambda net, x, helper=helper: loss(net, x, helper),
            net,
            lambda params: torch.optim.SGD(params, 0.1),
            [x] * 3,
        )
        assert_close(adapted.model.state_dict(), expected.state_dict())
