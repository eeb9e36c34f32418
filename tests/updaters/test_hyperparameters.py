import contextlib
import copy
import io
import pickle

import pytest
import torch
from torch import nn

import diffparams as dp
from diffparams.updaters import SGD, Adam, Clip
from tests import oracles
from tests.updaters.cases import (
    FULL,
    as_tensors,
    assert_same,
    loss,
    module,
    ours,
    run,
    run_torch,
    score,
    slope,
    theirs,
    weights,
)


def each(options, make):
    """`options` with `make(value)` for every number."""

    def convert(value):
        return tuple(map(convert, value)) if isinstance(value, tuple) else make(value)

    return {key: convert(value) for key, value in options.items()}


class Table(nn.Module):
    """A rate for each parameter at each step."""

    def __init__(self, names, steps):
        super().__init__()
        self.names = tuple(names)
        self.rates = nn.Parameter(0.1 * torch.rand(steps, len(self.names)))

    def forward(self, step):
        return dict(zip(self.names, self.rates[step], strict=True))


@pytest.mark.usefixtures("exact_muon")
@pytest.mark.parametrize(("name", "options"), FULL)
def test_mappings_act_as_parameter_groups(name, options):
    # torch's Adagrad ignores a group's own initial value.
    options = {key: value for key, value in options.items() if key != "initial_accumulator_value"}
    params = weights(name)
    factors = {key: 1 - 0.02 * at for at, key in enumerate(params)}
    groups = [each(options, factors[key].__mul__) | {"params": [p]} for key, p in params.items()]
    expected = run_torch(theirs(name, groups, options), params, range(8))
    mapped = each(options, lambda value: {key: value * factors[key] for key in params})
    assert_same(run(ours(name, mapped), weights(name), range(8))[0], expected)


@pytest.mark.usefixtures("exact_muon")
@pytest.mark.parametrize(("name", "options"), FULL)
def test_schedules_act_as_edits_of_the_parameter_group(name, options):
    fixed = {"Rprop": "lr", "Adagrad": "initial_accumulator_value"}.get(name)
    moving = {key: value for key, value in options.items() if key != fixed}
    params = weights(name)
    optimizer = theirs(name, params.values(), options)
    for time in range(8):
        optimizer.param_groups[0].update(each(moving, (0.99**time).__mul__))
        expected = run_torch(optimizer, params, [time])
    updater = ours(name, options | each(moving, lambda value: lambda step: value * 0.99**step))
    assert_same(run(updater, weights(name), range(8))[0], expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_mapping_may_hold_a_value_for_each_row(dtype):
    param = weights(dtype=dtype)["a.wide"]
    rates, betas = torch.tensor([[0.1], [0.3]]), torch.tensor([[0.5], [0.9]])
    found, _ = run(Adam({"w": rates}, ({"w": betas}, 0.9)), {"w": param}, range(4))
    for row, lr, beta, result in zip(param, rates, betas, found["w"], strict=True):
        row = row.clone()
        optimizer = torch.optim.Adam([row], lr.item(), (beta.item(), 0.9))
        assert_same(result, run_torch(optimizer, {"w": row}, range(4))["w"])


@pytest.mark.parametrize("compile", [False, True])
def test_a_rate_per_layer_and_step_gets_its_meta_gradient_through_maml(compile):
    net, times = module(weights("Muon")), torch.tensor([1.0, 2.0])
    table = Table(dict(net.named_parameters()), steps=3)

    def oracle():
        total = 0
        for time in times:
            for column, param in enumerate(net.parameters()):
                for step in range(3):
                    param = param - table.rates[step, column] * slope(param, time)
                total = total + loss(module({"w": param}), -time)
        return total

    tasks = dp.maml(loss, net, SGD(table), times, -times, steps=3, compile=compile)
    oracles.assert_gradient(tasks.losses.sum(), oracle, [table.rates])


@pytest.mark.parametrize(
    "index",
    [lambda t: t, lambda t: (t, 1), lambda t: (1, t), lambda t: (..., t, 0), lambda t: (t, t - 2)],
)
def test_a_compiled_schedule_may_index_a_table_by_the_step(index):
    table = torch.rand(3, 3, 2)
    updater = SGD(lambda step: table[index(step)].sum())
    net = module({"w": torch.zeros(())})
    found = dp.adapt(lambda net, _: net.w, net, updater, (), steps=3, compile=True)
    assert_same(found.model.params["w"], -sum(table[index(t)].sum() for t in range(3)))


def test_a_schedule_may_be_plain_python():
    updater = SGD(lambda step: [1.0, 10.0][step] if step < 2 else 100)
    found = dp.adapt(lambda net, _: net.w, module({"w": torch.zeros(())}), updater, (), steps=3)
    assert found.model.params["w"] == -111


def test_a_schedule_goes_on_while_a_parameter_is_unused():
    net = module({"x": torch.zeros(()), "y": torch.zeros(())})
    updater = SGD(lambda step: 10.0**step, momentum=0.5, weight_decay=1e-3)
    first = dp.adapt(lambda net, _: net.x, net, updater, ())
    assert first.state["y"]["momentum_buffer"] == 0
    second = dp.adapt(lambda net, _: net.y, first.model, updater, (), state=first.state)
    assert second.model.params == {"x": -1, "y": -10}
    assert second.state["x"]["momentum_buffer"] == 1


def test_a_rate_of_none_leaves_a_parameter_alone():
    params = {"body": torch.ones(2), "head": torch.ones(2)}
    found, state = run(dp.updaters.AdamW({"body": None, "head": 0.1}), params, range(2))
    assert found["body"] is params["body"]
    assert state["body"] == {}
    assert_same(found["head"], run(dp.updaters.AdamW(0.1), params, range(2))[0]["head"])


def test_a_mapping_saves_and_loads_under_the_names_of_the_parameters():
    def make(value):
        names = ["0.weight", "0.bias", "values.training"]
        return SGD({name: nn.Parameter(torch.tensor(value)) for name in names} | {"plain": 0.5})

    updater, saved = make(0.1), make(0.2).state_dict()
    assert list(saved) == ["lr.0.weight", "lr.0.bias", "lr.values_.training_"]
    updater.load_state_dict(saved, assign=True)
    for twin in (updater, copy.deepcopy(updater), pickle.loads(pickle.dumps(updater))):
        assert [value.item() for value in twin.lr.values()] == [0.2, 0.2, 0.2, 0.5]


def test_an_option_can_be_assigned_any_form_later():
    adam = Adam()
    adam.betas = (nn.Parameter(torch.tensor(0.5)), 0.9)
    for lr in (nn.Parameter(torch.tensor(0.1)), {"w": 0.1}, lambda _: 0.1, torch.tensor(0.1), 0.1):
        adam.lr = lr
        found, _ = run(adam, {"w": torch.ones(2)}, range(2))
        assert_same(found, run(Adam(0.1, (0.5, 0.9)), {"w": torch.ones(2)}, range(2))[0])
    assert list(adam.state_dict()) == ["beta1"]


def test_new_rates_in_a_mapping_need_no_new_trace():
    calls = []

    def counted(net, _):
        print("traced")
        return net.w

    net = module({"w": torch.zeros(())})
    for lr in (1.0, 2.0):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            found = dp.adapt(counted, net, SGD({"w": lr}), (), steps=2, compile=True)
        calls.append(out.getvalue())
        assert found.model.params["w"] == -2 * lr
    assert list(map(bool, calls)) == [True, False]


@pytest.mark.parametrize("max_norm", [0.5, 100.0, float("inf")])
def test_clip_follows_clip_grad_norm(max_norm):
    params = weights()
    optimizer = torch.optim.SGD(params.values(), 0.1, momentum=0.5)
    optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(params.values(), max_norm) and None
    )
    expected = run_torch(optimizer, params, range(50))
    assert_same(run(Clip(SGD(0.1, 0.5), max_norm), weights(), range(50))[0], expected)


def test_clip_is_differentiated_through_the_norm():
    options, hypers = as_tensors({"lr": 0.5, "max_norm": 0.7}, nn.Parameter)
    updater = Clip(SGD(options["lr"]), options["max_norm"])
    params = {key: value.requires_grad_() for key, value in weights().items()}

    def outcome():
        return score(run(updater, params, range(3))[0])

    oracles.assert_gradient(outcome(), outcome, params.values())
    oracles.assert_gradient(outcome(), outcome, hypers)


def test_clip_has_finite_meta_gradients_at_a_zero_gradient():
    updater = Clip(SGD(0.5), nn.Parameter(torch.tensor(1.0)))
    params = {"w": torch.zeros(2, requires_grad=True)}
    updater.update(params, updater.init(params), params)[0]["w"].sum().backward()
    assert params["w"].grad.tolist() == [0.5, 0.5]
    assert updater.max_norm.grad == 0


@pytest.mark.parametrize("weight_decay", [0, torch.tensor(0.0)])
def test_compiled_code_follows_the_rate_of_an_updater_that_it_captured(weight_decay):
    sgd, net = SGD(weight_decay=weight_decay), module({"w": torch.zeros(())})

    @dp.compile
    def stepped(net):
        return dp.adapt(lambda net, _: net.w, net, sgd, ()).model.params["w"]

    for lr in (0.5, 0.25, 0.5):
        sgd.lr = lr
        assert stepped(net) == -lr
