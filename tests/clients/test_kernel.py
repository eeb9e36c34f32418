"""`client_stats(dot=)` with queries that are factors."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import as_matrix, batch, batches, loss, mlp
from tests.oracles import plain_client_grads


def random_queries(net, count, rank):
    """Factors for each matrix, and the same queries as one matrix."""
    queries, formed = {}, {}
    for name, param in net.named_parameters():
        queries[name] = formed[name] = torch.randn(count, *param.shape).double()
        if param.ndim == 2:
            left = torch.randn(count, param.shape[0], rank).double()
            right = torch.randn(count, rank, param.shape[1]).double()
            queries[name], formed[name] = dp.LowRank(left, right), left @ right
    return queries, as_matrix(formed)


@given(st.integers(1, 30), st.integers(0, 9), st.integers(1, 5), st.sampled_from([True, False]))
def test_factored_queries_give_the_products_of_formed_ones(rows, rank, count, vmap):
    net, data = mlp(nn.Linear(40, 40), width=40), batches(rows, rows, rows)
    queries, matrix = random_queries(net, count, rank)
    dots = dp.client_stats(loss, net, dp.stack(data), dot=queries, vmap=vmap).dots
    assert_close(dots, as_matrix(plain_client_grads(loss, net, data)[1]) @ matrix.T)


def test_a_table_and_a_tied_head_take_factored_queries():
    def language_loss(net, ids):
        return F.cross_entropy(F.linear(net[0](ids) + net[1](ids), net[1].weight), ids)

    net = nn.ModuleList([nn.Embedding(30, 20), nn.Embedding(30, 20)]).double()
    ids = torch.randint(30, (4, 3))
    queries, matrix = random_queries(net, count=5, rank=2)
    expected = as_matrix(plain_client_grads(language_loss, net, list(ids))[1]) @ matrix.T
    assert_close(dp.client_stats(language_loss, net, ids, dot=queries).dots, expected)


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ((torch.ones(2, 12, 1), torch.ones(2, 2, 10)), r"\[\.\.\., m, r\]"),
        ((torch.ones(12, 1), torch.ones(2, 1, 10)), r"\[\.\.\., m, r\]"),
        ((torch.ones(2, 10, 1), torch.ones(2, 1, 12)), r"the parameter has shape \(12, 10\)"),
        ((torch.ones(2, 12, 1), torch.ones(2, 1, 10).double()), "Make them alike"),
        ((torch.ones(2, 12, 1), 1.0), "must be tensors"),
    ],
)
def test_factors_that_do_not_fit_are_refused(factors, message):
    net = mlp()
    queries, _ = random_queries(net, count=2, rank=1)
    with pytest.raises((ValueError, TypeError), match=message):
        dp.client_stats(loss, net, batch(3, 2), dot=queries | {"0.weight": dp.LowRank(*factors)})
