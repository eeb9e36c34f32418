"""`adapt` of a stack, and a stack of updaters in `maml`."""

import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import assert_gradient, plain_maml_losses, plain_training
from tests.zoo import CASES

RATES = (0.05, 0.1, 0.3)
METHODS = [
    dp.methods.Reverse(),
    dp.methods.Checkpoint(),
    dp.methods.Truncate(3),
    dp.methods.Forward(),
]


def perturbed(module, count=3):
    nets = [copy.deepcopy(module) for _ in range(count)]
    with torch.no_grad():
        for param in (param for net in nets for param in net.parameters()):
            param.add_(0.1 * torch.randn_like(param))
    return nets


def sgd(rate, momentum=0.5):
    return functools.partial(torch.optim.SGD, lr=float(rate), momentum=momentum)


def stack_of_sgd(rates, momentum=0.5):
    return dp.stack([dp.updaters.SGD(rate, momentum=momentum) for rate in rates])


@given(
    kind=st.sampled_from(["mlp", "batch_norm", "frozen_params", "unused_params"]),
    stacked=st.sampled_from(["model", "updater", "both"]),
    data=st.sampled_from(["own", "per_step", "steps", "clients", "shared", "shared steps"]),
    options=st.sampled_from([{}, {"vmap": False}, {"chunk_size": 2}, {"compile": True}]),
    graph=st.booleans(),
)
def test_each_member_trains_as_it_would_alone(kind, stacked, data, options, graph):
    case = CASES[kind]()
    nets = [case.model] * 3 if stacked == "updater" else perturbed(case.model)
    rates = [0.1] * 3 if stacked == "model" else RATES
    model = case.model if stacked == "updater" else dp.stack(nets)
    updater = dp.updaters.SGD(0.1, momentum=0.5) if stacked == "model" else stack_of_sgd(rates)
    table = [[case.batch(4, 10 * member + step) for step in range(2)] for member in range(3)]
    if data == "own":
        table = [[row[0]] * 2 for row in table]
        batch = dp.stack(row[0] for row in table)
        options = options | {"steps": 2}
    elif data == "per_step":
        batch = dp.per_step(dp.stack(map(dp.stack, table)))
    elif data == "steps":
        batch = dp.steps([dp.stack(column) for column in zip(*table, strict=True)])
    elif data == "clients":
        table[1] = [case.batch(size, 0) for size in (3, 5)]
        batch = dp.clients([dp.steps(row) for row in table])
    else:
        table = [table[0]] * 3
        source = dp.per_step(dp.stack(table[0])) if data == "shared" else dp.steps(table[0])
        batch = dp.shared(source)

    with torch.set_grad_enabled(graph):
        adapted = dp.adapt(case.loss, model, updater, batch, **options)
    assert adapted.losses.requires_grad == graph
    members = dp.unstack(adapted.model)
    for index, (net, rate, batches) in enumerate(zip(nets, rates, table, strict=True)):
        expected, losses = plain_training(case.loss, net, sgd(rate), batches)
        assert_close(adapted.losses[index], losses)
        assert_close(members[index].state_dict(), expected.state_dict())


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_each_members_rate_and_the_shared_weights_get_their_gradients(method, compile):
    case = CASES["mlp"]()
    batch = case.batch(5, 0)
    rates = torch.tensor(RATES, dtype=torch.float64, requires_grad=True)
    adapted = dp.adapt(
        case.loss,
        case.model,
        stack_of_sgd(rates),
        dp.shared(batch),
        steps=3,
        method=method,
        compile=compile,
    )

    def oracle():
        runs = [plain_training(case.loss, case.model, sgd(r), [batch] * 3) for r in rates.tolist()]
        return sum(losses.sum() for _, losses in runs)

    assert_gradient(adapted.losses.sum(), oracle, [rates, *case.model.parameters()])


def ridge(net, batch, decay):
    x, y = batch
    return (net(x) - y).square().mean() + decay * net.weight.square().sum()


def ridge_problem():
    x, y = torch.randn(8, 2, dtype=torch.float64), torch.randn(8, 1, dtype=torch.float64)
    decays = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64, requires_grad=True)
    return dp.detach(nn.Linear(2, 1, bias=False).double()), (x, y), decays


def test_implicit_gives_each_member_the_gradient_of_its_own_fixed_point():
    model, (x, y), decays = ridge_problem()
    options = {"client_args": (decays,), "steps": 60, "method": dp.methods.Implicit()}
    adapted = dp.adapt(ridge, model, stack_of_sgd([0.15] * 3, 0), dp.shared((x, y)), **options)

    def oracle():
        matrices = x.T @ x / 8 + decays[:, None, None] * torch.eye(2)
        return (matrices.inverse() @ x.T @ y / 8).square().sum()

    assert_gradient(adapted.model.flat().square().sum(), oracle, [decays], rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"vmap": False}], ids=str)
@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_a_member_that_diverges_changes_no_other(method, options):
    def run(rates):
        torch.manual_seed(0)
        model, batch, decays = ridge_problem()
        updaters = stack_of_sgd(rates)
        given = {"client_args": (decays,), "steps": 5, "method": method, **options}
        adapted = dp.adapt(ridge, model, updaters, dp.shared(batch), **given)
        (grad,) = torch.autograd.grad(adapted.losses[:, -1].sum(), decays)
        return adapted.losses, adapted.model.flat(), grad

    found, expected = run([0.1, 1e200, 0.2]), run([0.1, 0.1, 0.2])
    assert found[0][1, -1].isnan()
    assert_close([tensor[::2] for tensor in found], [tensor[::2] for tensor in expected])


@torch.no_grad()
def test_members_go_on_from_a_stack_of_states_or_from_one_for_all():
    case = CASES["mlp"]()
    batch = dp.shared(case.batch(5, 0))
    adams = dp.stack([dp.updaters.Adam(rate) for rate in RATES])
    whole = dp.adapt(case.loss, case.model, adams, batch, steps=4)
    first = dp.adapt(case.loss, case.model, adams, batch, steps=2)
    second = dp.adapt(case.loss, first.model, adams, batch, steps=2, state=first.state)
    assert_close(torch.cat([first.losses, second.losses], 1), whole.losses)

    model, state, adam = (dp.unstack(tree)[1] for tree in (first.model, first.state, adams))
    alone = dp.adapt(case.loss, model, adam, batch, steps=2, state=state)
    assert_close(alone.losses, second.losses[1])
    for one_state in (state, dp.shared(state)):
        branched = dp.adapt(case.loss, model, adams, batch, steps=2, state=one_state)
        assert_close(branched.losses[1], second.losses[1])


@pytest.mark.parametrize("vmap", [True, False])
def test_aux_taps_and_only_are_those_of_each_member(vmap):
    case = CASES["mlp"]()
    nets, batch = perturbed(case.model), case.batch(5, 0)

    def loss(net, batch):
        return case.loss(net, batch), net(batch[0])

    options = {"steps": 2, "has_aux": True, "taps": ["1"], "only": "2.*"}
    updater = dp.updaters.SGD(0.3)
    found = dp.adapt(loss, dp.stack(nets), updater, dp.shared(batch), vmap=vmap, **options)
    alone = dp.adapt(loss, nets[2], updater, batch, **options)
    assert_close(found.aux[2], alone.aux)
    assert_close(found.model.flat()[2], alone.model.flat())
    assert_close(found.taps["1"][0].value[2], nets[2][:2](batch[0]))
    assert_close(alone.taps["1"][0].value, nets[2][:2](batch[0]))


@pytest.mark.parametrize("vmap", [True, False])
def test_no_steps_give_each_member_a_copy_of_the_model(vmap):
    case = CASES["mlp"]()
    batch = dp.shared(case.batch(5, 0))
    adapted = dp.adapt(case.loss, case.model, stack_of_sgd(RATES), batch, steps=0, vmap=vmap)
    before = dp.functional(case.model).flat()
    with torch.no_grad():
        case.model[0].weight.add_(1)
        adapted.state["0.bias"]["momentum_buffer"][0].add_(1)
    assert adapted.losses.shape == (3, 0)
    assert_close(adapted.model.flat(), before.expand(3, -1))
    assert not adapted.state["0.bias"]["momentum_buffer"][1].any()


def test_explain_gives_the_plan_of_the_members():
    case = CASES["mlp"]()
    given = (case.loss, case.model, stack_of_sgd(RATES), dp.shared(case.batch(5, 0)))
    plan = dp.explain(dp.adapt, *given, chunk_size=2)
    assert (plan.vectorised, plan.chunk_size) == (True, 2)


def test_mistakes_with_members_are_refused():
    case = CASES["mlp"]()
    batch, updaters = case.batch(5, 0), stack_of_sgd(RATES)
    with pytest.raises(ValueError, match=r"pass shared\(batch\)"):
        dp.adapt(case.loss, dp.stack([case.model] * 3), updaters, batch)
    with pytest.raises(ValueError, match=r"pass shared\(batch\)"):
        dp.adapt(case.loss, case.model, updaters, batch)
    with pytest.raises(ValueError, match="updater.* has 3 members"):
        dp.adapt(case.loss, dp.stack([case.model] * 2), updaters, dp.shared(batch))
    unequal = dp.clients([dp.steps([batch] * count) for count in (1, 2, 2)])
    with pytest.raises(ValueError, match="takes 2 steps and another takes 1"):
        dp.adapt(case.loss, case.model, updaters, unequal)
    for backward in (False, True):
        with pytest.raises(ValueError, match="Task 1 takes 2 steps and another takes 1"):
            dp.maml(case.loss, case.model, updaters, unequal, dp.shared(batch), backward=backward)
    with pytest.raises(ValueError, match="vmap is for the members"):
        dp.adapt(case.loss, case.model, dp.updaters.SGD(0.1), batch, vmap=True)
    with pytest.raises(TypeError, match=r"pass stack\(updaters\)"):
        dp.adapt(case.loss, case.model, [dp.updaters.SGD(0.1)], batch)
    with pytest.raises(TypeError, match="must be an Updater"):
        dp.adapt(case.loss, case.model, dp.stack([case.model] * 3), dp.shared(batch))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"vmap": False},
        {"compile": True},
        {"method": dp.methods.Checkpoint()},
        {"chunk_size": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("steps", [1, 2])
def test_maml_gives_each_task_its_own_updater(options, steps):
    case = CASES["mlp"]()
    support, query = [case.batch(5, task) for task in range(3)], case.batch(5, 9)
    rates = torch.tensor(RATES, dtype=torch.float64, requires_grad=True)

    def run(**more):
        batches = (dp.stack(support), dp.shared(query))
        return dp.maml(case.loss, case.model, stack_of_sgd(rates), *batches, steps=steps, **more)

    def oracle():
        pairs = zip(rates.tolist(), support, strict=True)
        rows = [
            plain_maml_losses(case.loss, case.model, sgd(r), [s], [query], steps) for r, s in pairs
        ]
        return torch.cat(rows).mean()

    assert_gradient(run(**options).losses.mean(), oracle, [rates, *case.model.parameters()])
    run(**options, backward=True)
    assert_close(rates.grad, torch.autograd.grad(run().losses.mean(), rates)[0])


@pytest.mark.parametrize("options", [{}, {"vmap": False}, {"compile": True}], ids=str)
@pytest.mark.parametrize("batch", [None, dp.shared(None)], ids=["none", "shared"])
def test_a_sweep_needs_no_data(batch, options):
    updaters = stack_of_sgd([0.125, 0.25], momentum=0)
    runs = dp.adapt(lambda w, _: w**2, torch.ones(()), updaters, batch, steps=2, **options)
    assert runs.model.tolist() == [0.75**2, 0.5**2]


def test_members_refuse_an_empty_loader_unless_no_step_is_meant():
    case = CASES["mlp"]()
    given = (case.loss, case.model, stack_of_sgd(RATES))
    loader = torch.utils.data.DataLoader(torch.ones(3, 4), batch_size=4, drop_last=True)
    with pytest.raises(ValueError, match="gave no batch"):
        dp.adapt(*given, dp.shared(dp.steps(loader)))
    assert dp.adapt(*given, dp.shared(dp.steps(loader, length=0))).losses.shape == (3, 0)


@pytest.mark.cpu
@pytest.mark.parametrize("graph", [False, True])
def test_members_with_their_own_numbers_keep_large_weights_factored(graph):
    net = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1)).double()
    x = torch.randn(2, 300, dtype=torch.float64)
    settings = [(0.01, 0.0), (0.02, 0.5), (0.03, 0.9), (0.04, 0.2)]
    updaters = dp.stack([dp.updaters.SGD(lr, m, weight_decay=m) for lr, m in settings])
    given = (lambda net, x: net(x).square().mean(), net, updaters, dp.shared(x))
    with torch.set_grad_enabled(graph):
        assert "factors of rank 6" in str(dp.explain(dp.adapt, *given, steps=3))
        adapted = dp.adapt(*given, steps=3)
    for member, (lr, m) in zip(adapted.model, settings, strict=True):
        optimizer = functools.partial(torch.optim.SGD, lr=lr, momentum=m, weight_decay=m)
        expected, _ = plain_training(given[0], net, optimizer, [x] * 3)
        assert_close(member.state_dict(), expected.state_dict())


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(
    "updater", [dp.updaters.SGD(0.1), dp.updaters.Adam(0.1)], ids=["SGD", "Adam"]
)
def test_members_that_share_everything_draw_their_own_dropout(updater, graph):
    net, x = nn.Sequential(nn.Linear(4, 64), nn.Dropout()), dp.shared(torch.randn(5, 4))
    with torch.set_grad_enabled(graph):
        runs = dp.adapt(lambda net, x: net(x).square().sum(), net, dp.stack([updater] * 3), x)
    assert len(runs.losses.unique()) == 3
