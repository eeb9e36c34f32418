"""Other numbers of clients share a compiled chunk, and the copies that fill it leave no trace."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.clients import cases
from tests.clients.cases import batches, mlp
from tests.observe import new_traces, noting_traces
from tests.oracles import flat, plain_gradient, plain_maml_losses, plain_training

SGD = dp.updaters.SGD(0.3, momentum=0.5)
FORMS = {"stacked": dp.stack, "listed": dp.clients, "read": lambda own: dp.clients(iter(own))}


def sgd(params):
    return torch.optim.SGD(params, 0.3, 0.5)


def loss(net, batch):
    return noting_traces(cases.loss(net, batch))


def scaled(net, batch, scale):
    return scale * loss(net, batch)


def matrix(net, own, scales):
    found = [plain_gradient(scaled, net, *pair)[1] for pair in zip(own, scales, strict=True)]
    return torch.stack([flat(grads) for grads in found])


def grads(net, own, data, scales, **options):
    found = dp.client_grads(scaled, net, data, client_args=(scales,), **options)
    assert_close(found.flat(), matrix(net, own, scales))


def stats(net, own, data, scales, weights=None, **options):
    options |= {"clip": 0.2, "gram": True, "squares": True, "weights": weights}
    found = dp.client_stats(scaled, net, data, client_args=(scales,), **options)
    rows = matrix(net, own, scales)
    norms, weights = rows.norm(dim=1), torch.ones_like(scales) if weights is None else weights
    assert_close((found.norms, found.gram), (norms, rows @ rows.T))
    assert_close(flat(found.sum), weights * (0.2 / norms).clamp(max=1) @ rows)
    assert_close(flat(found.squares), weights @ rows.square())


def weighted_stats(net, own, data, scales, **options):
    stats(net, own, data, scales, weights=scales + 1, **options)


def a_round(net, own, data, scales, **options):
    options |= {"steps": 2, "keep_clients": True, "weights": scales}
    found = dp.federated_round(scaled, net, SGD, data, client_args=(scales,), **options)
    trained = [
        plain_training(scaled, net, sgd, [batch] * 2, scale)[0][0].weight
        for batch, scale in zip(own, scales, strict=True)
    ]
    assert_close(found.clients.params["0.weight"], trained := torch.stack(trained))
    assert_close(found.model.params["0.weight"], torch.tensordot(scales, trained, 1) / scales.sum())


def evaluation(net, own, data, scales, **options):
    found = dp.evaluate(scaled, net, data, client_args=(scales,), **options)
    assert_close(found, scales * torch.stack([loss(net, batch) for batch in own]))


def adaptation(net, own, data, scales, **options):
    with torch.no_grad():
        found = dp.maml(loss, net, SGD, data, dp.stack(own), steps=2, **options)
    assert_close(found.losses, plain_maml_losses(loss, net, sgd, own, own, 2))


CHECKS = [grads, stats, weighted_stats, a_round, evaluation, adaptation]


def assert_shared(capsys, check, form, counts, **options):
    net = mlp()
    for count in counts:
        own, scales = batches(*[3] * count), torch.rand(count, dtype=torch.float64) + 0.5
        check(net, own, FORMS[form](own), scales, compile=True, **options)
        assert bool(new_traces(capsys)) == (count == counts[0])


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("check", CHECKS)
def test_near_numbers_of_clients_share_a_program(capsys, check, form):
    assert_shared(capsys, check, form, (13, 15, 16, 14))


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_all_numbers_from_chunk_size_on_share_a_program(capsys, check):
    assert_shared(capsys, check, "stacked", (7, 6, 11), chunk_size=3)


def test_a_full_chunk_and_a_filled_one_share_the_program_of_a_sum(capsys):
    assert_shared(capsys, stats, "stacked", (7, 8))


def test_copies_of_a_client_who_is_left_out_spoil_nothing():
    net, own = mlp(), batches(*[3] * 7)
    scales, weights = torch.ones(2, 7, dtype=torch.float64)
    scales[-1], weights[-1] = torch.nan, 0
    job = scaled, net, dp.stack(own)
    found = dp.client_stats(*job, client_args=(scales,), weights=weights, compile=True)
    assert_close(flat(found.sum), matrix(net, own[:-1], scales[:-1]).sum(0))
    with pytest.raises(ValueError, match="infinite for client 6, and would"):
        dp.client_stats(*job, client_args=(scales,), compile=True)


def test_explain_tells_of_the_copies():
    plan = dp.explain(dp.client_stats, loss, mlp(), dp.stack(batches(*[3] * 30)), compile=True)
    assert plan.chunk_size == 32
    assert any("fill a chunk up to 32" in reason for reason in plan.reasons)


def chunk_size(count, examples):
    """Return the size of the compiled chunks of `count` clients with so many examples each."""
    data = torch.zeros(1, examples, 4).expand(count, -1, -1)
    options = {"compile": True, "vmap": True}
    return dp.explain(dp.client_stats, squared_output, LINEAR, data, **options).chunk_size


def squared_output(net, x):
    return net(x).square().mean()


LINEAR = nn.Linear(4, 4)


@settings(max_examples=25, deadline=None)
@given(st.integers(1, 10**5), st.sampled_from([1, 200, 2**14]))
def test_the_copies_are_a_small_part_of_the_work(count, examples):
    assert -count % chunk_size(count, examples) <= count / 3


def test_a_poisson_sample_needs_few_programs():
    counts = range(256 - 3 * 16, 256 + 3 * 16, 5)
    assert {chunk_size(count, 1) for count in counts} == {250, 256, 320}
    assert len({chunk_size(100 * count, 2**14) for count in counts}) == 1
