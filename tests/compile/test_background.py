"""`compile="background"`, and our functions among torch's own tools."""

import contextvars
import subprocess
import sys
import threading
import time

import optree
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree

import diffparams as dp
from diffparams._compile import backends, background
from tests import oracles
from tests.clients.cases import batch, loss, mlp

pytestmark = pytest.mark.cpu
SGD = dp.updaters.SGD(0.1)


def step(y, _, rate):
    return (rate * y).cos(), y.sum()


def meta_gradient(net, data, **options):
    losses = dp.maml(loss, net, SGD, data, data, **options).losses
    return torch.autograd.grad(losses.mean(), list(net.parameters()))


def unrolled(net, _, **options):
    rate, method = net[0].bias, dp.methods.Checkpoint()
    last, _ = dp.unroll(
        step, torch.ones_like(rate), args=(rate,), length=5, method=method, **options
    )
    return torch.autograd.grad(last.sum(), rate)


def rolled(verb, **options):
    return list(verb(step, torch.ones(()), args=(torch.tensor(0.5),), length=3, **options))


def estimated(**options):
    torch.manual_seed(0)
    pes = dp.PES(step, torch.ones(()), args=(torch.ones(()),), particles=4, sigma=0.1, **options)
    return pes.advance(length=2)


CALLS = {
    "client_grads": lambda net, data, **o: dp.client_grads(loss, net, data, **o).grads,
    "client_stats": lambda net, data, **o: dp.client_stats(loss, net, data, **o).sum,
    "evaluate": lambda net, data, **o: dp.evaluate(loss, net, data, **o),
    "round": lambda net, data, **o: dp.federated_round(loss, net, SGD, data, **o).model.params,
    "adapt": lambda net, data, **o: dp.adapt(loss, net, SGD, dp.per_step(data), **o).model.params,
    "maml": meta_gradient,
    "maml, steps": lambda net, data, **o: meta_gradient(net, data, steps=2, **o),
    "unroll": unrolled,
    "step_grads": lambda *_, **o: rolled(dp.step_grads, **o),
    "iter_step_grads": lambda *_, **o: rolled(dp.iter_step_grads, **o),
    "PES": lambda *_, **o: estimated(**o),
}


@pytest.fixture
def built(monkeypatch):
    """The graphs that were built here. Nothing is at hand, and no other process starts."""
    found, tickets = [], {}

    def submit(request):
        return tickets.setdefault(request.code, threading.Event())

    def build(request):
        found.append(request.graph)
        return backends.interpreter(request.graph)

    monkeypatch.setattr(backends, "is_at_hand", lambda _: False)
    monkeypatch.setattr(backends, "build", build)
    monkeypatch.setattr(background, "submit", submit)
    return found, tickets


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_no_call_builds_until_the_other_process_is_done(name, built):
    (graphs, tickets), net, data = built, mlp(), batch(3, 2)
    expected = CALLS[name](net, data)
    for _ in range(2):
        assert_close(CALLS[name](net, data, compile="background"), expected)
    assert tickets
    assert not graphs
    for ticket in tickets.values():
        ticket.set()
    for _ in range(2):
        assert_close(CALLS[name](net, data, compile="background"), expected)
    assert len(graphs) == len(tickets)


def test_a_call_that_asks_to_wait_does(built):
    (graphs, _), x = built, torch.ones(2)
    dp.compile(torch.sin, background=True)(x)
    assert not graphs
    assert_close(dp.compile(torch.sin)(x), x.sin())
    assert len(graphs) == 1


@pytest.mark.inductor
@pytest.mark.accelerator
def test_the_other_process_leaves_nothing_to_compile_here(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backends, "native_code", lambda *_: pytest.fail("it compiled here"))
    compiled = dp.compile(lambda x: (x @ x.T).tanh().sum(), background=True)
    x, deadline = torch.randn(3, 5, requires_grad=True), time.monotonic() + 600
    expected = torch.autograd.grad((x @ x.T).tanh().sum(), x)
    while len(backends._compiled) < 2 and time.monotonic() < deadline:
        assert_close(torch.autograd.grad(compiled(x), x), expected)
        time.sleep(0.2)
    assert len(backends._compiled) == 2


@pytest.mark.inductor
def test_the_process_ends_without_waiting(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    code = "import torch, diffparams as dp\n"
    code += "print(dp.compile(torch.exp, background=True)(torch.zeros(())))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("tensor(1.)\n", "")
    assert not list(tmp_path.rglob("*.so"))


# Dynamo gives this one itself after any break in its graph, and hides it unless it is an error.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("name", ["client_grads", "round", "maml", "maml, steps", "unroll"])
def test_a_verb_runs_as_it_is_inside_torch_compile(name):
    def backend(graph, _):
        ops.update(str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
        return graph.forward

    def scaled(data):
        return CALLS[name](net, (data[0].mul(2), data[1]))

    net, data, ops = mlp(), batch(3, 2), set()
    torch._dynamo.reset()
    compiled = torch.compile(scaled, backend=backend)
    for _ in range(2):
        assert_close(compiled(data), scaled(data))
    assert "mul" in ops
    assert not any("linear" in op or "cos" in op for op in ops)


def test_key_paths_have_the_names():
    model = dp.functional(nn.Sequential(nn.BatchNorm1d(2)))
    names = [*model.params, *model.buffers]
    paths = [path for path, _ in _pytree.tree_flatten_with_path(model)[0]]
    assert [path[0].key for path in paths] == names
    assert optree.tree_paths(model, namespace="diffparams") == [(name,) for name in names]
    found = dp.gradient(lambda net, x: net(x).sum(), model, torch.randn(3, 2))
    assert ".grads['0.bias']" in [
        _pytree.keystr(p) for p, _ in _pytree.tree_leaves_with_path(found)
    ]


def test_a_replay_sees_the_context_variables_and_the_default_device_of_the_first_run():
    scale, seen = contextvars.ContextVar("scale", default=1.0), set()

    def scaled(y, _, rate):
        seen.add(torch.empty(0).device.type)
        return (scale.get() * rate * y).cos(), None

    def last(method):
        token = scale.set(2.0)
        try:
            with torch.device("meta"):
                return dp.unroll(scaled, start, args=(rate,), length=4, method=method)[0]
        finally:
            scale.reset(token)

    start, rate = torch.ones(()).double(), torch.tensor(0.5).double().requires_grad_()
    oracles.assert_gradient(
        last(dp.methods.Checkpoint()), lambda: last(dp.methods.Reverse()), [rate]
    )
    assert (seen, scale.get()) == ({"meta"}, 1.0)
