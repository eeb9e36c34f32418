"""`len`, indexing, `to` and `state_dict` of results."""

import collections
import dataclasses
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp

COUNT = 5
Extra = collections.namedtuple("Extra", ["output", "name"])


def loss(net, x):
    output = net(x)
    return output.square().mean(), Extra(output.sum(0), "text")


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).double()


def batches():
    return torch.randn(COUNT, 6, 3, dtype=torch.float64)


def run(verb, net, x):
    options = {"has_aux": True, "taps": ["0"]}
    updater = dp.updaters.SGD(0.1, momentum=0.9)
    if verb == "client_grads":
        return dp.client_grads(loss, net, x, **options)
    if verb == "client_stats":
        return dp.client_stats(loss, net, x, gram=True, per_parameter=True, clip=0.1, **options)
    if verb == "federated_round":
        return dp.federated_round(loss, net, updater, x, keep_clients=True, clip=0.1, **options)
    tasks = dp.maml(loss, net, updater, x, x, steps=2, **options)
    return tasks if verb == "maml" else tasks.adapted


VERBS = ["client_grads", "client_stats", "federated_round", "maml", "adapted"]


def reloaded(result):
    file = io.BytesIO()
    torch.save(result.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def flat(state, path=""):
    """From the path of each tensor in plain containers to that tensor."""
    if isinstance(state, torch.Tensor):
        return {path: state}
    if isinstance(state, str):
        return {}
    items = state.items() if isinstance(state, dict) else enumerate(state)
    return {name: t for key, item in items for name, t in flat(item, f"{path}/{key}").items()}


@pytest.mark.parametrize("verb", VERBS)
def test_some_rows_are_the_result_of_those_clients_alone(verb):
    net, x = network(), batches()
    result = run(verb, net, x)
    assert len(result) == COUNT
    expected = reloaded(run(verb, net, x[[3, 0]]))
    total = {"client_stats": "sum", "federated_round": "model"}.get(verb)
    if total:
        del expected[total]
    some = result[[3, 0]]
    assert type(some) is type(result)
    assert_close(flat(reloaded(some)), flat(expected))


@pytest.mark.parametrize("verb", VERBS)
def test_one_row_has_no_client_axis(verb):
    result = run(verb, network(), batches())
    whole = flat(result.state_dict())
    for name, tensor in flat(result[-2].state_dict()).items():
        if name == "/gram":
            assert_close(tensor, whole[name][3, 3])
        elif name.startswith(("/clip", "/initial")):
            assert_close(tensor, whole[name])
        else:
            assert_close(tensor, whole[name][3])
    assert_close(torch.stack([one.losses for one in result]), result.losses)
    with pytest.raises(TypeError, match="no single axis of clients"):
        result[0][0]


ENDS = st.none() | st.integers(-7, 7)
INDICES = st.one_of(
    st.builds(slice, ENDS, ENDS, st.sampled_from([None, 2, -1])),
    st.lists(st.integers(-COUNT, COUNT - 1), max_size=7),
    st.lists(st.booleans(), min_size=COUNT, max_size=COUNT).map(np.array),
)


@given(INDICES)
def test_an_index_picks_what_it_picks_of_an_array(index):
    gram = torch.randn(COUNT, COUNT)
    stats = dp.ClientStats(torch.arange(COUNT), torch.ones(COUNT), gram, {})
    ids = np.arange(COUNT)[index].tolist()
    some = stats[index]
    assert some.losses.tolist() == ids
    assert some.gram.tolist() == [[gram[i, j].item() for j in ids] for i in ids]
    assert some
    assert len(some) == len(ids)


def test_one_clients_gradient_has_a_vector_and_a_norm_and_no_sums():
    found = run("client_grads", network(), batches())
    assert_close(found[2].flat(), found.flat()[2])
    assert_close(found[2].norms(), found.norms()[2])
    assert_close(found[1:3].flat(), found.flat()[1:3])
    assert_close(found[[1, 2]].sum(), found.sum(weights=[0, 1, 1, 0, 0]))
    for method in ("sum", "mean", "gram", "cosine"):
        with pytest.raises(TypeError, match=f"{method}.. needs the client axis"):
            getattr(found[2], method)()


def test_rows_and_casts_keep_the_graph():
    net, x = network(), batches()
    tasks = run("maml", net, x)
    expected = torch.autograd.grad(tasks.losses[1], net[0].weight, retain_graph=True)
    assert_close(torch.autograd.grad(tasks.to(torch.float32)[1].losses, net[0].weight), expected)


def test_to_casts_all_floating_tensors_and_leaves_the_others():
    result = run("federated_round", network(), batches())
    before, after = flat(result.state_dict()), flat(result.to(torch.float32).state_dict())
    assert {tensor.dtype for tensor in after.values()} == {torch.float32, torch.int64, torch.bool}
    assert_close(after, before, check_dtype=False, rtol=1e-6, atol=1e-7)


def test_a_cast_gradient_still_knows_its_unused_parameters():
    net = nn.Linear(2, 1).double()
    gradient = dp.gradient(lambda net, _: net.bias.sum(), net, None)
    dp.accumulate(net, gradient.to(torch.float32).grads)
    assert net.weight.grad is None
    assert net.bias.grad.tolist() == [1]


def test_what_has_no_clients_has_no_length():
    net, x = network(), batches()[0]
    adapted = dp.adapt(loss, net, dp.updaters.SGD(0.1), x, steps=3, has_aux=True)
    gradient = dp.gradient(loss, net, x, has_aux=True)
    for result in (adapted, gradient):
        assert result
        for use in (len, list, lambda result: result[0]):
            with pytest.raises(TypeError):
                use(result)
    net.load_state_dict(reloaded(adapted)["model"])
    assert_close(net[0].weight, adapted.model.params["0.weight"])


def test_bad_indices_and_fields_of_other_lengths_are_refused():
    found = run("client_grads", network(), batches())
    for index in (COUNT, [0, COUNT], torch.ones(2, dtype=torch.bool)):
        with pytest.raises(IndexError):
            found[index]
    for index in ("grads", 1.0, (0, 1), None):
        with pytest.raises(TypeError, match="An index must be"):
            found[index]
    with pytest.raises(ValueError, match=r"5 clients, but its aux .* \(2,\)"):
        dataclasses.replace(found, aux=torch.ones(2))[0]


@pytest.mark.cpu
def test_a_state_dict_holds_the_memory_of_its_own_rows_alone_and_copies_no_more():
    found = dp.client_grads(lambda net, x: net(x).sum(), nn.Linear(8, 4), torch.randn(64, 1, 8))
    assert found.state_dict()["grads"]["weight"].data_ptr() == found.grads["weight"].data_ptr()
    for some in (found[3], found[3:5]):
        for tensor in flat(some.state_dict()).values():
            assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_a_state_dict_keeps_factors_and_refuses_what_would_not_load():
    factors = dp.LowRank(torch.randn(2, 3, 1, requires_grad=True), torch.randn(2, 1, 4))
    found = dp.ClientGrads({"weight": factors}, torch.ones(2), {}, None, {})
    saved = reloaded(found[1])["grads"]["weight"]
    assert_close(dp.LowRank(**saved).dense(), factors.dense()[1])
    assert not saved["left"].requires_grad
    with pytest.raises(TypeError, match=r"ClientGrads.aux\[0\] is a object"):
        dataclasses.replace(found, aux=[object()]).state_dict()
