"""The planner's choices, as `explain` shows them."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from bench.architectures import NAMED, OTHERS
from tests.clients.cases import batch, batches, loss, mlp
from tests.observe import is_vmapped

SGD = dp.updaters.SGD(0.1)


def why(plan):
    return " ".join(plan.reasons)


def arguments(verb, data):
    return {dp.federated_round: (SGD, data), dp.maml: (SGD, data, data)}.get(verb, (data,))


every_verb = pytest.mark.parametrize(
    "verb", [dp.client_grads, dp.client_stats, dp.federated_round, dp.maml]
)


@every_verb
@pytest.mark.parametrize("vmap", [None, True, False])
def test_the_plan_is_what_the_verb_then_does(verb, vmap):
    mapped = []

    def noting(net, batch):
        mapped.append(is_vmapped(batch[0]))
        return loss(net, batch)

    given = (noting, mlp(), *arguments(verb, batch(6, 4)))
    plan = dp.explain(verb, *given, vmap=vmap, chunk_size=2)
    assert (plan.vectorised, plan.chunk_size) == ((False, 1) if vmap is False else (True, 2))
    assert ("chunk_size has no effect" in why(plan)) == (vmap is False)
    verb(*given, vmap=vmap, chunk_size=2)  # with the check on first use
    mapped.clear()
    verb(*given, vmap=vmap, chunk_size=2)
    assert mapped == [plan.vectorised] * (6 // plan.chunk_size * (1 + (verb is dp.maml)))


@pytest.mark.cpu
@every_verb
@pytest.mark.parametrize(
    ("name", "vectorised"),
    [("mlp-64x4", True), ("gru-16x2x8", True), ("charlstm", False), ("resnet20", False)],
)
def test_a_cpu_vectorises_small_clients_and_loops_over_heavy_ones(verb, name, vectorised):
    case = (NAMED | OTHERS)[name]()
    plan = dp.explain(verb, case.loss, case.net, *arguments(verb, case.batch(8)))
    assert plan.vectorised == vectorised, plan


def test_another_device_stays_vectorised_where_a_cpu_loops():
    with torch.device("meta"):
        case = NAMED["resnet20"]()
        plan = dp.explain(dp.client_grads, case.loss, case.net, case.batch(8))
    assert plan.vectorised
    assert "launching kernels" in why(plan)


def test_it_spends_no_client_and_no_random_number_and_changes_no_module():
    net, own = mlp(nn.BatchNorm1d(12), nn.Dropout(), width=12), batches(3, 5, 3)
    lazy = dp.clients(iter(own))
    torch.manual_seed(1)
    plan = dp.explain(dp.client_grads, loss, net, lazy)
    found = dp.client_grads(loss, net, lazy)
    torch.manual_seed(1)
    assert_close(found.grads, dp.client_grads(loss, net, dp.clients(iter(own))).grads)
    assert "2 shapes" in why(plan)
    assert net[1].num_batches_tracked == 0


def test_a_loss_that_cannot_be_vectorised_shows_its_line():
    def branching(net, batch):
        return loss(net, batch) * (2 if batch[0].sum() > 0 else 1)

    given = (dp.client_grads, branching, mlp(), batch(3, 4))
    plan = dp.explain(*given)
    assert (plan.vectorised, plan.factored, plan.chunk_size) == (False, False, 1)
    assert f"test_explain.py:{branching.__code__.co_firstlineno + 1}" in why(plan)
    with pytest.raises(RuntimeError, match="vmap=True"):
        dp.explain(*given, vmap=True)


@pytest.mark.parametrize("verb", [dp.client_grads, dp.maml, dp.adapt])
def test_compile_under_vmap_is_said_to_have_no_effect(verb):
    net, (x, y), plans = mlp(), batch(3, 4), []

    def explained(x):
        data = (SGD, (x[0], y[0])) if verb is dp.adapt else arguments(verb, (x, y))
        plans.append(dp.explain(verb, loss, net, *data, compile=True))
        return x

    torch.func.vmap(explained)(explained(x)[None])
    assert [plan.compiled for plan in plans] == [True, False]
    assert ["compile=True has no effect" in why(plan) for plan in plans] == [False, True]


def test_separable_is_said_to_have_no_effect_in_a_round():
    data = dp.clients(batches(3, 5), separable=True)
    plan = dp.explain(dp.federated_round, loss, mlp(), SGD, data)
    assert "separable=True has no effect" in why(plan)


@pytest.mark.accelerator
def test_it_says_why_nothing_is_factored(monkeypatch):
    given = (dp.client_stats, loss, mlp(), batch(3, 4))
    assert dp.explain(*given).factored
    assert not dp.explain(*given, taps=["0"]).factored
    dense = dp.explain(dp.client_stats, lambda net, x: net[0].weight.sum() * x[0].sum(), *given[2:])
    assert "No use of a weight can stay factored" in why(dense)
    monkeypatch.setenv("DIFFPARAMS_ACCELERATORS", "0")
    assert not (plan := dp.explain(*given)).factored
    assert "DIFFPARAMS_ACCELERATORS is 0" in why(plan)


def test_bad_arguments_raise_as_in_the_verb():
    with pytest.raises(ValueError, match="chunk_size"):
        dp.explain(dp.client_grads, loss, mlp(), batch(3, 4), chunk_size=0)
    with pytest.raises(TypeError, match="takes one of client_grads"):
        dp.explain(loss, mlp(), batch(3, 4))


@pytest.mark.cpu
@pytest.mark.accelerator
def test_a_compile_that_has_no_effect_does_not_shrink_the_chunks():
    net, sgd = nn.Sequential(nn.Linear(784, 200), nn.Linear(200, 10)), dp.updaters.SGD(0.1)
    batches = torch.randn(50, 10, 784), torch.randint(10, (50, 10))
    # After so many steps, the weights themselves are not worth keeping as factors.
    plain, asked = (
        dp.explain(dp.federated_round, loss, net, sgd, batches, steps=20, compile=flag)
        for flag in (False, True)
    )
    assert (asked.vectorised, asked.compiled, asked.chunk_size) == (True, False, plain.chunk_size)
