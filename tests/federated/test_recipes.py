"""The manual's recipes, over three rounds of some of the clients, against `torch.optim` loops."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import loss

pytestmark = pytest.mark.cpu

ROUNDS = [[3, 7, 11, 16, 0], [7, 2, 16, 5, 9], [3, 2, 7, 19, 1]]
CLIENTS, LR, STEPS = 20, 0.1, 3


@pytest.fixture(scope="module")
def page():
    text, names = (Path(__file__).parents[2] / "docs/federated.md").read_text(), {}
    text = text.partition("\n## Recipes\n")[2]
    for code in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(code, names)
    return SimpleNamespace(**names)


@pytest.fixture
def net():
    layers = nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)
    return nn.Sequential(*layers).double()


@pytest.fixture
def rounds():
    """Each round's clients, their batches for a plain loop, and those for us."""
    x, y = torch.randn(CLIENTS, STEPS, 6, 5).double(), torch.randint(3, (CLIENTS, STEPS, 6))
    own = [list(zip(*pair, strict=True)) for pair in zip(x, y, strict=True)]
    return [(ids, [own[i] for i in ids], dp.per_step((x[ids], y[ids]))) for ids in ROUNDS]


def vector(net):
    return parameters_to_vector(net.parameters()).detach()


def trained(net, batches, extra=lambda weights: 0 * weights, objective=loss):
    """`extra` is added to each gradient."""
    net = copy.deepcopy(net)
    optimizer = torch.optim.SGD(net.parameters(), LR)
    for batch in batches:
        optimizer.zero_grad()
        objective(net, batch).backward()
        pieces = extra(vector(net)).split([p.numel() for p in net.parameters()])
        for param, piece in zip(net.parameters(), pieces, strict=True):
            param.grad += piece.view_as(param)
        optimizer.step()
    return net


def mean(vectors):
    return torch.stack(list(vectors)).mean(0)


def test_scaffold(page, net, rounds):
    model = dp.detach(net)
    control, controls = page.zeros(model.params), page.zeros(model.params, CLIENTS)
    c, own = 0 * vector(net), [0 * vector(net)] * CLIENTS
    for ids, plain, data in rounds:
        model, control, controls = page.scaffold(model, control, controls, ids, data)
        x, ends = vector(net), []
        for i, batches in zip(ids, plain, strict=True):
            ends.append(vector(trained(net, batches, lambda _, shift=c - own[i]: shift)))
            own[i] = own[i] - c + (x - ends[-1]) / (STEPS * LR)
        c = mean(own)
        vector_to_parameters(mean(ends), net.parameters())
    assert_close((model.flat(), dp.ravel(control)[0]), (vector(net), c))


def test_feddyn(page, net, rounds):
    model, alpha = dp.detach(net), 0.1
    slopes, own, h = page.zeros(model.params, CLIENTS), [0 * vector(net)] * CLIENTS, 0
    for ids, plain, data in rounds:
        model, slopes = page.feddyn(model, slopes, ids, data, alpha)
        x, ends = vector(net), []
        for i, batches in zip(ids, plain, strict=True):
            ends.append(vector(trained(net, batches, lambda w, x=x, s=own[i]: alpha * (w - x) - s)))
            own[i] = own[i] - alpha * (ends[-1] - x)
        h = h - alpha * sum(end - x for end in ends) / CLIENTS
        vector_to_parameters(mean(ends) - h / alpha, net.parameters())
    assert_close(model.flat(), vector(net))


@pytest.mark.parametrize("layer", [1, 3], ids=["FedBN", "heads"])
def test_personal_layers(page, net, rounds, layer):
    model, server = dp.detach(net), copy.deepcopy(net[layer])
    own, layers = page.personal(model, str(layer)), [server] * CLIENTS
    for ids, plain, data in rounds:
        model, own = page.personal_round(model, own, ids, data)
        ends = []
        for i, batches in zip(ids, plain, strict=True):
            net[layer] = layers[i]
            ends.append(trained(net, batches))
            layers[i] = ends[-1][layer]
        states = [end.state_dict() for end in ends]
        net = ends[0]
        net[layer] = copy.deepcopy(server)
        shared = [name for name in states[0] if not name.startswith(f"{layer}.")]
        net.load_state_dict({n: mean(s[n].double() for s in states) for n in shared}, strict=False)
    assert_close(model.state_dict(), net.state_dict())
    for name, tensor in own.items():
        assert_close(tensor, torch.stack([one.state_dict()[name[2:]] for one in layers]))


def test_per_fedavg(page, net, rounds):
    def after_a_step(net, batch):
        (x, y), params = batch, dict(net.named_parameters())
        grads = torch.autograd.grad(loss(net, (x[:3], y[:3])), params.values(), create_graph=True)
        new = {name: p - 0.05 * g for (name, p), g in zip(params.items(), grads, strict=True)}
        return loss(lambda x: torch.func.functional_call(net, new, x), (x[3:], y[3:]))

    model = dp.detach(net)
    for _, plain, data in rounds:
        model = page.per_fedavg(model, data)
        ends = [vector(trained(net, batches, objective=after_a_step)) for batches in plain]
        vector_to_parameters(mean(ends), net.parameters())
    assert_close(model.flat(), vector(net))


def test_clipped_and_noised_fedavg(page, net, rounds):
    net[1] = nn.LayerNorm(8).double()
    model, clip = dp.detach(net), 0.15
    for seed, (ids, plain, data) in enumerate(rounds):
        torch.manual_seed(seed)
        model = page.private_round(model, data, clip, 0.3)
        updates = [vector(trained(net, batches)) - vector(net) for batches in plain]
        assert max(update.norm() for update in updates) > clip
        torch.manual_seed(seed)
        noise = parameters_to_vector(map(torch.randn_like, net.parameters()))
        step = mean(u * min(1, clip / u.norm()) for u in updates) + 0.3 * clip * noise / len(ids)
        vector_to_parameters(vector(net) + step, net.parameters())
    assert_close(model.flat(), vector(net))


def test_top_k_with_error_feedback(page, net, rounds):
    model, own = dp.detach(net), [0 * vector(net)] * CLIENTS
    errors = page.zeros(model.params, CLIENTS)
    for ids, plain, data in rounds:
        model, errors = page.top_k_round(model, errors, ids, data, 10)
        sent = []
        for i, batches in zip(ids, plain, strict=True):
            whole = vector(trained(net, batches)) - vector(net) + own[i]
            sent.append(whole * (whole.abs() >= sorted(whole.abs())[-10]))
            own[i] = whole - sent[-1]
        vector_to_parameters(vector(net) + mean(sent), net.parameters())
    assert_close(model.flat(), vector(net))
    assert_close(torch.cat([error.flatten(1) for error in errors.values()], 1), torch.stack(own))


def plain_krum(ends):
    def score(one):
        return sum(sorted((one - other).square().sum() for other in ends if other is not one)[:2])

    return min(ends, key=score)


RULES = {
    "median": lambda ends: torch.stack(ends).median(0).values,
    "trimmed_mean": lambda e: (sum(e) - torch.stack(e).amax(0) - torch.stack(e).amin(0)) / 3,
    "krum": plain_krum,
}


@pytest.mark.parametrize("rule", RULES)
def test_robust_rules(page, net, rounds, rule):
    model = dp.detach(net)
    for _, plain, data in rounds:
        model = page.robust_round(model, data, getattr(page, rule))
        ends = [vector(trained(net, batches)) for batches in plain]
        vector_to_parameters(RULES[rule](ends), net.parameters())
    assert_close(model.flat(), vector(net))
