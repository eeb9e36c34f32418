"""`clients(...)` and `client_stats`."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._map import chunk_sizes
from tests.clients.cases import as_matrix, batch, batches, loss, mlp
from tests.oracles import flat, plain_client_grads, plain_gradient


def assert_stats(found, losses, grads, weights=1.0, clip=torch.inf):
    matrix = as_matrix(grads)
    norms = matrix.norm(dim=1)
    factors = torch.as_tensor(weights, dtype=norms.dtype) * (clip / norms).clamp(max=1)
    assert_close((found.losses, found.norms, flat(found.sum)), (losses, norms, factors @ matrix))
    if found.gram is not None:
        assert_close(found.gram, matrix @ matrix.T)


@given(
    st.lists(st.sampled_from([1, 2, 3, 9]), min_size=1, max_size=7),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([list, iter]),
    st.booleans(),
)
def test_any_sizes_give_the_loops_results_in_order(sizes, chunk_size, source, separable):
    net, data = mlp(nn.LayerNorm(420), width=420), batches(*sizes)
    losses, grads = plain_client_grads(loss, net, data)
    job = loss, net, dp.clients(source(data), separable=separable)
    found = dp.client_grads(*job, chunk_size=chunk_size)
    assert_close((found.losses, found.flat()), (losses, as_matrix(grads)))
    job, weights = (loss, net, dp.clients(source(data), separable=separable)), range(len(sizes))
    stats = dp.client_stats(*job, weights=weights, clip=9.0, gram=True, chunk_size=chunk_size)
    assert_stats(stats, losses, grads, weights, 9.0)


@pytest.mark.parametrize("source", [list, iter])
def test_unequal_clients_have_their_own_weights_and_statistics(source):
    nets, data = [mlp(nn.BatchNorm1d(12)) for _ in range(4)], batches(3, 5, 3, 2)
    found = dp.client_grads(loss, dp.stack(nets), dp.clients(source(data)))
    assert_close((found.losses, found.grads), plain_client_grads(loss, nets, data))
    after = [plain_gradient(loss, *pair)[2] for pair in zip(nets, data, strict=True)]
    assert_close(found.buffers, dp.stack(dict(net.named_buffers()) for net in after))


@pytest.mark.parametrize("separable", [False, True])
def test_sequences_of_any_length(separable):
    def loss(net, batch):
        features = net[1](net[0](batch["ids"]).mT).mean(2)
        return F.cross_entropy(features, batch["y"]) * batch["scale"]

    net = nn.Sequential(nn.Embedding(200, 4, padding_idx=0), nn.Conv1d(4, 3, 2)).double()
    shapes = [(2, 5, 1), (3, 4, 1), (4, 5, 1), (2, 5, 2), (2, 5, 1)]
    data = [
        {"ids": torch.randint(6, (n, t)), "y": torch.randint(3, (n,)), "scale": scale}
        for n, t, scale in shapes
    ]
    data[2] = dict(reversed(data[2].items()))
    clients, expected = dp.clients(data, separable=separable), plain_client_grads(loss, net, data)
    assert_close(dp.client_grads(loss, net, clients).grads, expected[1])
    assert_stats(dp.client_stats(loss, net, clients, gram=True), *expected)


@pytest.mark.accelerator
def test_small_budgets_change_no_result(monkeypatch):
    monkeypatch.setattr(chunk_sizes, "vmap_chunk_size", lambda *_, **__: 8)
    monkeypatch.setattr("diffparams._ops.terms.gram_matrix._BAND_ROWS", 3)
    monkeypatch.setattr("diffparams._ops.terms.gram_matrix._BAND_BYTES", 2000)
    net, data = mlp(), batches(1, 4, 3, 30, 1, 4, 4, 2, 1, 1, 1)
    found = dp.client_stats(loss, net, dp.clients(data, separable=True), gram=True)
    assert_stats(found, *plain_client_grads(loss, net, data))


@pytest.mark.accelerator
@pytest.mark.parametrize(
    ("net", "broken"),
    [
        (mlp(), lambda net, b: F.cross_entropy(net(b[0]), b[1], reduction="sum")),
        (mlp(), lambda net, b: loss(net, (b[0] - b[0].mean(0), b[1]))),
        (mlp(), lambda net, b: F.cross_entropy(net(b[0]), b[1], torch.arange(1.0, 4).double())),
        (mlp(nn.BatchNorm1d(12)), loss),
        (mlp(nn.BatchNorm1d(12, track_running_stats=False)), loss),
        (mlp(nn.Dropout()), lambda net, b: loss(net, b) * len(b[0])),
    ],
)
def test_a_broken_promise_of_separability_raises(net, broken):
    with pytest.raises(ValueError, match=r"separable=True does not hold for client \d"):
        dp.client_grads(broken, net, dp.clients(batches(1, 6, 7, 8), separable=True))


@pytest.mark.cpu
@pytest.mark.accelerator
def test_the_precision_of_convolutions_excuses_no_broken_promise_without_any(request):
    conv = torch.backends.mkldnn.conv
    precision = conv.fp32_precision
    request.addfinalizer(lambda: setattr(conv, "fp32_precision", precision))
    conv.fp32_precision = "tf32"

    def nearly_a_mean(net, x):
        return net(x).square().sum() / (len(x) + 0.15)

    clients = dp.clients([torch.randn(size, 3) for size in (6, 7)], separable=True)
    with pytest.raises(ValueError, match="separable=True does not hold"):
        dp.client_grads(nearly_a_mean, nn.Linear(3, 2), clients)


def test_dropout_of_few_units_is_separable_whatever_it_draws():
    net = nn.Sequential(nn.Linear(3, 1), nn.Dropout())
    clients = dp.clients([torch.randn(2, 3)] * 2, separable=True)
    for seed in range(20):
        torch.manual_seed(seed)
        assert dp.client_grads(lambda net, x: net(x).mean(), net, clients).losses.shape == (2,)


def test_dropout_and_frozen_statistics_are_separable():
    net, data = mlp(nn.Dropout(), nn.BatchNorm1d(12).eval()), batches(3, 4)
    found = dp.client_grads(loss, net, dp.clients(data, separable=True))
    assert found.norms().gt(0).all()
    assert_close(found.buffers["2.running_var"], torch.ones(2, 12).double())


def distance(net, node):
    return sum((p - node[name]).square().sum() for name, p in net.named_parameters())


def test_every_nodes_gradient_and_their_sum(tmp_path):
    central, states = mlp(), [mlp().state_dict() for _ in range(5)]
    paths = [tmp_path / f"{index}.pt" for index in range(5)]
    for state, path in zip(states, paths, strict=True):
        torch.save(state, path)
    reference, optimizer = copy.deepcopy(central), torch.optim.SGD(central.parameters(), 0.1)
    grads = plain_client_grads(distance, central, states)[1]
    assert_close(dp.client_grads(distance, central, dp.stack(states)).grads, grads)

    nodes = dp.clients(torch.load(path, weights_only=True) for path in paths)
    stats = dp.client_stats(distance, central, nodes)
    dp.accumulate(central, stats.sum)
    optimizer.step()

    sum(distance(reference, state) for state in states).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    assert_close(stats.norms, as_matrix(grads).norm(dim=1))
    assert_close(central.state_dict(), reference.state_dict())
    with pytest.raises(RuntimeError, match="spent"):
        dp.client_stats(distance, central, nodes)


def test_a_generator_is_read_a_chunk_at_a_time():
    net, alive, ahead = mlp(), weakref.WeakSet(), []

    def nodes():
        for _ in range(12):
            ahead.append(len(alive))
            node = {name: torch.zeros_like(p) for name, p in net.named_parameters()}
            alive.add(node["0.bias"])
            yield node

    def counting(net, node):
        calls.append(len(ahead))
        return distance(net, node)

    calls = []
    dp.client_stats(counting, net, dp.clients(nodes()), chunk_size=3)
    assert calls == [3, 6, 9, 12]
    assert max(ahead) <= 3


def test_a_generator_may_refill_one_module():
    net, worker, nodes = mlp(), mlp(), [mlp() for _ in range(3)]
    refilled = (worker.load_state_dict(n.state_dict()) and worker for n in nodes)
    found = dp.client_grads(lambda net, node: distance(net, node.params), net, dp.clients(refilled))
    assert_close(found.grads, plain_client_grads(distance, net, [n.state_dict() for n in nodes])[1])


@pytest.mark.parametrize("source", [list, iter])
@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (batches(2, 3, 0), {}, "client 2 is empty"),
        ([], {}, "no clients"),
        ([{"w": torch.ones(1)}, {"v": torch.ones(1)}], {}, r"client 1 .* has \['v'\] and lacks"),
        (batches(2, 3, 2), {"weights": [1, 1]}, "client 2 has no"),
        (batches(2, 3), {"weights": [1, 1, 1]}, "weights"),
        ([batch(2), [t.to("meta") for t in batch(2)]], {}, "client 1"),
        ([batch(2), tuple(t.to("meta") for t in batch(2))], {}, r"batches\[1\]\[0\] is on device"),
    ],
)
def test_a_bad_client_is_named(source, data, options, message):
    with pytest.raises(ValueError, match=message):
        dp.client_stats(loss, mlp(), dp.clients(source(data)), **options)


def test_an_error_in_the_loss_names_its_client():
    with pytest.raises(RuntimeError, match="for client 1"):
        dp.client_grads(loss, mlp(), dp.clients([batch(2), batch(2, example=(7,))]))


def test_aux_of_unequal_shapes_is_refused():
    with pytest.raises(ValueError, match=r"client 1, .*aux"):
        dp.client_grads(
            lambda n, b: (loss(n, b), b[1]), mlp(), dp.clients(batches(2, 3)), has_aux=True
        )


@pytest.mark.parametrize("separable", [False, True])
def test_stats_name_a_client_with_a_nan_unless_its_weight_is_zero(separable):
    net, data = mlp(), batches(2, 3, 2, 2)
    data[2][0][0, 0] = torch.nan
    clients = dp.clients(data, separable=separable)
    with pytest.raises(ValueError, match="for client 2,"):
        dp.client_stats(loss, net, clients, clip=1.0)
    found = dp.client_stats(loss, net, clients, weights=[1, 1, 0, 1], clip=1e3)
    others = as_matrix(plain_client_grads(loss, net, [*data[:2], data[3]])[1])
    assert_close((flat(found.sum), found.norms[[0, 1, 3]]), (others.sum(0), others.norm(dim=1)))


def test_compiled_stats_follow_new_weights_and_bounds():
    def loss(net, batch):
        return F.cross_entropy(net(batch[0]).mean(1), batch[1])

    net = nn.Sequential(nn.Embedding(50, 10), mlp()).double()
    data = [(torch.randint(4, (2, 2)), torch.randint(3, (2,))) for _ in range(4)]
    for weights, clip in [([1, 2, 3, 4], 0.5), ([4, 0, 1, 1], 0.1)]:
        options = {"weights": weights, "clip": clip, "gram": True, "chunk_size": 2}
        found = dp.client_stats(loss, net, dp.stack(data), compile=True, **options)
        assert_stats(found, *plain_client_grads(loss, net, data), weights, clip)


def test_half_precision_norms_do_not_overflow():
    net, x = nn.Linear(64, 64, bias=False).half(), torch.full((2, 1, 64), 100.0).half()
    found = dp.client_stats(lambda net, x: net(x).float().sum(), net, x, clip=64.0)
    assert_close(found.norms, torch.full((2,), 6400.0))
    assert_close(found.sum["weight"], torch.full((64, 64), 2.0))


@pytest.mark.accelerator
def test_stats_never_make_a_gradient_per_client():
    net, (x, y) = mlp(nn.Linear(200, 200), width=200), batch(100, 1)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        dp.client_stats(loss, net, (x, y), clip=1.0, gram=True)
    assert max(event.cpu_memory_usage for event in profile.events()) < 4 * net[1].weight.nbytes


def test_clients_of_many_rare_shapes_keep_their_buffers_and_aux():
    def with_size(net, batch):
        return loss(net, batch), batch[1].numel() * torch.ones(())

    net, sizes = mlp(nn.BatchNorm1d(12)), [4, 2, 3, 4, 5, 6, 7, 2, 8, 9, 10, 4]
    data = batches(*sizes)
    found = dp.client_grads(with_size, net, dp.clients(data), has_aux=True)
    assert_close((found.losses, found.grads), plain_client_grads(loss, net, data))
    after = [plain_gradient(loss, net, batch)[2] for batch in data]
    assert_close(found.buffers, dp.stack(dict(net.named_buffers()) for net in after))
    assert found.aux.tolist() == sizes


def test_a_chunks_activations_are_freed_without_the_garbage_collector():
    net, hidden = mlp(), []
    net[1].register_forward_hook(lambda layer, inputs, out: seen(out))

    def seen(tensor):
        hidden.append(weakref.ref(tensor))

    gc.disable()
    try:
        dp.client_stats(loss, net, batch(4, 2), chunk_size=2)
        assert [ref() is None for ref in hidden] == [True, True]
    finally:
        gc.enable()


@pytest.mark.parametrize("values", [(0.0, -0.0), (complex(1, 0.0), complex(1, -0.0))])
def test_python_values_that_are_equal_but_not_the_same_stay_apart(values):
    def signed(net, batch):
        x, value = batch
        return net(x).sum() * (-1 if "-" in str(value) else 1)

    data = [(torch.ones(1, 2), value) for value in values]
    found = dp.client_grads(signed, nn.Linear(2, 1), dp.clients(data))
    assert found.grads["bias"].tolist() == [[1.0], [-1.0]]
