"""A cached graph is never stale, and is not thrown away without need."""

import collections
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.observe import new_traces, noting_traces

X = torch.arange(1.0, 4.0)


def total(net, x):
    return noting_traces(net(x).sum())


SOURCE = """
import operator, settings
class Config:
    kind = 1.0
    def scaled(self, x):
        return x * self.own * self.kind * METHOD
class Net(nn.Module):
    def forward(self, x):
        return x * FORWARD
class Slotted:
    __slots__ = ("value",)
def helper(x, default=1.0):
    return x * DEEP * default
GLOBAL = METHOD = FORWARD = DEEP = 1.0
config, net, slotted = Config(), Net(), Slotted()
config.own = slotted.value = 1.0
table, array, tensor = {"k": [1.0]}, np.ones(3), torch.ones(3)
bound, activation, key = functools.partial(torch.mul, 1.0), torch.abs, "own"
def fn(x):
    x = net(config.scaled(helper(x))) * GLOBAL * settings.factor * table["k"][0] * slotted.value
    return bound(activation(x)) * torch.from_numpy(array).to(x) * tensor
"""


@pytest.mark.parametrize(
    "change",
    [
        "GLOBAL = 2.0",
        "DEEP = 2.0",
        "METHOD = 2.0",
        "FORWARD = 2.0",
        "settings.factor = 2.0",
        "config.own = 2.0",
        "config.kind = 2.0",
        "Config.kind = 2.0",
        "Config.scaled = lambda self, x: 2 * x",
        "Net.forward = lambda self, x: 2 * x",
        "net.register_forward_hook(lambda module, inputs, out: 2 * out)",
        "slotted.value = 2.0",
        "helper.__defaults__ = (2.0,)",
        "def helper(x): return 2 * x",
        "table['k'][0] = 2.0",
        "array[1] = 2.0",
        "tensor.mul_(2)",
        "tensor = torch.full((3,), 2.0)",
        "tensor = torch.full((2, 3), 2.0)",
        "tensor.data = torch.full((3,), 2.0)",
        "bound = functools.partial(torch.mul, 2.0)",
        "activation = torch.neg",
        "activation = torch.Tensor.neg",
        "activation = operator.neg",
    ],
)
def test_any_change_of_python_state_is_seen(change, monkeypatch):
    settings = types.ModuleType("settings")
    settings.factor = 1.0
    monkeypatch.setitem(__import__("sys").modules, "settings", settings)
    notebook = {"__name__": "__main__", "torch": torch, "nn": nn, "np": np, "functools": functools}
    exec(SOURCE, notebook)
    compiled = dp.compile(notebook["fn"])
    assert_close(compiled(X), X)
    exec(change, notebook)
    assert (notebook["fn"](X) != X).any()
    assert_close(compiled(X), notebook["fn"](X))


def test_attributes_read_by_a_computed_name_are_seen():
    config = types.SimpleNamespace(rate_1=1.0)
    compiled = dp.compile(lambda x: x * getattr(config, f"rate_{1}"))
    compiled(X)
    config.rate_1 = 2.0
    assert_close(compiled(X), 2 * X)


def test_shapes_dtypes_layouts_numbers_and_modes_are_seen():
    def fn(x, factor):
        return (x @ x.mT).mean() * factor + torch.ones(2)

    compiled, x = dp.compile(fn), torch.randn(4, 4)
    for args in [(x, 2), (x[:3], 2), (x.double(), 2), (x.T, 2), (x, 3), (x, True), (x, x[0, 0])]:
        assert_close(compiled(*args), fn(*args))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(x, 2), fn(x, 2))
    assert compiled(x.requires_grad_(), 2).requires_grad
    with torch.no_grad():
        assert not compiled(x, 2).requires_grad


@pytest.mark.parametrize("captured", [False, True])
def test_train_mode_and_layer_options_are_seen(captured):
    net = nn.Sequential(nn.Dropout(1.0), nn.LeakyReLU(0.5))
    compiled = dp.compile(lambda x: net(x)) if captured else dp.compile(net)
    assert_close(compiled(-X), 0 * X)
    net.eval()
    assert_close(compiled(-X), -X / 2)
    net[1].negative_slope = 0.25
    assert_close(compiled(-X), -X / 4)


def test_a_global_module_hook_is_seen():
    compiled = dp.compile(nn.Identity())
    compiled(X)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, out: 2 * out):
        assert_close(compiled(X), 2 * X)


def test_one_tensor_given_twice_is_not_merged():
    other = X
    compiled = dp.compile(lambda a, b: a + 10 * b + 100 * other)
    assert_close(compiled(X, X), 111 * X)
    assert_close(compiled(X, 0 * X), 101 * X)


def test_a_rebuilt_lambda_with_new_tensors_is_traced_once(capsys):
    net = nn.Linear(3, 1)
    for scale in (torch.tensor(1.0), torch.tensor(2.0), torch.tensor(3.0)):
        result = dp.compile(lambda net, x: dp.gradient(lambda n, x: total(n, x) * scale, net, x))  # noqa: B023
        assert result(net, X).grads["bias"] == scale
    assert new_traces(capsys) == 1


def test_a_changing_learning_rate_is_right_and_traced_once(capsys):
    net, kept = nn.Linear(3, 1), dp.updaters.SGD()
    for lr in (0.1, 0.2, 0.3):
        kept.lr = lr
        for sgd in (kept, dp.updaters.SGD(lr)):
            adapted = dp.adapt(total, net, sgd, X, steps=2, compile=True)
            assert_close(adapted.model.params["bias"], net.bias - 2 * lr)
    assert new_traces(capsys) == 1


def test_other_hyperparameters_are_seen():
    net = nn.Linear(3, 1)
    for momentum in (0.5, 0.25):
        sgd = dp.updaters.SGD(1.0, momentum)
        adapted = dp.adapt(lambda n, x: n(x).sum(), net, sgd, X, steps=2, compile=True)
        assert_close(adapted.model.params["bias"], net.bias - 2 - momentum)


def test_state_that_the_function_never_names_costs_no_trace(capsys):
    @dataclasses.dataclass
    class Trainer:
        scale: float = 2.0
        history: list = dataclasses.field(default_factory=list)

        def loss(self, x):
            return noting_traces(x * self.scale)

    trainer = Trainer()
    for step in range(3):
        trainer.history.append(step)
        assert_close(dp.compile(trainer.loss)(X), 2 * X)
    assert new_traces(capsys) == 1


def test_a_returned_model_has_the_present_calls_attributes():
    class Scaled(nn.Linear):
        def forward(self, x):
            return x * self.gain

    net, identity = Scaled(1, 1), dp.compile(dp.functional)
    for gain in (2.0, 3.0):
        net.gain = torch.tensor(gain)
        assert_close(identity(net)(X), gain * X)


def test_a_value_that_keeps_changing_is_pointed_out():
    compiled = dp.compile(lambda x, step: x * step)
    with pytest.warns(UserWarning, match="keeps changing") as caught:
        results = [compiled(X, step)[0].item() for step in range(20)]
    assert results == list(range(20))
    assert len(caught) == 1


def stateful():
    counter, rng, generator = collections.Counter(), random.Random(0), np.random.default_rng(0)

    def count(x):
        counter["calls"] += 1
        return x * torch.tensor(counter["calls"])

    return [count, lambda x: x * rng.random(), lambda x: x * generator.random()]


@pytest.mark.parametrize("index", range(3))
def test_a_function_that_differs_from_run_to_run_runs_uncompiled(index):
    compiled, plain = dp.compile(stateful()[index]), stateful()[index]
    for _ in range(3):
        with pytest.warns(UserWarning, match="uncompiled"):
            assert_close(compiled(X), plain(X))


@pytest.mark.parametrize("items", [itertools.count(), iter([1] * 9 + [2])])
def test_a_function_that_advances_an_iterator_is_refused(items):
    with pytest.raises(RuntimeError, match="does something else each time it runs"):
        dp.compile(lambda x: x * next(items))(X)


@pytest.mark.parametrize("source", [random, np.random])
def test_pythons_and_numpys_own_generators_make_it_run_uncompiled(source):
    def fn(x):
        return x * source.random()

    source.seed(0)
    expected = [fn(X), fn(X)]
    source.seed(0)
    with pytest.warns(UserWarning, match="generator"):
        assert_close([dp.compile(fn)(X), dp.compile(fn)(X)], expected)


KERNEL_CALLS = []


@torch.library.custom_op("diffparams_tests::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    KERNEL_CALLS.append(len(x))
    return 2 * x


logged.register_fake(lambda x: torch.empty_like(x))


def test_state_that_only_a_kernel_reads_costs_no_trace(capsys):
    compiled = dp.compile(lambda x: noting_traces(torch.ops.diffparams_tests.logged(x)))
    for _ in range(3):
        assert_close(compiled(X), 2 * X)
    assert new_traces(capsys) == 1
