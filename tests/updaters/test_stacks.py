"""Stacks of updaters, and an updater's own methods on a stack of models."""

import io

import optree
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import assert_gradient, plain_training
from tests.updaters.cases import FULL, ours, theirs


def loss(net, x):
    return net(x).sin().square().mean()


def problem():
    net = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Tanh(), nn.Linear(4, 2, bias=False))
    return net.double(), torch.randn(6, 3, dtype=torch.float64)


def scaled(value, factor):
    if isinstance(value, tuple):
        return tuple(factor * entry for entry in value)
    return factor * value


def assert_trains_like(updaters, make_optimizers, **options):
    net, x = problem()
    adapted = dp.adapt(loss, net, dp.stack(updaters), dp.shared(x), steps=3, **options)
    for member, make_optimizer in zip(adapted.model, make_optimizers, strict=True):
        expected, _ = plain_training(loss, net, make_optimizer, [x] * 3)
        assert_close(member.state_dict(), expected.state_dict())


@pytest.mark.parametrize(("name", "hypers"), [case for case in FULL if case.id != "Muon"])
def test_members_may_differ_in_every_number(name, hypers):
    settings = [{key: scaled(value, f) for key, value in hypers.items()} for f in (1, 0.95)]
    assert_trains_like(
        [ours(name, options) for options in settings],
        [lambda params, options=options: theirs(name, params, options) for options in settings],
    )


@pytest.mark.parametrize("compile", [False, True])
def test_an_option_may_be_off_or_a_tensor_in_some_members(compile):
    settings = [
        {"lr": 0.1, "momentum": 0, "dampening": 0.5, "weight_decay": 0},
        {"lr": torch.tensor(0.25), "momentum": 0.9, "dampening": 0.5, "weight_decay": 1},
    ]
    assert_trains_like(
        [ours("SGD", options) for options in settings],
        [lambda params, options=options: theirs("SGD", params, options) for options in settings],
        compile=compile,
    )


class Decay(nn.Module):
    def __init__(self, peak):
        super().__init__()
        self.peak = peak

    def forward(self, step):
        return self.peak / (1 + step.double())


class Signed(dp.Updater):
    size = 0.1

    def __init__(self, size, power):
        super().__init__()
        self.size = size
        self.power = power

    def update(self, grads, state, params, **extra):
        steps = {name: self.size * grad.tanh() ** self.power for name, grad in grads.items()}
        return {name: param - steps[name] for name, param in params.items()}, state


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda n: dp.updaters.Clip(dp.updaters.Adam(0.1, betas=(n / 3, 0.9)), n / 100), {}),
        (lambda n: dp.updaters.AdamW({"0.*": n / 10, "*": 0.1}, weight_decay={"*": n}), {}),
        (lambda n: dp.updaters.SGD(Decay(n / 10)), {}),
        (lambda n: dp.updaters.Muon(0.1, momentum=n / 3), {}),
        (lambda n: dp.updaters.Muon(0.1, ns_steps=n), {"vmap": False}),
        (lambda n: dp.updaters.Celo(weight_decay=n), {}),
        (lambda n: Signed(n / 10, power=n), {}),
    ],
)
def test_numbers_may_differ_in_wrappers_mappings_schedules_and_custom_updaters(make, options):
    net, x = problem()
    updaters = [make(1).double(), make(2).double()]
    adapted = dp.adapt(loss, net, dp.stack(updaters), dp.shared(x), steps=2, **options)
    alone = [dp.adapt(loss, net, updater, x, steps=2).model.flat() for updater in updaters]
    assert_close(adapted.model.flat(), torch.stack(alone))


def test_a_member_without_a_bound_has_a_finite_meta_gradient():
    net, x = problem()
    updaters = dp.stack([dp.updaters.Clip(dp.updaters.SGD(0.5), n) for n in (0.01, torch.inf)])

    def value():
        return dp.adapt(loss, net, updaters, dp.shared(x), steps=2).losses[:, -1].sum()

    assert_gradient(value(), value, net.parameters())


def test_members_cannot_differ_in_a_flag_or_a_class():
    with pytest.raises(ValueError, match="amsgrad"):
        dp.stack([dp.updaters.Adam(), dp.updaters.Adam(amsgrad=True)])
    with pytest.raises(ValueError, match="differ only in"):
        dp.stack([dp.updaters.Adam(), dp.updaters.SGD()])


def test_a_stack_of_updaters_is_saved_and_loaded_as_tensors():
    def stack(*numbers):
        adams = [dp.updaters.AdamW({"*": n}, weight_decay=n) for n in numbers]
        return dp.stack([dp.updaters.Clip(adam, n) for adam, n in zip(adams, numbers, strict=True)])

    updaters, file = stack(0.1, 0.2), io.BytesIO()
    torch.save(updaters.state_dict(), file)
    file.seek(0)
    loaded = stack(1, 2).replace(buffers=torch.load(file, weights_only=True))

    assert set(loaded.buffers) == {"max_norm", "inner.lr.*", "inner.weight_decay"}
    assert len(optree.tree_leaves(loaded, namespace="diffparams")) == 3
    net, x = problem()
    runs = [dp.adapt(loss, net, one, dp.shared(x), steps=3).losses for one in (updaters, loaded)]
    assert_close(*runs)


def test_a_member_is_an_updater_and_can_join_another_stack():
    net, _ = problem()
    adams = [dp.updaters.Adam(rate, eps=rate) for rate in (0.1, 0.2)]
    best = dp.stack(adams)[1]
    assert (adams[1].lr, adams[1].eps) == (0.2, 0.2)
    group = dp.updaters.to_torch(best, net).param_groups[0]
    assert (group["lr"], group["eps"]) == (0.2, 0.2)
    assert dp.stack([dp.updaters.Adam(0.5), best]).buffers["eps"].tolist() == [1e-8, 0.2]


MIXING = {
    "Clip": lambda: dp.updaters.Clip(dp.updaters.SGD(0.5), 0.01),
    "Clip of Adam": lambda: dp.updaters.Clip(dp.updaters.Adam(0.1, eps=0.01), 0.01),
    "Adafactor": lambda: dp.updaters.Adafactor(0.1),
    "Muon": lambda: dp.updaters.Muon(0.1),
    "Celo": lambda: dp.updaters.Celo(0.1),
    "MLP": dp.updaters.MLP,
    "LSTM": dp.updaters.LSTM,
}


@pytest.mark.parametrize("kind", MIXING)
@pytest.mark.parametrize("detach", [False, True])
def test_update_keeps_the_members_of_a_stack_apart(kind, detach):
    nets, xs = zip(*(problem() for _ in range(3)), strict=True)
    updater, models = MIXING[kind]().double(), dp.stack(nets)
    params = models.params
    state = updater.init(params)
    for _ in range(2):
        grads = dp.client_grads(loss, models.replace(params=params), torch.stack(xs)).grads
        if detach:
            params = dp.detach(params)
        params, state = updater.update(grads, state, params)

    expected = dp.adapt(loss, models, updater, torch.stack(xs), steps=3)
    resumed = dp.adapt(loss, models.replace(params=params), updater, torch.stack(xs), state=state)
    alone = dp.adapt(loss, nets[1], updater, xs[1], steps=2).model
    assert_close({name: param[1] for name, param in params.items()}, alone.params)
    assert_close(resumed.model.params, expected.model.params)
