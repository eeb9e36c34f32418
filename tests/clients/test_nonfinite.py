"""A client whose gradient is NaN, and which a sum leaves out."""

import pytest
import torch
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import as_matrix, batches, loss, mlp
from tests.oracles import assert_gradient, flat, plain_client_grads


def with_a_bad_client():
    data = batches(2, 2, 2, 2)
    data[1][0][0, 0] = torch.nan
    return data, data[:1] + data[2:]


def clipped_sum(net, data, clip):
    matrix = as_matrix(plain_client_grads(loss, net, data)[1])
    return (clip / matrix.norm(dim=1)).clamp(max=1) @ matrix


@pytest.mark.parametrize("options", [{}, {"vmap": False}, {"compile": True}, {"chunk_size": 1}])
@pytest.mark.parametrize("create_graph", [False, True])
def test_client_stats_drops_it_from_its_sums(options, create_graph):
    net, (data, good) = mlp(), with_a_bad_client()
    options = options | {"clip": 0.5, "squares": True, "create_graph": create_graph}
    stats = dp.client_stats(loss, net, dp.stack(data), nonfinite="drop", **options)
    assert stats.dropped.tolist() == stats.norms.isnan().tolist() == [False, True, False, False]
    assert_close(flat(stats.sum), clipped_sum(net, good, 0.5))
    assert_close(
        flat(stats.squares), as_matrix(plain_client_grads(loss, net, good)[1]).square().sum(0)
    )
    if create_graph:
        value = flat(stats.sum).square().sum()
        assert_gradient(value, lambda: clipped_sum(net, good, 0.5).square().sum(), net.parameters())


def test_client_stats_raises_by_default_and_if_nobody_is_left():
    net, (data, good) = mlp(), with_a_bad_client()
    assert not dp.client_stats(loss, net, dp.stack(good)).dropped.any()
    with pytest.raises(ValueError, match="infinite for client 1"):
        dp.client_stats(loss, net, dp.stack(data))
    with pytest.raises(ValueError, match="Every client with a weight was dropped"):
        dp.client_stats(loss, net, dp.stack(data), weights=[0, 1, 0, 0], nonfinite="drop")
    with pytest.raises(ValueError, match="nonfinite must be"):
        dp.client_stats(loss, net, dp.stack(data), nonfinite="skip")


@pytest.mark.parametrize("options", [{}, {"vmap": False}, {"compile": True}, {"factored": True}])
@pytest.mark.parametrize("clip", [None, 0.5])
def test_a_weight_of_zero_keeps_it_out_of_the_gradient_of_a_later_sum(options, clip):
    net, (data, good) = mlp(), with_a_bad_client()
    found = dp.client_grads(loss, net, dp.clients(iter(data)), create_graph=True, **options)
    assert found.norms().isnan().tolist() == [False, True, False, False]
    value = flat(found.sum(weights=[1, 0, 1, 1], clip=clip)).square().sum()
    assert_gradient(
        value, lambda: clipped_sum(net, good, clip or torch.inf).square().sum(), net.parameters()
    )


def test_a_gradient_that_does_go_through_it_is_nan():
    net, (data, _) = mlp(), with_a_bad_client()
    dp.client_grads(loss, net, dp.stack(data), create_graph=True).losses.sum().backward()
    assert net[0].weight.grad.isnan().any()


def test_nor_does_it_reach_the_gradient_of_a_transform_or_of_a_stack():
    net, (data, good) = mlp(), with_a_bad_client()
    model = dp.functional(net)

    def value(params, stacked=False):
        clients = model.replace(params=params)
        if stacked:
            clients = dp.stack([clients] * 4)
        found = dp.client_grads(loss, clients, dp.stack(data))
        return flat(found.sum(weights=[1, 0, 1, 1])).square().sum()

    total = flat(dp.client_grads(loss, net, dp.stack(good), create_graph=True).sum())
    expected = flat(torch.autograd.grad(total.square().sum(), list(net.parameters())))
    assert_close(flat(torch.func.grad(value)(model.params)), expected)
    assert_close(flat(torch.func.jacrev(value)(model.params, True)), expected)
