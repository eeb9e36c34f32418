"""Frozen weights in a carried Model are not copied, stored or differentiated."""

import pytest
import torch
from torch import nn
from torch.func import grad
from torch.testing import assert_close

import diffparams as dp
from diffparams.methods import Checkpoint, Forward, Implicit, Reverse, Truncate

both = pytest.mark.parametrize("compile", [False, True])


def half_frozen():
    return nn.Sequential(nn.Linear(3, 40).requires_grad_(False), nn.Linear(40, 1)).double()


def step(model, _, rate):
    new = {name: w / 8 + rate * model.frozen["0.bias"].sum() for name, w in model.params.items()}
    return model.replace(params=new), None


def trained(net, rate, step=step, **options):
    return dp.unroll(step, dp.detach(net), args=(rate,), length=12, **options)[0]


def score(model):
    return model(torch.ones(3, dtype=torch.float64)).sum()


def new_rate():
    return torch.tensor(0.3, dtype=torch.float64, requires_grad=True)


def test_detach_copies_all_but_frozen_weights():
    net = half_frozen()
    model = dp.detach(net)
    assert model.frozen["0.weight"].is_set_to(net[0].weight)
    assert not model.params["1.weight"].is_set_to(net[1].weight)
    net.requires_grad_()
    assert not model.frozen["0.weight"].requires_grad


@pytest.mark.slow
@both
@pytest.mark.parametrize(
    "method",
    [Reverse(), Checkpoint(), Checkpoint(1), Forward(), Truncate(12), Implicit()],
    ids=repr,
)
def test_they_come_out_as_they_went_in(method, compile):
    net, rate = half_frozen(), new_rate()
    model = trained(net, rate, method=method, compile=compile)
    assert model.frozen["0.weight"].is_set_to(net[0].weight)
    assert not any(tensor.requires_grad for tensor in model.frozen.values())
    expected = torch.autograd.grad(score(trained(net, rate)), rate)[0]
    assert_close(torch.autograd.grad(score(model), rate)[0], expected)
    assert_close(grad(lambda rate: score(trained(net, rate, method=method)))(rate), expected)


@pytest.mark.cpu
def test_no_replay_differentiates_them_and_no_file_holds_them(tmp_path):
    def watched(model, _, rate):
        assert not any(tensor.requires_grad for tensor in model.frozen.values())
        return step(dp.detach(model), None, rate)

    model = trained(half_frozen(), new_rate(), watched, method=Checkpoint(store=tmp_path))
    states = [torch.load(path, weights_only=True) for path in tmp_path.rglob("*.pt")]
    assert {max(tensor.numel() for tensor in state) for state in states} == {40}
    score(model).backward()


@both
@pytest.mark.parametrize("method", [Checkpoint(), Forward()], ids=repr)
def test_a_step_that_replaces_them_gets_their_gradient(method, compile):
    def thawing(model, _, rate):
        noise = torch.rand_like(rate)
        model = model.replace(params={"0.bias": model.frozen["0.bias"].sin() + rate * noise})
        return step(model, None, rate)

    def found(method):
        torch.manual_seed(0)
        model = trained(half_frozen(), rate := new_rate(), thawing, method=method, compile=compile)
        return model.frozen, torch.autograd.grad(score(model), rate)

    assert_close(found(method), found(Reverse()))


def test_one_that_requires_grad_gets_it():
    net, bias = half_frozen(), torch.randn(40, dtype=torch.float64, requires_grad=True)

    def slope(method):
        model = dp.functional(net).replace(params={"0.bias": bias})
        model, _ = dp.unroll(step, model, args=(0.3,), length=4, method=method)
        return torch.autograd.grad(score(model), bias)

    assert_close(slope(Checkpoint()), slope(Reverse()))


@pytest.mark.parametrize("method", [dp.methods.Checkpoint(), dp.methods.Truncate(4)], ids=str)
def test_the_first_carry_is_differentiated_just_when_it_is_asked_for(method):
    first, rate = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (0.5, 1.5))
    flags = []

    def step(x, _, rate):
        flags.append(x.requires_grad)
        return (rate * x).sin(), None

    plain = first
    for _ in range(4):
        plain = (rate * plain).sin()
    expected = torch.autograd.grad(plain, (first, rate))
    last, _ = dp.unroll(step, first, args=(rate,), length=4, method=method)
    for tensor, own in zip((rate, first), expected[::-1], strict=True):
        flags.clear()
        torch.testing.assert_close(torch.autograd.grad(last, tensor, retain_graph=True)[0], own)
        assert all(flags) == (tensor is first)
