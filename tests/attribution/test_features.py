import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests import oracles
from tests.attribution.cases import PROBLEMS, Language, apart, dense_grads, directions
from tests.clients.cases import as_matrix, batch, loss, mlp

ROUTES = {
    "default": {},
    "vmap": {"vmap": True, "chunk_size": 2},
    "loop": {"vmap": False},
    "compiled": {"compile": True},
}


def assert_features(found, grads, queries, sketch, weights, clip):
    norms = {name: grad.flatten(1).norm(dim=1) for name, grad in grads.items()}
    assert_close(found.parameter_norms, norms)
    assert_close(found.norms, as_matrix(grads).norm(dim=1))
    assert_close(found.dots, as_matrix(grads) @ as_matrix(queries).T)
    rows = [sketch({n: grad[i] for n, grad in grads.items()}) for i in range(len(weights))]
    assert_close(found.sketch, torch.stack(rows))
    for name, grad in grads.items():
        assert_close(found.squares[name], torch.tensordot(weights, grad.square(), 1))
        factors = weights * (clip[name] / norms[name]).clamp(max=1)
        assert_close(found.sum[name], torch.tensordot(factors, grad, 1))


def everything(net, count, queries=3, size=16):
    names = list(oracles.trainable(net))
    return {
        "dot": directions(net, queries),
        "sketch": dp.Sketch(size, seed=3),
        "weights": torch.rand(count, dtype=torch.float64),
        "clip": {name: 0.05 * (1 + index) for index, name in enumerate(names)},
    }


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_feature_is_that_of_the_dense_gradients(problem, route):
    net, batches = PROBLEMS[problem]()
    given = everything(net, 5)
    options = {"per_parameter": True, "squares": True, "gram": True} | given | ROUTES[route]
    found, grads = dp.client_stats(loss, net, batches, **options), dense_grads(net, batches)
    assert_features(found, grads, *given.values())
    assert_close(found.gram, as_matrix(grads) @ as_matrix(grads).T)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(1, 30), st.integers(1, 70))
def test_a_generator_of_unequal_clients_gives_them_too(sizes, queries, size):
    net, clients = mlp(width=30), [batch(n) for n in sizes]
    given = everything(net, len(sizes), queries, size)
    source = dp.clients(iter(clients), separable=size % 2 == 0)
    found = dp.client_stats(loss, net, source, per_parameter=True, squares=True, **given)
    assert_features(found, oracles.plain_client_grads(loss, net, clients)[1], *given.values())


@pytest.mark.parametrize("problem", ["rows", "tied"])
def test_with_a_graph_every_feature_has_its_derivative(problem):
    net, batches = PROBLEMS[problem]()
    given = everything(net, 5)
    inputs = [*net.parameters(), given["weights"], *given["dot"].values()]

    def value(**options):
        found = dp.client_stats(
            loss, net, batches, per_parameter=True, squares=True, **given, **options
        )
        parts = [found.dots, found.sketch, *found.squares.values(), *found.sum.values()]
        return oracles.flat([*parts, *found.parameter_norms.values()]).sin().sum()

    assert not value().requires_grad
    for tensor in inputs:
        tensor.requires_grad_()
    assert value().requires_grad
    oracles.assert_gradient(value(create_graph=True), lambda: value(vmap=False), inputs)


def test_one_query_gives_a_vector_and_what_is_not_asked_for_is_none():
    net, batches = PROBLEMS["rows"]()
    query = directions(net)
    found = dp.client_stats(loss, net, batches, dot=query)
    assert_close(found.dots, as_matrix(dense_grads(net, batches)) @ oracles.flat(query))
    assert (found.parameter_norms, found.sketch, found.squares) == (None, None, None)


def test_an_empty_sample_has_empty_features():
    net = mlp()
    found = dp.client_stats(
        loss, net, batch(0, 1), per_parameter=True, squares=True, **everything(net, 0)
    )
    assert (found.dots.shape, found.sketch.shape) == ((0, 3), (0, 16))
    assert found.parameter_norms["0.bias"].shape == (0,)
    assert_close(found.squares["0.bias"], torch.zeros(12, dtype=torch.float64))


def test_a_nan_client_of_weight_zero_spoils_no_sum():
    net, batches = PROBLEMS["examples"]()
    given = everything(net, 5)
    given["weights"][2] = 0
    expected = dp.client_stats(loss, net, batches, squares=True, **given)
    batches[0][2] = torch.nan
    found = dp.client_stats(loss, net, batches, squares=True, **given)
    assert_close((found.sum, found.squares), (expected.sum, expected.squares))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128])
def test_other_dtypes_have_real_features_in_at_least_single_precision(dtype):
    def energy(net, x):
        return net(x).abs().square().sum()

    net, x = nn.Linear(20, 20, dtype=dtype), torch.randn(4, 2, 20, dtype=dtype)
    query, sketch = {n: torch.randn_like(p) for n, p in net.named_parameters()}, dp.Sketch(8)
    found = dp.client_stats(energy, net, x, dot=query, sketch=sketch, squares=True)
    grads = oracles.plain_client_grads(energy, net, list(x))[1]
    wide = torch.promote_types(dtype, torch.float32)
    expected = (
        (as_matrix(grads).to(wide) @ oracles.flat(query).to(wide).conj()).real,
        sketch(grads, axes=1),
        grads["weight"].to(wide).abs().square().sum(0),
    )
    for ours, theirs in zip(
        (found.dots, found.sketch, found.squares["weight"]), expected, strict=True
    ):
        assert_close(ours, theirs, rtol=0, atol=4 * torch.finfo(dtype).eps * theirs.abs().max())


@pytest.mark.accelerator
@pytest.mark.cpu
def test_a_tied_head_never_forms_a_clients_gradient():
    net, ids = Language(), torch.randint(5, (16, 1, 3))
    net.table = nn.Embedding(5000, 24)
    options = {"dot": directions(net), "sketch": dp.Sketch(64), "clip": 1.0, "vmap": True}

    def run():
        return dp.client_stats(loss, net, (ids, ids[:, 0]), **options)

    run()
    assert oracles.peak_bytes(run) < 16 * net.table.weight.nbytes


def test_a_tied_gradient_that_cancels_keeps_its_small_norm():
    def cancelling(net, ids):
        return (net.weight[ids[0]].sum() - 0.9999 * (torch.ones(1, 30) @ net.weight.T)[0, 1]) * 1e3

    net, ids = nn.Embedding(30, 30), torch.ones(2, 1, 1, dtype=torch.int64)
    found = dp.client_stats(cancelling, net, ids).norms
    # Off the CPU it is a bound from above, which spares a wait for the device.
    assert (found > 0.5).all()
    assert not found.is_cpu or (found < 0.6).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda q: {"dot": q | {"0.wieght": q["0.weight"]}},
            ValueError,
            "'0.wieght'.*Did you mean",
        ),
        (lambda q: {"dot": {"0.weight": q["0.weight"]}}, ValueError, "no entry.*'0.bias'"),
        (lambda q: {"dot": q | {"2.bias": torch.ones(4)}}, ValueError, r"'2.bias'.*\(4,\)"),
        (
            lambda q: {"dot": q | {"0.weight": q["0.weight"][None]}},
            ValueError,
            "'0.bias'.*1 queries",
        ),
        (lambda q: {"dot": q["0.weight"]}, TypeError, "map names to tensors"),
        (lambda q: {"clip": {"0.weight": 1}}, ValueError, "clip has no entry.*'0.bias'"),
        (lambda q: {"clip": dict.fromkeys(q, 0)}, ValueError, r"clip\['0.weight'\].*positive"),
        (lambda q: {"sketch": 64}, TypeError, "must be a Sketch"),
        (lambda q: {"squares": "no"}, TypeError, "True or False"),
    ],
)
def test_a_bad_option_is_named(change, error, message):
    net, batches = PROBLEMS["examples"]()
    with pytest.raises(error, match=message):
        dp.client_stats(loss, net, dp.clients(apart(batches)), **change(directions(net)))
