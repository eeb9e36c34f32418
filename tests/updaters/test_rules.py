import inspect

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import diffparams as dp
from tests import oracles
from tests.updaters.cases import (
    CASES,
    DEFAULTS,
    FULL,
    TABLE,
    as_tensors,
    assert_same,
    loss,
    module,
    ours,
    run,
    run_torch,
    score,
    theirs,
    weights,
)


@pytest.mark.parametrize(("name", "options"), CASES + DEFAULTS)
@pytest.mark.usefixtures("exact_muon")
def test_fifty_steps_follow_torch_optim(name, options):
    params = weights(name)
    optimizer = theirs(name, params.values(), options)
    expected = run_torch(optimizer, params, range(50))
    found, state = run(ours(name, options), weights(name), range(50))
    assert_same(found, expected)
    for key, param in params.items():
        for slot, value in optimizer.state[param].items():
            assert_same(state[key][slot].double(), value)


def test_muon_follows_torch_to_the_precision_of_bfloat16():
    start, params = weights("Muon"), weights("Muon")
    expected = run_torch(torch.optim.Muon(params.values()), params, range(50))
    found, _ = run(dp.updaters.Muon(), start, range(50))
    for key, value in expected.items():
        assert (found[key] - value).norm() < 0.05 * (value - start[key]).norm()


@pytest.mark.parametrize("name", TABLE)
def test_arguments_and_defaults_are_those_of_torch_optim(name):
    def arguments(cls):
        left_out = ("params", "switches", "foreach", "fused", "capturable", "differentiable")
        found = inspect.signature(cls).parameters.values()
        return [(p.name, p.default) for p in found if p.name not in left_out]

    ours = [pair for pair in arguments(getattr(dp.updaters, name)) if pair != ("eps_root", 0.0)]
    assert ours == arguments(getattr(torch.optim, name))


@pytest.mark.parametrize(("name", "options"), FULL[:-2])
def test_complex_parameters_follow_torch_optim(name, options):
    params = weights(name, torch.complex128)
    expected = run_torch(theirs(name, params.values(), options), params, range(8))
    assert_same(run(ours(name, options), weights(name, torch.complex128), range(8))[0], expected)


@pytest.mark.parametrize(("name", "options"), FULL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_low_precision_keeps_its_dtypes_and_stays_close(name, options, dtype):
    updater = ours(name, as_tensors(options, torch.clone)[0])
    start = {key: value.to(dtype) for key, value in weights(name).items()}
    found, state = run(updater, start, range(2))
    dtypes = [optree.tree_map(lambda t: t.dtype, s) for s in (state, updater.init(start))]
    assert dtypes[0] == dtypes[1]
    expected, _ = run(updater, {key: value.double() for key, value in start.items()}, range(2))
    expected = {key: value.to(dtype) for key, value in expected.items()}
    assert_same(found, expected, 1e-5 if dtype == torch.float32 else 0.05)


@pytest.mark.parametrize(("name", "options"), FULL)
def test_vmap_runs_a_value_of_every_hyperparameter_per_run(name, options):
    params = weights(name)

    def outcome(factor):
        scaled = as_tensors(options, lambda value: value * factor)[0]
        return score(run(ours(name, scaled), params, range(3))[0])

    factors = torch.tensor([1.0, 0.97], requires_grad=True)
    expected = torch.stack([outcome(factor) for factor in factors])
    slopes, values = torch.vmap(torch.func.grad_and_value(outcome))(factors)
    assert_same(values, expected)
    assert_same(slopes, torch.autograd.grad(expected.sum(), factors)[0])
    assert_same(torch.func.jvp(outcome, (factors[0],), (torch.ones(()),))[1], slopes[0])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), FULL)
def test_compiled_steps_give_the_eager_meta_gradients(name, options):
    options, hypers = as_tensors(options, nn.Parameter)
    net = module({"a.wide": weights()["a.wide"]})
    times = dp.per_step(torch.arange(7.0))

    def results(compile):
        params = dp.adapt(loss, net, ours(name, options), times, compile=compile).model.params
        wrt = [*net.parameters(), *hypers]
        return params, torch.autograd.grad(score(params), wrt, materialize_grads=True)

    assert_same(results(compile=True), results(compile=False))


@given(
    st.sampled_from(list(TABLE)[:-1]),
    st.lists(st.integers(1, 3), max_size=3),
    st.lists(st.sampled_from([0.0, 1e-9, -0.3, 2.0, 1e6]), min_size=1, max_size=8),
)
def test_any_shape_and_gradient_size_follows_torch_optim(name, shape, sizes):
    param = torch.randn(shape)
    updater, params = ours(name, {}), {"w": param.clone()}
    optimizer, state = theirs(name, [param], {}), updater.init(params)
    for size in sizes:
        param.grad = size * torch.rand(shape)
        params, state = updater.update({"w": param.grad}, state, params)
        optimizer.step()
    assert_same(params["w"], param)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_meta_gradients_match_finite_differences(name, options):
    options, hypers = as_tensors(options, nn.Parameter)
    updater = ours(name, options)
    assert set(updater.parameters()) == set(hypers)
    params = {key: value.requires_grad_() for key, value in weights(name).items()}

    def outcome():
        new, state = run(updater, params, range(7))
        return score(new) + (state["vector"]["ax"].sum() if name == "ASGD" else 0)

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
