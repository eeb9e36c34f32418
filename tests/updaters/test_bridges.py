import copy
import io

import pytest
import torch
from torch import nn

import diffparams as dp
from diffparams.updaters import LSTM, MLP, SGD, Adam, Clip, MetaSGD, from_torch, to_torch
from tests import oracles
from tests.updaters.cases import (
    CASES,
    FULL,
    assert_same,
    loss,
    module,
    run,
    run_torch,
    score,
    theirs,
    weights,
)

pytestmark = pytest.mark.usefixtures("exact_muon")


def problem(name="", dtype=None):
    net = module(weights(name, dtype))
    return net, dict(net.named_parameters())


def round_trip(name, make, pause, end, dtype=None):
    """Train with torch, then as an updater, then with torch again; and with torch throughout."""
    net, params = problem(name, dtype)
    optimizer = make(params)
    start = run_torch(optimizer, params, range(pause))
    updater, state = from_torch(optimizer, net)
    expected = run_torch(optimizer, params, range(pause, end))
    middle, state = run(updater, start, range(pause, 2 * pause), state)
    net.load_state_dict(middle)
    exported = to_torch(updater, net, state)
    assert type(exported) is type(optimizer)
    assert_same(run_torch(exported, params, range(2 * pause, end)), expected)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_run_is_imported_and_exported_in_the_middle(name, options):
    round_trip(name, lambda params: theirs(name, params.values(), options), 15, 50)


@pytest.mark.parametrize(("name", "options"), FULL)
def test_an_optimiser_is_imported_and_exported_before_its_first_step(name, options):
    round_trip(name, lambda params: theirs(name, params.values(), options), 0, 3)


@pytest.mark.parametrize(("name", "options"), FULL[:-2])
def test_complex_state_crosses_both_bridges(name, options):
    round_trip(name, lambda params: theirs(name, params.values(), options), 2, 6, torch.complex128)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_groups_may_differ_in_everything_and_leave_parameters_out(name, options):
    def make(params):
        first, second, *_ = params.values()
        return theirs(name, [{"params": [second]}, {"params": [first], **options}], {})

    round_trip(name, make, 2, 6)


def test_parameters_keep_their_own_step_counts():
    def make(params):
        optimizer = torch.optim.Adam(params.values(), 0.1)
        run_torch(optimizer, {"vector": params["vector"]}, range(3))
        return optimizer

    round_trip("", make, 2, 6)


def test_frozen_and_tied_parameters_are_imported():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    net[0].bias.requires_grad_(False)
    _, state = from_torch(torch.optim.Adam(net.named_parameters(), foreach=True), net)
    assert list(state) == ["0.weight", "1.bias"]


def test_a_scheduler_carries_over_as_its_rate_or_as_an_override():
    net, params = problem()
    optimizer = torch.optim.Adam(params.values(), torch.tensor(0.1))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    start = run_torch(optimizer, params, range(2), scheduler)
    fixed, _ = from_torch(optimizer, net)
    updater, state = from_torch(optimizer, net, lr=lambda step: 0.025 * 0.5**step)
    expected = run_torch(optimizer, params, range(2, 6), scheduler)
    assert fixed.lr == 0.025
    assert_same(run(updater, start, range(2, 6), state)[0], expected)


def test_the_keys_that_schedulers_leave_are_accepted():
    net, params = problem()
    optimizer = torch.optim.Adam(params.values())
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.25, total_steps=9)
    assert from_torch(optimizer, net)[0].betas == (0.95, 0.999)


def test_an_overriding_rate_gets_its_meta_gradient():
    net, params = problem()
    optimizer = torch.optim.Adam([params["vector"], params["cube"]])
    run_torch(optimizer, params, range(2))
    lr = nn.Parameter(torch.tensor(0.1))

    def oracle():
        twin, continued = copy.deepcopy((params, optimizer))
        continued.param_groups[0]["lr"] = lr.item()
        return score(run_torch(continued, twin, range(3)))

    updater, state = from_torch(optimizer, net, lr=lr)
    adapted = dp.adapt(loss, net, updater, dp.per_step(torch.arange(3.0)), state=state)
    oracles.assert_gradient(score(adapted.model.params), oracle, [lr])


class Mine(torch.optim.SGD):
    pass


def with_hook(params):
    optimizer = torch.optim.SGD(params)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


def with_state(params):
    optimizer = torch.optim.Adam(params)
    optimizer.state[params[0]]["slow"] = torch.zeros(())
    return optimizer


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (torch.optim.LBFGS, TypeError, "LBFGS"),
        (torch.optim.SparseAdam, TypeError, "SparseAdam"),
        (Mine, TypeError, "Mine.*no subclass"),
        (lambda p: torch.optim.SGD([{"params": p, "lars": True}]), ValueError, "lars=True"),
        (
            lambda p: torch.optim.AdamW([{"params": p, "decoupled_weight_decay": False}]),
            ValueError,
            "decoupled_weight_decay=False",
        ),
        (lambda p: torch.optim.SGD([*p, torch.ones(7)]), ValueError, r"shape \(7,\)"),
        (with_hook, ValueError, "step hooks"),
        (with_state, ValueError, "'slow' for 'vector'"),
    ],
)
def test_what_is_not_known_is_refused(make, error, message):
    net, params = problem()
    with pytest.raises(error, match=message):
        from_torch(make(list(params.values())), net)


class Delayed(dp.Updater):
    """Keeps the very tensors that it is given, and a Python number."""

    def init(self, params):
        return params, params, 1

    def update(self, grads, state, params, **extra):
        old_grads, old_params, count = state
        new = {n: (p + old_params[n] - old_grads[n] / count) / 2 for n, p in params.items()}
        return new, (grads, params, count + 1)


WRAPPED = {
    "LSTM": lambda net: LSTM(4),
    "MLP": lambda net: MLP(4),
    "MetaSGD": lambda net: MetaSGD(net, 0.1),
    "Clip": lambda net: Clip(Adam(0.1), 0.5),
    "schedule": lambda net: SGD(lambda step: 0.5**step, momentum=0.5),
    "negative": lambda net: SGD(torch.tensor(-0.1, requires_grad=True) * 1),
    "custom": lambda net: Delayed(),
}


@pytest.mark.parametrize("make", WRAPPED.values(), ids=WRAPPED)
def test_any_updater_trains_in_an_ordinary_loop_and_resumes_from_a_file(make):
    net, params = problem()
    updater = make(net)
    middle, state = run(updater, dp.detach(params), range(2))
    expected, _ = run(updater, middle, range(2, 8), state)
    net.load_state_dict(middle)
    optimizer = to_torch(updater, net, state)
    assert isinstance(optimizer, torch.optim.Optimizer)
    for time in range(2, 4):
        optimizer.zero_grad(set_to_none=False)
        loss(net, time).backward()
        optimizer.step()

    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = to_torch(updater, net)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    net, params, resumed = copy.deepcopy((net, params, resumed))
    later = run_torch(resumed, params, range(4, 6))
    again, state = from_torch(resumed, net)
    assert_same(run(again, later, range(6, 8), state)[0], expected)
    assert all(p.grad is None for p in updater.parameters())


@pytest.mark.parametrize("make", [lambda net: Clip(SGD(0.1), 1e9), lambda net: MetaSGD(net, 0.1)])
def test_a_scheduler_drives_a_wrapped_updater(make):
    def train(make):
        net, params = problem()
        optimizer = make(net)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        return run_torch(optimizer, params, range(6), scheduler)

    expected = train(lambda net: torch.optim.SGD(net.parameters(), 0.1))
    assert_same(train(lambda net: to_torch(make(net), net)), expected)


def test_a_wrapped_updater_takes_closures_and_skips_parameters_without_a_gradient():
    def train(make):
        net, params = problem()
        optimizer = make(net)

        def closure():
            optimizer.zero_grad()
            (value := params[name].sin().sum()).backward()
            return value

        losses = []
        for name in ("cube", "vector", "cube"):  # noqa: B007
            losses.append(optimizer.step(closure))
        return params, losses

    expected = train(lambda net: torch.optim.AdamW(net.parameters(), 0.1))
    assert_same(train(lambda net: to_torch(Clip(dp.updaters.AdamW(0.1), 1e9), net)), expected)


def test_to_torch_takes_a_copy_of_the_updater():
    net, params = problem()
    updater = MetaSGD(net, 0.1)
    expected, _ = run(SGD(0.1), dp.detach(params), range(2))
    optimizer = to_torch(updater, net)
    nn.init.zeros_(updater.lr["cube"])
    assert_same(run_torch(optimizer, params, range(2)), expected)


def test_to_torch_refuses_the_state_of_another_updater():
    net, params = problem()
    with pytest.raises(ValueError, match=r"state\['vector'\]"):
        to_torch(Adam(), net, SGD(momentum=0.5).init(params))
    with pytest.raises(ValueError, match="hidden"):
        to_torch(LSTM(3), net).load_state_dict(to_torch(LSTM(4), net).state_dict())
    with pytest.raises(ValueError, match="another optimiser"):
        to_torch(LSTM(3), net).load_state_dict(to_torch(Adam(), net).state_dict())
    with pytest.raises(ValueError, match="parameters are fixed"):
        to_torch(LSTM(3), net).add_param_group({"params": [torch.ones(1)]})
