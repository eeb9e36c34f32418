"""Many cotangents through one training run."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import batch, mlp

M = dp.methods
METHODS = [
    M.Reverse(),
    M.Checkpoint(),
    M.Checkpoint(1),
    M.Checkpoint(store="cpu"),
    M.Truncate(2),
    M.Forward(),
]


def weighted(net, batch, weights):
    x, y = batch
    return (nn.functional.cross_entropy(net(x), y, reduction="none") * weights).mean()


def by_flag(scores, weights, seeds):
    return torch.autograd.grad(scores(weights), weights, seeds, is_grads_batched=True)[0]


def by_vmap(scores, weights, seeds):
    found = scores(weights)
    return torch.func.vmap(lambda seed: torch.autograd.grad(found, weights, seed)[0])(seeds)


def by_vjp(scores, weights, seeds):
    return torch.func.vmap(torch.func.vjp(scores, weights)[1])(seeds)[0]


def by_nested_vmaps(scores, weights, seeds):
    pullback = torch.func.vjp(scores, weights)[1]
    return torch.func.vmap(torch.func.vmap(pullback))(seeds[:, None])[0][:, 0]


def one_at_a_time(scores, weights, seeds):
    found = scores(weights)
    return torch.stack(
        [torch.autograd.grad(found, weights, s, retain_graph=True)[0] for s in seeds]
    )


def assert_like_a_loop(way, scores):
    weights = torch.rand(4, dtype=torch.float64, requires_grad=True)
    seeds, found = torch.randn(3, 6, dtype=torch.float64), []
    for each in (way, one_at_a_time):
        torch.manual_seed(1)
        found.append(each(scores, weights, seeds))
    assert_close(*found)
    assert found[0].abs().min() > 0


@pytest.mark.slow
@pytest.mark.parametrize("way", [by_flag, by_vmap, by_vjp, by_nested_vmaps])
@pytest.mark.parametrize("data", ["stacked", "pieces", "compiled"])
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_every_method_maps_its_backward_pass_with_dropout_on(method, data, way):
    net, held_out = dp.detach(mlp(nn.Dropout(0.2))), batch(2)[0]
    batches = dp.per_step(batch(5, 4))
    if data == "pieces":
        batches = dp.steps([dp.micro_batches([batch(4), batch(4)]) for _ in range(3)])

    def scores(weights):
        options = {"args": (weights,), "method": method, "compile": data == "compiled"}
        trained = dp.adapt(weighted, net, dp.updaters.Adam(0.1, eps_root=1e-4), batches, **options)
        return trained.model(held_out).flatten() + trained.losses.sum()

    assert_like_a_loop(way, scores)


@pytest.mark.parametrize("way", [by_flag, by_vmap, by_vjp])
@pytest.mark.parametrize("compile", [False, True])
def test_so_does_implicit(way, compile):
    net, data, held_out = dp.detach(nn.Linear(10, 3).double()), batch(4), batch(2)[0]

    def scores(weights):
        sgd = dp.updaters.SGD(0.3, weight_decay=1.0)
        options = {"args": (weights,), "method": M.Implicit(), "compile": compile}
        return dp.adapt(weighted, net, sgd, data, steps=50, **options).model(held_out).flatten()

    assert_like_a_loop(way, scores)


@pytest.mark.parametrize("way", [by_flag, by_vmap])
def test_the_steps_are_replayed_once_for_all_queries(way):
    def step(x, _, weights):
        runs.append(1)
        return (x * weights.sum()).sin(), None

    def scores(weights):
        start = torch.rand(6, dtype=torch.float64)
        return dp.unroll(step, start, args=(weights,), length=9, method=M.Checkpoint())[0]

    runs = []
    way(scores, torch.rand(4, dtype=torch.float64, requires_grad=True), torch.eye(6).double())
    assert len(runs) == 18


@pytest.mark.parametrize("way", [by_flag, by_vmap])
def test_a_compiled_function_takes_many_cotangents(way):
    matrix = torch.randn(6, 4, dtype=torch.float64)
    assert_like_a_loop(way, dp.compile(lambda weights: (matrix @ weights).sin()))
