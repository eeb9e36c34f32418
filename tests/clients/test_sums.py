"""The weighted sum over clients, in `client_stats` and `ClientGrads`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import flat

both_ways = pytest.mark.parametrize("vmap", [True, False], ids=["vmap", "loop"])
LONG_SUM = {"rtol": 1e-4, "atol": 0}


def loss(net, x):
    return net(x).tanh().square().mean()


def plain_sum(net, batches, weights, clip):
    """The flat sum of the clipped, weighted gradients, with its graph."""
    total = 0
    for x, weight in zip(batches, weights, strict=True):
        grad = flat(torch.autograd.grad(loss(net, x), list(net.parameters()), create_graph=True))
        total = total + weight * grad * (clip / grad.norm()).clamp(max=1)
    return total


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_clipped_sum_of_half_precision_gradients_is_not_rounded(dtype):
    net, x = nn.Linear(4, 1, bias=False, dtype=dtype), torch.full((2501, 1, 4), 3.0, dtype=dtype)

    def total(net, x):
        return net(x).sum()

    expected = torch.full((1, 4), 2501 * 0.25)
    assert_close(dp.client_stats(total, net, x, clip=0.5).sum["weight"], expected, **LONG_SUM)
    assert_close(dp.client_grads(total, net, x).sum(clip=0.5)["weight"], expected, **LONG_SUM)
    assert dp.client_stats(total, net, x).sum["weight"].dtype == dtype

    dp.accumulate(net, dp.client_stats(total, net, x[:4], clip=0.5).sum)
    assert_close(net.weight.grad, torch.ones(1, 4, dtype=dtype))


@both_ways
@pytest.mark.parametrize("lazy", [False, True], ids=["tensor", "generator"])
def test_a_nan_client_of_weight_zero_leaves_the_gradient_of_the_sum_alone(vmap, lazy):
    net, x = nn.Linear(3, 2).double(), torch.randn(5, 4, 3).double()
    weights, others = torch.tensor([1.0, 2.0, 0.0, 0.5, 3.0]).double(), [0, 1, 3, 4]
    x[2, 0, 0] = torch.nan
    batches = dp.clients(iter(x)) if lazy else x
    options = {"weights": weights, "clip": 0.3, "gram": True, "chunk_size": 2, "vmap": vmap}
    stats = dp.client_stats(loss, net, batches, create_graph=True, **options)

    expected = plain_sum(net, x[others], weights[others], 0.3)
    assert_close(flat(stats.sum), expected)
    assert stats.norms.isnan().tolist() == [False, False, True, False, False]
    assert_close(stats.gram.diagonal()[others], stats.norms[others].square())
    gradients = (
        torch.autograd.grad(t.sin().sum(), net.weight, retain_graph=True)
        for t in (flat(stats.sum), expected)
    )
    assert_close(*gradients)

    assert stats.gram[2].isnan().all()
    products = stats.gram[others][:, others].sum()
    expected = plain_sum(net, x[others], [1] * 4, clip=1e9).square().sum()
    assert_close(*(torch.autograd.grad(t, net.weight) for t in (products, expected)))


@pytest.mark.parametrize("name", ["batches", "weights", "clip"])
def test_an_input_that_requires_grad_gets_its_gradient_unasked(name):
    net = nn.Linear(3, 2).double()
    inputs = {"batches": torch.randn(4, 2, 3), "weights": torch.rand(4), "clip": torch.tensor(0.1)}
    inputs = {key: tensor.double().requires_grad_(key == name) for key, tensor in inputs.items()}
    totals = flat(dp.client_stats(loss, net, **inputs).sum), plain_sum(net, **inputs)
    assert_close(*(torch.autograd.grad(total.sin().sum(), inputs[name]) for total in totals))


def test_a_round_gives_data_that_requires_grad_its_gradient_unasked():
    net, x = nn.Linear(3, 2).double(), torch.randn(4, 2, 3).double().requires_grad_()
    mean = dp.federated_round(loss, net, dp.updaters.SGD(0.1), x).model.flat()
    expected = flat(list(net.parameters())) - 0.1 * plain_sum(net, x, [0.25] * 4, 1e9)
    assert_close(*(torch.autograd.grad(total.sin().sum(), x) for total in (mean, expected)))


@both_ways
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_layer_without_units_has_empty_sums(vmap):
    net, x = nn.Sequential(nn.Linear(3, 0), nn.Linear(0, 2)), torch.randn(4, 5, 3)
    nn.init.ones_(net[1].bias)
    expected = plain_sum(net, x, [1] * 4, 0.1)
    assert_close(flat(dp.client_stats(loss, net, x, clip=0.1, gram=True, vmap=vmap).sum), expected)
    assert_close(flat(dp.client_grads(loss, net, x, vmap=vmap).sum(clip=0.1)), expected)
    done = dp.federated_round(loss, net, dp.updaters.SGD(1.0), x, clip=0.1, vmap=vmap)
    assert_close(done.model.flat(), 1 - expected / 4)


@pytest.mark.parametrize("verb", [dp.client_stats, dp.federated_round])
def test_a_generator_s_data_that_requires_grad_is_refused_without_a_graph(verb):
    batches = dp.clients(torch.randn(2, 3, requires_grad=True) for _ in range(3))
    updater = [dp.updaters.SGD(0.1)] if verb is dp.federated_round else []
    with pytest.raises(RuntimeError, match="create_graph"):
        verb(loss, nn.Linear(3, 2), *updater, batches)


@pytest.mark.parametrize("verb", ["client_grads", "client_stats"])
def test_a_gradient_of_zero_leaves_the_norms_a_second_derivative(verb):
    def one_is_idle(net, x):
        return loss(net[0], x) + 0 * net[0](x).sum() * net[1].bias.sum()

    def second_derivative(norms):
        (slope,) = torch.autograd.grad(norms.sum(), net[0].bias, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), net[0].bias)

    net = nn.Sequential(nn.Linear(3, 2), nn.Linear(1, 1)).double()
    batches = torch.randn(2, 4, 3, dtype=torch.float64)
    result = getattr(dp, verb)(one_is_idle, net, batches, create_graph=True)
    expected = []
    for x in batches:
        grads = torch.autograd.grad(loss(net[0], x), list(net[0].parameters()), create_graph=True)
        expected.append(flat(grads).norm())
    norms = result.norms() if verb == "client_grads" else result.norms
    assert_close(second_derivative(norms), second_derivative(torch.stack(expected)))
