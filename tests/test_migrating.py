"""The ports in docs/migrating.md equal plain loops, and a newcomer's mistakes name the way out."""

import functools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import diffparams as dp
from tests.oracles import plain_training

pytestmark = pytest.mark.cpu
SGD = dp.updaters.SGD(0.1)
momentum_sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)


@pytest.fixture
def page():
    names, text = {}, (Path(__file__).parent.parent / "docs/migrating.md").read_text()
    for code in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(code, names)
    return names


def loss(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def batch(*shape):
    return torch.randn(*shape, 5, dtype=torch.float64), torch.randint(3, shape)


def mlp(*norm):
    return nn.Sequential(nn.Linear(5, 8), *norm, nn.Tanh(), nn.Linear(8, 3)).double()


@pytest.mark.parametrize("compile", [False, True])
def test_the_stats_of_an_empty_sample_are_empty_and_their_sum_is_zero(compile):
    net, options = mlp(), {"clip": 1.0, "gram": True, "compile": compile}
    none = dp.client_stats(loss, net, batch(0, 1), weights=[], **options)
    some = dp.client_stats(loss, net, batch(2, 1), **options)
    assert_close(none.sum, {name: torch.zeros_like(g) for name, g in some.sum.items()})
    assert_close((none.losses, none.norms), (some.losses[:0], some.norms[:0]))
    assert_close(none.gram, some.gram[:0, :0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batches": (batch(0, 1)[0], batch(2, 1)[1])}, "has 2 clients"),
        ({"batches": dp.clients(iter([]))}, "may be spent"),
        ({"model": dp.stack([mlp(), mlp()])}, "the model has 2"),
        ({"weights": [1.0]}, "one entry per client"),
        ({"clip": 0}, "positive"),
    ],
)
def test_an_empty_sample_is_still_checked(change, message):
    with pytest.raises(ValueError, match=message):
        dp.client_stats(**{"loss": loss, "model": mlp(), "batches": batch(0, 1)} | change)


def assert_fedavg_equals_a_loop(page, net, sizes, **options):
    sets = [TensorDataset(*batch(n)) for n in sizes]

    def loaders():
        seeded = [(own, torch.Generator().manual_seed(len(own))) for own in sets]
        return [DataLoader(own, 8, shuffle=True, generator=g, **options) for own, g in seeded]

    states = [plain_training(loss, net, momentum_sgd, [*x, *x])[0].state_dict() for x in loaders()]
    page["fedavg_round"](net, dp.updaters.SGD(0.1, momentum=0.9), loaders(), epochs=2)
    for name, value in net.state_dict().items():
        mean = sum(n * state[name] for n, state in zip(sizes, states, strict=True)) / sum(sizes)
        assert_close(value, mean if value.is_floating_point() else mean.round().long())


def test_fedavg_with_batch_norm_and_short_last_batches_equals_a_loop(page):
    assert_fedavg_equals_a_loop(page, mlp(nn.BatchNorm1d(8)), (5, 19, 32, 12))


def test_fedavg_with_batch_norm_and_dropped_last_batches_equals_a_loop(page):
    assert_fedavg_equals_a_loop(page, mlp(nn.BatchNorm1d(8)), (19, 32, 12), drop_last=True)


def run_maml(loss=loss, updater=SGD, support=None, query=None, **options):
    return dp.maml(loss, mlp(), updater, support or batch(2, 3), query or batch(2, 4), **options)


def run_round(batches):
    return dp.federated_round(loss, mlp(), SGD, batches)


def loader():
    return DataLoader(TensorDataset(*batch(12)), 8)


@pytest.mark.parametrize(
    ("mistake", "error", "way_out"),
    [
        (lambda: run_maml(updater=momentum_sgd(mlp().parameters())), TypeError, "from_torch"),
        (lambda: run_maml(updater=(SGD, None)), TypeError, "as state="),
        (lambda: run_maml(updater=dp.updaters.SGD), TypeError, "the class SGD"),
        (lambda: run_maml(updater=mlp()), TypeError, "subclass that defines update"),
        (lambda: dp.updaters.Adam(mlp().parameters()), TypeError, "takes no parameters"),
        (lambda: run_maml(nn.CrossEntropyLoss()), TypeError, "Wrap the criterion"),
        (lambda: run_maml(F.cross_entropy), TypeError, "Wrap the criterion"),
        (lambda: run_maml(support=dp.clients([batch(3)])), ValueError, "task 1 has no"),
        (lambda: run_maml(support=[batch(3)] * 2, query=[batch(4)] * 2), ValueError, "clients"),
        (lambda: run_round([loader()]), TypeError, r"steps\(loader"),
        (lambda: run_round(dp.clients([dp.per_step(loader())])), TypeError, r"steps\(loader"),
        (
            lambda: run_round(dp.clients([dp.per_step([batch(8)] * n) for n in (2, 3)])),
            ValueError,
            "with stack",
        ),
        (lambda: dp.stack(loader()), ValueError, "use steps"),
    ],
)
def test_a_usual_mistake_names_the_way_out(mistake, error, way_out):
    with pytest.raises(error, match=way_out):
        mistake()
