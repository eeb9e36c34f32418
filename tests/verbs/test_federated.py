import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import batch, batches, loss, mlp
from tests.oracles import assert_gradient, plain_training
from tests.zoo import CASES

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.5)
sgd = dp.updaters.SGD(0.1, momentum=0.5)


def steps_of(client):
    return list(zip(*client, strict=True))


def plain_round(loss, nets, make_optimizer, clients, weights):
    """FedAvg with torch.optim: the mean module, the clients' modules, and their mean losses."""
    nets = nets if isinstance(nets, list) else [nets] * len(clients)
    runs = [plain_training(loss, n, make_optimizer, c) for n, c in zip(nets, clients, strict=True)]
    shares = torch.as_tensor(weights, dtype=torch.float64).detach()
    mean = copy.deepcopy(nets[0])
    for name, tensor in mean.state_dict().items():
        stacked = torch.stack([net.state_dict()[name] for net, _ in runs]).double()
        value = torch.tensordot(shares / shares.sum(), stacked, 1)
        tensor.copy_(value if tensor.is_floating_point() else value.round())
    return mean, [net for net, _ in runs], torch.stack([losses.mean() for _, losses in runs])


def assert_round(found, expected):
    mean, nets, losses = expected
    assert_close((found.model.state_dict(), found.losses), (mean.state_dict(), losses))
    if found.clients is not None:
        states = [model.state_dict() for model in dp.unstack(found.clients)]
        assert_close(states, [net.state_dict() for net in nets])


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_a_round_equals_torch_optim_with_batch_norm(stacked, compile):
    nets = [mlp(nn.BatchNorm1d(12)) for _ in range(4)]
    data, weights = [batch(3, 4) for _ in nets], [1, 2, 3, 4]
    model, before = dp.stack(nets) if stacked else nets[0], copy.deepcopy(nets[0].state_dict())
    options = {"weights": weights, "keep_clients": True, "chunk_size": 2, "compile": compile}
    found = dp.federated_round(loss, model, sgd, dp.per_step(dp.stack(data)), **options)
    start = nets if stacked else nets[0]
    assert_round(found, plain_round(loss, start, SGD, list(map(steps_of, data)), weights))
    assert_close(nets[0].state_dict(), before)
    assert not found.losses.requires_grad


@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(2, 3)), min_size=1, max_size=5),
    st.sampled_from([None, 2]),
    st.sampled_from([list, iter]),
    st.booleans(),
)
def test_unequal_clients_and_step_counts(shapes, chunk_size, source, stacked):
    nets, data = [mlp(nn.BatchNorm1d(12)) for _ in shapes], [batch(*shape) for shape in shapes]
    # No mean of these counters is halfway between two whole numbers.
    weights, start = [1.1**i for i in range(len(shapes))], nets if stacked else nets[0]
    clients = dp.clients(source([dp.per_step(client) for client in data]))
    options = {"weights": weights, "keep_clients": True, "chunk_size": chunk_size, "proximal": 0}
    found = dp.federated_round(loss, dp.stack(nets) if stacked else start, sgd, clients, **options)
    assert_round(found, plain_round(loss, start, SGD, list(map(steps_of, data)), weights))


@pytest.mark.parametrize("name", ["batch_norm", "tied_weights", "unused_params", "lstm"])
def test_plain_sgd_in_place_equals_torch_optim(name):
    case, plain = CASES[name](), partial(torch.optim.SGD, lr=0.1)
    data = [[case.batch(3, 3 * seed + t) for t in range(n)] for seed, n in enumerate([3, 1, 3])]
    clients, before = dp.clients(dp.per_step(dp.stack(c)) for c in data), dp.detach(case.model)
    found = dp.federated_round(case.loss, case.model, dp.updaters.SGD(0.1), clients)
    assert_round(found, plain_round(case.loss, case.model, plain, data, [1, 1, 1]))
    assert_close(case.model.state_dict(), before.state_dict())


def test_plain_sgd_on_a_weight_that_is_the_input_of_another():
    def loss(net, x):
        return (x @ (net[0] @ net[1])).sin().sum()

    net, x = nn.ParameterList([*torch.randn(2, 3, 3).double()]), torch.randn(2, 4, 3).double()
    found = dp.federated_round(loss, net, dp.updaters.SGD(0.1), x, steps=2)
    plain = partial(torch.optim.SGD, lr=0.1)
    assert_round(found, plain_round(loss, net, plain, [[b, b] for b in x], [1, 1]))


def test_fedprox_on_reused_batches():
    net, data = mlp(), batches(2, 5, 2)

    def proximal(local, batch):
        pairs = zip(local.parameters(), net.parameters(), strict=True)
        return loss(local, batch) + 0.25 * sum((p - q.detach()).square().sum() for p, q in pairs)

    found = dp.federated_round(loss, net, sgd, dp.clients(iter(data)), steps=3, proximal=0.5)
    assert_round(found, plain_round(proximal, net, SGD, [[b] * 3 for b in data], [1, 1, 1]))
    assert found.clients is found.state is None


def test_server_side_adam():
    net, data, server = mlp(), batches(2, 2, 2), dp.updaters.Adam(0.01)
    model, reference = dp.detach(net), copy.deepcopy(net)
    state, optimizer = server.init(model.params), torch.optim.Adam(reference.parameters(), 0.01)
    for _ in range(3):
        mean = dp.federated_round(loss, model, sgd, dp.stack(data), steps=2).model
        drift = {name: p - mean.params[name] for name, p in model.params.items()}
        params, state = server.update(drift, state, model.params)
        model = mean.replace(params=params)

        plain = plain_round(loss, reference, SGD, [[b] * 2 for b in data], [1, 1, 1])[0]
        for param, goal in zip(reference.parameters(), plain.parameters(), strict=True):
            param.grad = (param - goal).detach()
        optimizer.step()
    assert_close(model.state_dict(), reference.state_dict())


def test_independent_workers_keep_their_own_adam_state():
    nets = [nn.Linear(784, 10).double() for _ in range(25)]
    data = batch(25, 3, 4, example=(784,))
    workers, state, adam = dp.stack(nets), None, dp.updaters.Adam(0.01)
    for step in range(3):
        own = data[0][:, step], data[1][:, step]
        found = dp.federated_round(loss, workers, adam, own, state=state, keep_clients=True)
        workers, state = found.clients, found.state
    clients = [steps_of(client) for client in steps_of(data)]
    plain = plain_round(loss, nets, partial(torch.optim.Adam, lr=0.01), clients, [1] * 25)[1]
    assert_close(workers.params, dp.stack(plain).params)


def test_a_shared_model_takes_one_state_or_one_per_client():
    net, data = mlp(), batches(2, 3, 2)
    first = dp.federated_round(loss, net, sgd, dp.clients(data), keep_clients=True)
    own = dp.unstack(first.state)
    for state, each in [(first.state, own), (own[1], [own[1]] * 3)]:
        found = dp.federated_round(loss, net, sgd, dp.clients(data), state=state, keep_clients=True)
        pairs = zip(data, each, strict=True)
        expected = dp.stack(dp.adapt(loss, net, sgd, b, state=s).model for b, s in pairs)
        assert_close(found.clients.params, expected.params)


@pytest.mark.parametrize("compile", [False, True])
def test_gradients_flow_through_rounds_to_rate_weights_and_data(compile):
    net, held_out = mlp(*[nn.BatchNorm1d(12)] * (not compile)), batch(4)
    data = [batch(steps, 4) for steps in ((2, 2, 2) if compile else (1, 3, 2))]
    lr = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    weights = torch.tensor([1.0, 0.0, 3.0], dtype=torch.float64, requires_grad=True)
    clients = dp.clients([dp.per_step((x.requires_grad_(), y)) for x, y in data])
    model, options = net, {"weights": weights, "create_graph": True, "compile": compile}
    for _ in range(3):
        model = dp.federated_round(loss, model, dp.updaters.SGD(lr), clients, **options).model

    def oracle():
        plain, own = net, [steps_of((x.detach(), y)) for x, y in data]
        for _ in range(3):
            plain = plain_round(loss, plain, partial(torch.optim.SGD, lr=lr.item()), own, weights)[
                0
            ]
        return loss(plain, held_out)

    tensors = [lr, weights, *(x for x, _ in data), *net.parameters()]
    assert_gradient(loss(model, held_out), oracle, tensors)


def test_it_composes_with_grad_and_vmap():
    net, data, rates = mlp(), batches(2, 2), torch.tensor([0.1, 0.2], dtype=torch.float64)

    def score(lr):
        found = dp.federated_round(loss, net, dp.updaters.SGD(lr), dp.stack(data), steps=2)
        return loss(found.model, data[0])

    def oracle():
        makers = [partial(torch.optim.SGD, lr=lr) for lr in rates.tolist()]
        nets = [plain_round(loss, net, m, [[b] * 2 for b in data], [1, 1])[0] for m in makers]
        return sum(loss(net, data[0]) for net in nets)

    slopes = torch.func.vmap(torch.func.grad(score))(rates).detach()
    assert_gradient(slopes @ rates.requires_grad_(), oracle, [rates])


TRAINABLE = torch.ones(2, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    "change",
    [{"updater": dp.updaters.SGD(TRAINABLE[0])}, {"weights": TRAINABLE}, {"args": (TRAINABLE,)}],
)
def test_it_refuses_to_drop_a_gradient_unless_under_no_grad(change):
    job = {"loss": lambda n, b, *_: loss(n, b), "model": mlp(), "updater": sgd} | change
    with pytest.raises(RuntimeError, match=f"{next(iter(change))} requires grad.*create_graph"):
        dp.federated_round(batches=batch(2, 2), **job)
    with torch.no_grad():
        assert not dp.federated_round(batches=batch(2, 2), **job).losses.requires_grad


def test_what_no_client_changes_stays_exact():
    net = mlp()
    net[0].bias.requires_grad_(False)
    net.register_parameter("spare", nn.Parameter(torch.randn(50).double()))
    net.register_buffer("mask", torch.tensor([-torch.inf, 0.1]))
    net.register_buffer("flags", torch.tensor([True, False]))
    adamw = dp.updaters.AdamW(0.1)
    model = dp.federated_round(loss, net, adamw, batch(3, 2), weights=[0.1, 0, 0.7]).model
    assert model.frozen["0.bias"] is net[0].bias
    assert_close(model.params["spare"], net.spare, rtol=0, atol=0)
    assert_close(model.buffers, dict(net.named_buffers()), rtol=0, atol=0)


def test_no_steps_score_the_model_as_it_is():
    net, data = mlp(), batches(2, 3)
    found = dp.federated_round(loss, net, sgd, dp.clients(data), steps=0)
    assert_round(found, (net, None, torch.stack([loss(net, b) for b in data])))


def test_a_nan_names_its_client_unless_its_weight_is_zero():
    net, data = mlp(), batches(2, 3, 2)
    data[2][0][0, 0] = torch.nan
    with pytest.raises(ValueError, match="for client 2,"):
        dp.federated_round(loss, net, sgd, dp.clients(data))
    found = dp.federated_round(loss, net, sgd, dp.clients(data), weights=[1, 1, 0])
    expected = plain_round(loss, net, SGD, [[b] for b in data[:2]], [1, 1])[0]
    assert_close(found.model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([batch(2), batch(2)], {"weights": [0, 0]}, "add up to zero"),
        ([batch(2), batch(2)], {"weights": [1, -1]}, "negative for client 1"),
        ([batch(2), batch(2)], {"weights": [1]}, "client 1 has none"),
        ([dp.per_step(batch(2, 2)), dp.per_step(batch(0, 2))], {}, "client 1 is empty"),
        (
            [dp.per_step(batch(2, 2)), dp.per_step(batch(3, 2))],
            {"steps": 2},
            "client 1",
        ),
        ([dp.per_step(batch(2, 2)), batch(2)], {}, "client 1 is not like"),
    ],
)
def test_bad_input_names_the_client(data, options, message):
    with pytest.raises(ValueError, match=message):
        dp.federated_round(loss, mlp(), sgd, dp.clients(data), **options)
