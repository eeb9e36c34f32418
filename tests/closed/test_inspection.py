"""The trial of a new loss sees through noise and later branches, and leaves no trace."""

import copy
import dataclasses
import functools
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import diffparams as dp
from diffparams._ops import mode
from diffparams._torch import functorch, samples
from tests import oracles
from tests.closed.verbs import data, fallbacks, fresh, mlp, squares

X = torch.arange(1.0, 4.0)
SGD = dp.updaters.SGD(0.1)


def small():
    return mlp(3, 4, 2)


@pytest.fixture
def mixing_erf(monkeypatch):
    """Make `erf` under `vmap` right for the first client, and give the others that same value."""

    def first_for_all(rewrites, x):
        if not rewrites.batched:
            return NotImplemented
        with functorch.aside():
            first = samples.sample_at(x, 0)
        return torch.erf(x + (first - x).detach())

    monkeypatch.setitem(mode._RULES, torch.erf, first_for_all)


NOISE = {
    "dropout": lambda h: F.dropout(h, 0.3),
    "gaussian": lambda h: h + torch.randn_like(h),
    "distribution": lambda h: torch.distributions.Normal(h, 1.0).rsample(),
    "gumbel": F.gumbel_softmax,
    "permutation": lambda h: h[torch.randperm(len(h))] * h,
    "attention": lambda h: F.scaled_dot_product_attention(h[None], h[None], h[None], None, 0.5),
    "checkpoint": lambda h: checkpoint(lambda h: F.dropout(h).sin(), h, use_reentrant=False),
}


@pytest.mark.parametrize("kind", NOISE)
def test_noise_hides_no_mixing_of_clients_and_causes_no_loop(kind, mixing_erf):
    def loss(net, x, activation):
        return NOISE[kind](activation(net(x))).square().sum()

    net, x = fresh(small), torch.stack(data())
    with fallbacks() as said:
        dp.client_grads(lambda net, x: loss(net, x, torch.tanh), net, x)
    assert not said
    with pytest.warns(UserWarning, match="not that of plain torch"):
        dp.client_grads(lambda net, x: loss(net, x, torch.erf), net, x)


def test_a_branch_that_is_taken_later_is_checked_then(mixing_erf):
    def loss(net, x):
        out = net(x)
        return (torch.erf(out) if schedule.epoch > 2 else out).square().sum()

    schedule, net, x = types.SimpleNamespace(), fresh(small), torch.stack(data())
    for schedule.epoch in (1, 2, 3):
        with fallbacks() as said:
            found = dp.client_grads(loss, net, x).losses
        assert_close(found, torch.stack([loss(net, own) for own in x]))
        assert bool(said) == (schedule.epoch == 3)


def test_a_call_with_one_client_does_not_vouch_for_several(mixing_erf):
    def loss(net, x):
        return torch.erf(net(x)).sum()

    net, x = fresh(small), torch.stack(data())
    dp.client_grads(loss, net, x[:1], vmap=True)
    with pytest.warns(UserWarning, match="not that of plain torch"):
        found = dp.client_grads(loss, net, x).losses
    assert_close(found, torch.stack([loss(net, own) for own in x]))


def stateful_losses():
    """Losses that read what their last run has left, each in another kind of place."""
    count, history, total = 0, [], torch.zeros((), dtype=torch.float64)
    holder = types.SimpleNamespace(scale=1.0)
    norm = nn.BatchNorm1d(3, affine=False, dtype=torch.float64)

    def by_cell(net, x):
        nonlocal count
        count += 1
        return squares(net, x) * count

    def by_list(net, x):
        history.append(None)
        return squares(net, x) * len(history)

    def by_attribute(net, x):
        holder.scale *= 0.5
        return squares(net, x) * holder.scale

    def by_tensor(net, x):
        return squares(net, x) * total.add_(1).clone()

    def by_statistics(net, x):
        norm(x)
        return squares(net, x - norm.running_mean)

    return [by_cell, by_list, by_attribute, by_tensor, by_statistics]


@pytest.mark.parametrize("index", range(5))
def test_state_outside_the_model_advances_as_in_a_plain_loop(index):
    net, x = fresh(small), torch.stack(data())
    plain = stateful_losses()[index]
    with pytest.warns(UserWarning, match="changes state outside the model"):
        found = dp.client_grads(stateful_losses()[index], net, x).losses
    assert_close(found, torch.stack([plain(net, own) for own in x]))


class Remembering(nn.Linear):
    def __init__(self, reads):
        super().__init__(3, 2, dtype=torch.float64)
        self.reads, self.previous = reads, 0

    def forward(self, x):
        out = super().forward(x + self.previous if self.reads else x)
        self.previous = x.mean()
        return out


def test_an_attribute_that_the_next_step_would_read_is_refused():
    net, x = Remembering(reads=True), data()[0]
    with pytest.raises(ValueError, match="sets 'previous' on the model"):
        dp.adapt(squares, net, SGD, x, steps=2)
    assert net.previous == 0


def test_an_attribute_that_is_only_written_trains_as_in_torch():
    net, x = Remembering(reads=False), data()[0]
    plain = copy.deepcopy(net)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        squares(plain, x).backward()
        optimizer.step()
    found = dp.adapt(squares, net, SGD, x, steps=2).model
    assert_close(found.flat(), oracles.flat(plain.parameters()))


def test_a_plan_does_not_depend_on_the_shapes_of_earlier_calls():
    def plan(loss, x):
        return str(dp.explain(dp.client_grads, loss, net, x))

    def used(net, x):
        return net(x).sum()

    net = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    one_long, many_short = torch.randn(16, 1, 256, 8), torch.randn(16, 64, 4, 8)
    plan(used, many_short)
    assert plan(used, one_long) == plan(lambda net, x: net(x).sum(), one_long)


@dataclasses.dataclass
class Gain:
    value: float = 2.0


def hidden_reads(monkeypatch):
    """Pairs of a function that reads a 2, and one that turns it into a 3."""
    gain, local, marked, table = Gain(), threading.local(), torch.zeros(()), {"gain": 2.0}
    local.gain = marked.gain = 2.0
    package, module = types.ModuleType("lab"), types.ModuleType("lab.settings")
    package.__path__, package.settings, module.gain = [], module, 2.0
    monkeypatch.setitem(sys.modules, "lab", package)
    monkeypatch.setitem(sys.modules, "lab.settings", module)
    inside = {"__name__": "lab.train", "__package__": "lab"}
    exec("def read():\n    from .settings import gain\n    return gain", inside)

    def matched():
        match gain:
            case Gain(number):
                return number

    @functools.cache
    def cached():
        return table["gain"]

    def refill():
        table["gain"] = 3.0
        cached.cache_clear()
        cached()

    cached()
    return {
        "match": (matched, lambda: vars(gain).update(value=3.0)),
        "relative import": (inside["read"], lambda: vars(module).update(gain=3.0)),
        "thread": (lambda: local.gain, lambda: vars(local).update(gain=3.0)),
        "tensor": (lambda: marked.gain, lambda: vars(marked).update(gain=3.0)),
        "cache": (cached, refill),
    }


@pytest.mark.parametrize("kind", ["match", "relative import", "thread", "tensor", "cache"])
def test_compiled_code_follows_state_that_is_read_indirectly(kind, monkeypatch):
    read, change = hidden_reads(monkeypatch)[kind]
    compiled = dp.compile(lambda x: x * read())
    assert_close(compiled(X), 2 * X)
    change()
    assert_close(compiled(X), 3 * X)


@pytest.mark.parametrize("kind", ["lru_cache", "dict"])
def test_a_memoised_table_holds_real_tensors_after_a_compiled_call(kind):
    tables = {}

    def by_dict(size):
        if size not in tables:
            tables[size] = torch.arange(size).exp()
        return tables[size]

    table = by_dict if kind == "dict" else functools.cache(lambda size: torch.arange(size).exp())
    compiled = dp.compile(lambda x: x * table(len(x)))
    for _ in range(2):
        assert_close(compiled(X), X * torch.arange(3).exp())
    assert type(table(3)) is torch.Tensor


class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.weight_of_loss, self.epoch = small(), 1.0, 0

    def loss(self, net, x):
        return self.weight_of_loss * squares(net, x)


@pytest.mark.parametrize("attribute", ["epoch", "weight_of_loss"])
def test_a_replay_minds_only_the_attributes_that_a_module_s_method_reads(attribute):
    trainer, x = Trainer().double(), data()[0]
    outers = []
    for method in (dp.methods.Reverse(), dp.methods.Checkpoint()):
        adapted = dp.adapt(trainer.loss, trainer.net, SGD, x, steps=3, method=method)
        outers.append(squares(adapted.model, x))
    setattr(trainer, attribute, 2)
    gradient = functools.partial(torch.autograd.grad, inputs=list(trainer.parameters()))
    if attribute == "epoch":
        assert_close(gradient(outers[1]), gradient(outers[0]))
    else:
        with pytest.raises(RuntimeError, match="changed"):
            gradient(outers[1])
