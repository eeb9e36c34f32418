"""`local`, `transform`, `clip`, `nonfinite` and unequal steps, against a plain loop."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import batch, batches, loss, mlp
from tests.oracles import assert_gradient, flat, plain_training

SGD = dp.updaters.SGD(0.2)
both_ways = pytest.mark.parametrize("vmap", [True, False], ids=["vmap", "loop"])
LOCAL = ["1.running_mean", "3.bias", "0.bias"]


def network():
    net = mlp(nn.BatchNorm1d(12))
    net[0].bias.requires_grad_(False)
    return net


def ignoring(net, batch, *_):
    return loss(net, batch)


def scaling(update, scale):
    return {name: scale * u for name, u in update.items()}, update["0.weight"].sum()


def plain_round(net, clients, *, local=None, scales=None, clip=None, weights=None, make=None):
    """The new `state_dict`, the clients' local tensors, and their norms."""
    local, make = local or {}, make or (lambda params: torch.optim.SGD(params, 0.2))
    weights = torch.ones(len(clients)).double() if weights is None else weights.detach()
    first, changes, own, norms = net.state_dict(), [], [], []
    shared = [n for n, p in net.named_parameters() if p.requires_grad and n not in local]
    floats = [n for n, b in net.named_buffers() if b.is_floating_point() and n not in local]
    clipped = shared if clip is None else shared + floats
    for index, steps in enumerate(clients):
        start = copy.deepcopy(net)
        start.load_state_dict({name: t[index] for name, t in local.items()}, strict=False)
        last = plain_training(loss, start, make, steps)[0].state_dict()
        own.append({name: last[name] for name in local})
        change = {name: (last[name] - first[name]) * (name not in local) for name in first}
        change |= {n: change[n] * (1 if scales is None else scales[index]) for n in shared}
        norms.append(flat([change[name] for name in clipped]).norm())
        factor = 1 if clip is None else min(1, clip / norms[-1])
        change |= {name: change[name] * factor for name in clipped}
        changes.append(change)
    shares, state = weights / weights.sum(), {}
    for name, old in first.items():
        step = sum(share * change[name] for share, change in zip(shares, changes, strict=True))
        state[name] = (old + (step if old.is_floating_point() else step.round().long())).detach()
    return state, {n: torch.stack([o[n] for o in own]) for n in local}, torch.stack(norms).detach()


def own_tensors(net, count):
    state = net.state_dict()
    return {name: state[name] + torch.randn(count, *state[name].shape) / 3 for name in LOCAL}


def epochs(*sizes):
    """Each client's batches of at most 4, for two epochs."""
    split = [list(zip(*(t.split(4) for t in batch(size)), strict=True)) for size in sizes]
    return [2 * steps for steps in split]


def as_clients(clients, lazy=False):
    marked = [dp.steps(steps) for steps in clients]
    return dp.clients(iter(marked) if lazy else marked)


@pytest.mark.parametrize(
    "options",
    [{"vmap": True}, {"vmap": False}, {"vmap": True, "chunk_size": 2}, {"compile": True}],
    ids=str,
)
@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("sizes", [(8, 8, 8), (6, 11, 4, 10)], ids=["equal", "unequal"])
def test_all_options_together_match_a_plain_loop(options, momentum, sizes):
    net, clients, count = network(), epochs(*sizes), len(sizes)
    local, scales, weights = own_tensors(net, count), *torch.rand(2, count).double().add(0.5)
    before = copy.deepcopy((net.state_dict(), local))
    plain = {"local": local, "scales": scales, "weights": weights}
    plain["make"] = lambda params: torch.optim.SGD(params, 0.2, momentum)
    clip = plain_round(net, clients, clip=torch.inf, **plain)[2].mean()
    options = options | {"local": local, "clip": clip, "weights": weights, "transform": scaling}
    sgd = dp.updaters.SGD(0.2, momentum)
    found = dp.federated_round(
        ignoring, net, sgd, as_clients(clients), client_args=(scales,), **options
    )
    expected = plain_round(net, clients, clip=clip, **plain)
    assert_close((found.model.state_dict(), found.local, found.norms), expected)
    assert (found.kept.shape, found.dropped.tolist()) == ((count,), [False] * count)
    assert_close((net.state_dict(), local), before, rtol=0, atol=0)


@settings(max_examples=8)
@given(st.lists(st.lists(st.integers(2, 4), min_size=1, max_size=4), min_size=2, max_size=4))
def test_clients_may_take_steps_of_any_shapes_in_any_order(shapes):
    net, clients, adam = network(), [batches(*sizes) for sizes in shapes], dp.updaters.Adam(0.01)
    found = dp.federated_round(loss, net, adam, as_clients(clients), vmap=True)

    def make(params):
        return torch.optim.Adam(params, 0.01)

    assert_close(found.model.state_dict(), plain_round(net, clients, make=make)[0])
    losses = [plain_training(loss, net, make, steps)[1].mean() for steps in clients]
    assert_close(found.losses, torch.stack(losses))


def test_unequal_epochs_run_together():
    calls, clients = [], epochs(*[4 * (1 + i % 3) + 2 + i % 2 for i in range(30)])

    def counted(net, batch):
        calls.append(None)
        return loss(net, batch)

    for _ in range(2):
        calls.clear()
        dp.federated_round(counted, mlp(), SGD, as_clients(clients))
    assert len(calls) == 2 * (3 + 2)


@pytest.mark.parametrize("clip", [None, 0.05])
def test_the_norms_of_updates_that_are_never_formed_are_exact(clip):
    net = nn.Sequential(nn.Linear(10, 150), nn.Tanh(), nn.Linear(150, 150), nn.Linear(150, 3))
    net, clients = net.double(), epochs(4, 4, 4)
    found = dp.federated_round(loss, net, SGD, as_clients(clients), clip=clip, vmap=True)
    assert_close((found.model.state_dict(), {}, found.norms), plain_round(net, clients, clip=clip))


def test_a_stacks_updates_count_from_each_clients_own_start():
    nets, clients = [mlp(), mlp()], epochs(4, 4)
    found = dp.federated_round(loss, dp.stack(nets), SGD, as_clients(clients), clip=0.1)
    alone = [plain_round(n, [c], clip=0.1) for n, c in zip(nets, clients, strict=True)]
    assert_close(found.norms, torch.cat([norms for *_, norms in alone]))
    assert_close(found.model.flat(), (flat(alone[0][0]) + flat(alone[1][0])) / 2)


@both_ways
@pytest.mark.parametrize("name", ["SGD", "Adam", "Rprop"])
def test_each_client_may_have_its_own_learning_rate(vmap, name):
    net, clients, rates = mlp(), epochs(6, 8, 6), [0.01, 0.1, 0.03]
    stack = dp.stack([getattr(dp.updaters, name)(rate) for rate in rates])
    found = dp.federated_round(loss, net, stack, as_clients(clients), keep_clients=True, vmap=vmap)
    for row, steps, rate in zip(found.clients.flat(), clients, rates, strict=True):
        alone = plain_training(loss, net, lambda p, r=rate: getattr(torch.optim, name)(p, r), steps)
        assert_close(row, flat(alone[0].parameters()))
    with pytest.raises(ValueError, match=r"updater.* has 2 clients"):
        dp.federated_round(loss, net, dp.take(stack, [0, 1]), as_clients(clients))


@both_ways
@pytest.mark.parametrize("spoil", [None, "drop", "zero weight"])
@pytest.mark.parametrize("lazy", [False, True], ids=["list", "generator"])
def test_gradients_through_a_round_match_finite_differences(vmap, spoil, lazy):
    net, clients, query = network(), epochs(6, 8, 6, 4), batch(8)
    local, scales, weights = own_tensors(net, 4), *torch.rand(2, 4).double().add(0.5)
    local["1.running_var"] = torch.ones(4, 12).double()
    clip, lr = (torch.tensor(value, dtype=torch.float64) for value in (0.4, 0.2))
    leaves = [net[0].weight, net[3].weight, local["3.bias"], scales, weights, clip, lr]
    alive = [0, 2, 3] if spoil else [0, 1, 2, 3]
    if spoil:
        clients[1][1][0][0, 0] = torch.nan
    for leaf in leaves:
        leaf.requires_grad_()

    def oracle():
        some = {"local": dp.take(local, alive), "scales": scales[alive], "weights": weights[alive]}
        some["make"] = lambda params: torch.optim.SGD(params, lr.item())
        state, own, _ = plain_round(net, [clients[i] for i in alive], clip=clip, **some)
        after = copy.deepcopy(net)
        after.load_state_dict(state)
        return loss(after, query) + own["3.bias"].square().sum()

    options = {"local": local, "clip": clip, "transform": scaling, "client_args": (scales,)}
    options["weights"] = weights * (torch.arange(4) != 1) if spoil == "zero weight" else weights
    options |= {"nonfinite": "drop" if spoil == "drop" else "raise", "create_graph": True}
    given = (dp.updaters.SGD(lr), as_clients(clients, lazy))
    found = dp.federated_round(ignoring, net, *given, vmap=vmap, **options)
    value = loss(found.model, query) + found.local["3.bias"][alive].square().sum()
    assert_gradient(value, oracle, leaves, rtol=1e-5)


@both_ways
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("graph", [False, True])
def test_a_dropped_clients_nan_reaches_nothing(vmap, stacked, graph):
    net, clients = network(), epochs(4, 4, 4)
    clients[1][0][0][0, 0] = torch.nan
    local = own_tensors(net, 3)
    if graph:
        local["1.running_var"] = torch.ones(3, 12).double()
    data = dp.per_step(dp.stack(map(dp.stack, clients))) if stacked else as_clients(clients)
    options = {"local": local, "clip": 0.3, "vmap": vmap, "create_graph": graph}
    found = dp.federated_round(loss, net, SGD, data, nonfinite="drop", **options)
    state, own, _ = plain_round(net, clients[::2], local=dp.take(local, [0, 2]), clip=0.3)
    assert_close((found.model.state_dict(), found.local), (state, dp.put(local, [0, 2], own)))
    assert found.dropped.tolist() == [False, True, False]
    with pytest.raises(ValueError, match="NaN or infinite for client 1"):
        dp.federated_round(loss, net, SGD, data, **options)
    with pytest.raises(ValueError, match=r"Every client.*dropped.*client 1"):
        dp.federated_round(loss, net, SGD, data, nonfinite="drop", weights=[0, 1, 0], **options)


@pytest.mark.parametrize("graph", [False, True])
def test_a_round_in_which_everyone_is_dropped_raises(graph):
    x, y = batch(2, 4)
    with pytest.raises(ValueError, match="Every client"):
        dp.federated_round(loss, mlp(), SGD, (x / 0, y), nonfinite="drop", create_graph=graph)


def test_a_transform_that_cannot_be_vectorised_follows_the_option_vmap():
    def branching(update):
        return update, update["0.bias"].sum() if update["0.bias"][0] > 0 else update["0.bias"][0]

    given = (loss, mlp(), SGD, batch(3, 4))
    with pytest.warns(UserWarning, match="in a loop"):
        expected = dp.federated_round(*given, transform=branching).kept
    assert_close(dp.federated_round(*given, transform=branching, vmap=False).kept, expected)
    with pytest.raises(RuntimeError, match="vmap=True"):
        dp.federated_round(*given, transform=branching, vmap=True)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"local": {"2.bais": torch.zeros(3, 3)}}, ValueError, "'2.bais'.*mean '2.bias'"),
        ({"local": {"2.bias": torch.zeros(3).double()}}, ValueError, r"2.bias.*\(clients, 3\)"),
        ({"local": {"2.bias": torch.zeros(2, 3).double()}}, ValueError, r"2.bias'\] has 2 clients"),
        ({"transform": lambda u: u}, TypeError, r"pair \(update, kept\)"),
        ({"transform": lambda u: (u | {"w": 0}, None)}, ValueError, "returned 'w'"),
        ({"transform": lambda u: ({}, None)}, ValueError, "no '0.weight'"),
        ({"transform": lambda u: (u | {"0.bias": u["2.bias"]}, 0)}, ValueError, "'0.bias' with"),
        ({"clip": 0}, ValueError, "clip must be"),
        ({"clip": torch.ones((), requires_grad=True)}, RuntimeError, "clip requires grad"),
        ({"nonfinite": "skip"}, ValueError, "nonfinite must be"),
    ],
)
def test_a_mistake_is_named(options, error, words):
    with pytest.raises(error, match=words):
        dp.federated_round(loss, mlp(), SGD, batch(3, 4), **options)


def test_plots_take_a_round():
    net, data = mlp(), batch(3, 4)
    found = dp.federated_round(loss, net, SGD, data, keep_clients=True)
    cosines = dp.client_grads(loss, net, data).cosine()
    net.load_state_dict(found.model.state_dict())
    ax = dp.plot.gram(found)
    assert_close(torch.as_tensor(ax.images[0].get_array().data).to(cosines), cosines)
    ax.clear()
    dp.plot.norms(found, ax=ax)
    assert list(map(float, ax.lines[0].get_ydata())) == found.norms.tolist()
    assert ax.get_ylabel() == "update norm"
    with pytest.raises(ValueError, match="keep_clients=True"):
        dp.plot.gram(dp.federated_round(loss, net, SGD, data))


@pytest.mark.parametrize("weights", [None, [0, 1, 2, 3]])
@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_first_client_that_starts_diverged_is_dropped_without_a_trace(value, graph, weights):
    def square(net, x):
        return net(x).square().mean()

    nets = [nn.Linear(2, 1, dtype=torch.float32) for _ in range(4)]
    for net in nets[:2]:
        nn.init.constant_(net.weight, value)
    x = torch.rand(4, 5, 2, dtype=torch.float32) + 1
    shares = [0.5, 0.5] if weights is None else [0.4, 0.6]
    expected = 0
    for net, inputs, share in zip(nets[2:], x[2:], shares, strict=True):
        (grad,) = torch.autograd.grad(square(net, inputs), net.weight, create_graph=True)
        expected = expected + share * (net.weight - 0.1 * grad)

    options = {"nonfinite": "drop", "weights": weights, "create_graph": graph}
    result = dp.federated_round(square, dp.stack(nets), dp.updaters.SGD(0.1), x, **options)
    mean = result.model.params["weight"]
    assert result.dropped.tolist() == [True, True, False, False]
    assert_close(mean, expected)
    if graph:
        sound = [net.weight for net in nets[2:]]
        expected_grads = torch.autograd.grad(expected.sum(), sound)
        assert_close(torch.autograd.grad(mean.sum(), sound), expected_grads)
