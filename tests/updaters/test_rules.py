import pytest
import torch
from torch import nn

from tests import oracles
from tests.updaters.cases import (
    CASES,
    DEFAULTS,
    FULL,
    as_tensors,
    assert_same,
    ours,
    run,
    run_torch,
    score,
    theirs,
    weights,
)


@pytest.mark.parametrize(("name", "options"), CASES + DEFAULTS)
def test_fifty_steps_follow_torch_optim(name, options):
    params = weights(name)
    expected = run_torch(theirs(name, params.values(), options), params, range(50))
    assert_same(run(ours(name, options), weights(name), range(50))[0], expected)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_meta_gradients_match_finite_differences(name, options):
    options, hypers = as_tensors(options, nn.Parameter)
    updater = ours(name, options)
    assert set(updater.parameters()) == set(hypers)
    params = {key: value.requires_grad_() for key, value in weights(name).items()}

    def outcome():
        return score(run(updater, params, range(7))[0])

    found = torch.autograd.grad(outcome(), hypers, materialize_grads=True)
    with torch.no_grad():
        expected = [oracles.finite_difference(outcome, [hyper], [1], 1e-7) for hyper in hypers]
    assert_same(list(found), expected, 1e-5)
    oracles.assert_gradient(outcome(), outcome, params.values(), rtol=1e-5)


@pytest.mark.parametrize(("name", "options"), FULL)
def test_a_plain_tensor_gets_the_gradient_of_a_parameter(name, options):
    def gradients(make):
        tensors, hypers = as_tensors(options, make)
        outcome = score(run(ours(name, tensors), weights(name), range(3))[0])
        return torch.autograd.grad(outcome, hypers, materialize_grads=True)

    assert_same(gradients(torch.Tensor.requires_grad_), gradients(nn.Parameter))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("name", "options"), CASES + DEFAULTS)
def test_meta_gradients_are_finite_where_a_gradient_is_zero(name, options, dtype):
    options, hypers = as_tensors(options | {"lr": 0.1}, nn.Parameter)
    updater = ours(name, options)
    start = {"dead": torch.zeros(2, 2, dtype=dtype), "half": torch.eye(2, dtype=dtype)}
    params = {key: value.requires_grad_() for key, value in start.items()}
    state = updater.init(params)
    for _ in range(7):
        params, state = updater.update({k: p**3 for k, p in params.items()}, state, params)
    outcome = sum(param.exp().sum() for param in params.values())
    grads = torch.autograd.grad(outcome, [*start.values(), *hypers], materialize_grads=True)
    assert oracles.flat(grads).isfinite().all()
