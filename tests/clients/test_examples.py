"""`examples`: each row of a batch or of a loader as a client."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import diffparams as dp
from tests.clients.cases import as_matrix, batch, batches, loss, mlp
from tests.oracles import assert_gradient, flat, plain_client_grads, plain_maml_losses


def one_by_one(data):
    return [tuple(t[row : row + 1] for t in own) for own in data for row in range(len(own[0]))]


def loader(data, batch_size=3):
    return DataLoader(TensorDataset(*data), batch_size=batch_size)


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=4).filter(any),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([None, False]),
)
def test_each_row_of_a_loader_is_a_client(sizes, chunk_size, vmap):
    net, data = mlp(), batches(*sizes)
    losses, grads = plain_client_grads(loss, net, one_by_one(data))
    options = {"chunk_size": chunk_size, "vmap": vmap}
    found = dp.client_grads(loss, net, dp.examples(iter(data)), **options)
    assert_close((found.losses, found.grads), (losses, grads))

    weights = torch.rand(sum(sizes)).double()
    stats = dp.client_stats(loss, net, dp.examples(iter(data)), weights=weights, **options)
    assert_close(flat(stats.sum), weights @ as_matrix(grads))


@pytest.mark.parametrize("source", [lambda data: data, loader], ids=["batch", "loader"])
def test_every_verb_over_clients_takes_examples(source):
    net, data, sgd = mlp(), batch(7), dp.updaters.SGD(0.1)
    each, rows = dp.examples(source(data)), one_by_one([data])
    losses, grads = plain_client_grads(loss, net, rows)
    matrix = as_matrix(grads)
    assert_close(dp.evaluate(loss, net, each), losses)
    assert_close(dp.client_grads(loss, net, each, factored=True, compile=True).flat(), matrix)
    assert_close(dp.client_grads(loss, dp.stack([net] * 7), each).flat(), matrix)
    assert dp.explain(dp.client_stats, loss, net, each).chunk_size == 7

    stepped = flat(net.parameters()) - 0.1 * matrix.mean(0)
    assert_close(dp.federated_round(loss, net, sgd, each).model.flat(), stepped)
    adapted = plain_maml_losses(loss, net, lambda p: torch.optim.SGD(p, 0.1), rows, rows, steps=1)
    assert_close(dp.maml(loss, net, sgd, each, each).losses, adapted)

    vector = {name: grad[0] for name, grad in grads.items()}
    product = dp.curvature(loss, net, each, kind="fisher").matvec(vector)
    assert_close(flat(product), matrix.T @ (matrix @ matrix[0]) / 7)


def test_a_loader_may_refill_its_tensors_and_change_their_lengths():
    def text_loss(net, batch):
        return net(batch["ids"]).sin().mean()

    texts = [torch.randint(9, (2, length)) for length in (3, 3, 5, 3)]

    def refilling():
        storage = torch.zeros(2, 5, dtype=torch.int64)
        for ids in texts:
            yield {"ids": storage[:, : ids.shape[1]].copy_(ids), "source": "news"}

    net, rows = nn.Embedding(9, 4), [{"ids": row[None]} for ids in texts for row in ids]
    found = dp.client_grads(text_loss, net, dp.examples(refilling()))
    assert_close(found.grads, plain_client_grads(text_loss, net, rows)[1])


def test_a_part_of_a_batch_may_be_shared():
    x, scale = torch.randn(4, 2), torch.tensor([2.0, 3.0, 4.0])
    each = dp.examples((x, dp.shared(scale)))
    found = dp.client_grads(lambda net, b: (net(b[0]) * b[1]).sum(), nn.Linear(2, 3), each)
    assert_close(found.grads["weight"], scale[:, None] * x[:, None])


def test_a_loaders_bad_example_is_dropped_from_the_graph_too():
    net, (x, y) = mlp(), batch(5)
    x[3] = torch.nan
    each = dp.examples(iter([(x[:3], y[:3]), (x[3:4], y[3:4]), (x[4:], y[4:])]))
    stats = dp.client_stats(loss, net, each, nonfinite="drop", create_graph=True, chunk_size=1)
    good = one_by_one([(x[:3], y[:3]), (x[4:], y[4:])])

    def oracle():
        return as_matrix(plain_client_grads(loss, net, good)[1]).sum(0).square().sum()

    assert_gradient(flat(stats.sum).square().sum(), oracle, net.parameters())


def test_the_gradient_by_the_data_is_kept_or_refused():
    net, (x, y) = mlp(), batch(3)
    x.requires_grad_()

    def oracle():
        return as_matrix(plain_client_grads(loss, net, one_by_one([(x.detach(), y)]))[1]).norm()

    assert_gradient(dp.client_grads(loss, net, dp.examples((x, y))).flat().norm(), oracle, [x])
    with pytest.raises(RuntimeError, match="would drop its gradient"):
        dp.client_grads(loss, net, dp.examples(iter([(x, y)])))


def test_explain_leaves_a_generator_where_it_was():
    net, each = mlp(), dp.examples(iter(batches(2, 3)))
    dp.explain(dp.client_stats, loss, net, each)
    assert len(dp.client_stats(loss, net, each).norms) == 5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: TensorDataset(*batch(3)), "Pass a DataLoader"),
        (lambda: (torch.ones(3, 10), torch.ones(2)), "3"),
        (lambda: np.ones((3, 10)), "Convert it to a tensor"),
        (lambda: dp.clients(batches(2)), "already marked"),
        (lambda: iter([]), "no examples"),
        (lambda: iter([batch(2), (torch.ones(3, 10), torch.ones(2))]), "batch 1"),
        (lambda: iter([(batch(2)[0], dp.shared(torch.ones(1)))]), "in args"),
    ],
)
def test_what_has_no_rows_is_refused(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dp.client_stats(loss, mlp(), dp.examples(source()))


def test_weights_must_match_the_loaders_examples():
    with pytest.raises(ValueError, match="weights has 4"):
        dp.client_stats(loss, mlp(), dp.examples(loader(batch(5))), weights=torch.ones(4))
