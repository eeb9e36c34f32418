"""One client's program, run natively for each, against plain loops."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._compile import backends
from diffparams._compile.accelerator import CPU_LOOP
from diffparams._compile.native.cpu_loop import each, kernels
from tests import oracles

pytestmark = [pytest.mark.cpu, pytest.mark.inductor]


def loss(net, batch, scale=1.0):
    return scale * F.cross_entropy(net(batch[0]), batch[1])


def batch(*lead):
    return torch.randn(*lead, 4, 3, dtype=torch.float64), torch.randint(2, (*lead, 4))


@pytest.fixture
def net():
    return nn.Linear(3, 2).double()


@pytest.fixture
def counts(monkeypatch):
    """How many clients each native call ran."""
    found, run = [], kernels.Kernels.each

    def counted(self, tensors, steps, count):
        found.append(count)
        run(self, tensors, steps, count)

    monkeypatch.setattr(kernels.Kernels, "each", counted)
    return found


def looped(net, lr, support, query, scales):
    """Two steps for each task, in plain autograd."""
    losses, weights = [], []
    for task, scale in enumerate(scales):
        params = [net.weight, net.bias]

        def value(params, data, task=task, scale=scale):
            return scale * F.cross_entropy(F.linear(data[0][task], *params), data[1][task])

        for _ in range(2):
            grads = torch.autograd.grad(value(params, support), params, create_graph=True)
            params = [param - lr * grad for param, grad in zip(params, grads, strict=True)]
        losses.append(value(params, query))
        weights.append(params[0])
    return torch.stack(losses), torch.stack(weights)


def assert_meta_gradients(net, count, *, of_weights=False):
    support, query = batch(count), batch(count)
    lr = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    scales = torch.rand(2 * count, dtype=torch.float64, requires_grad=True)
    wrt = [*net.parameters(), lr, scales, support[0].requires_grad_()]
    options = {"steps": 2, "client_args": (scales[::2],), "compile": True}
    tasks = dp.maml(loss, net, dp.updaters.SGD(lr), support, query, **options)
    found = tasks.losses, tasks.adapted.model.params["weight"]
    assert_close(found, expected := looped(net, lr, support, query, scales[::2]))
    seed = torch.randn_like(found[of_weights])
    assert_close(*(torch.autograd.grad(own[of_weights], wrt, seed) for own in (found, expected)))


def test_any_number_of_tasks_shares_one_program(net, counts, monkeypatch):
    assert_meta_gradients(net, 3)
    monkeypatch.setattr(backends, "build", None)
    for count in (1, 7, 2):
        assert_meta_gradients(net, count)
    assert counts == [3, 3, 1, 1, 7, 7, 2, 2]


def test_the_adapted_weights_have_a_backward_pass_of_their_own(net, counts):
    for count in (3, 4):
        assert_meta_gradients(net, count, of_weights=True)
    assert counts == [3, 3, 4, 4]


@pytest.mark.parametrize("block_bytes", [2**20, 600])
def test_with_backward_both_passes_are_one_native_call(net, counts, monkeypatch, block_bytes):
    monkeypatch.setattr(each, "_MOST_BLOCK_BYTES", block_bytes)
    log_lr = torch.tensor(-1.0, dtype=torch.float64, requires_grad=True)
    for count in (3, 7):
        support, query = batch(count), batch(count)
        scales = torch.rand(count, dtype=torch.float64, requires_grad=True)
        wrt = [*net.parameters(), log_lr, scales, support[0].requires_grad_()]
        for tensor in wrt:
            tensor.grad = torch.ones_like(tensor)
        options = {"steps": 2, "client_args": (scales,), "compile": True, "backward": True}
        tasks = dp.maml(loss, net, dp.updaters.SGD(log_lr.exp()), support, query, **options)
        expected, _ = looped(net, log_lr.exp(), support, query, scales)
        assert_close(tasks.losses, expected)
        assert not tasks.losses.requires_grad
        assert_close([t.grad - 1 for t in wrt], torch.autograd.grad(expected.mean(), wrt))
    assert sum(counts) == 10
    assert (counts == [3, 7]) == (block_bytes == 2**20)


def test_with_backward_a_warm_call_that_raises_leaves_every_grad(net, counts):
    def run(query):
        dp.maml(loss, net, dp.updaters.SGD(0.1), batch(4), query, compile=True, backward=True)

    run(batch(4))
    assert counts == [4]
    before = [param.grad.clone() for param in net.parameters()]
    x, y = batch(4)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        run((x, y + 5))
    for param in net.parameters():
        with param.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            run((x, y))
    assert_close([param.grad for param in net.parameters()], before)


def test_threads_share_the_clients_and_large_results_are_right(net, counts, monkeypatch):
    monkeypatch.setattr(kernels, "_BYTES_PER_THREAD", 1)
    monkeypatch.setattr(each.memory, "HUGE", 64)
    torch.set_num_threads(3)
    try:
        assert_meta_gradients(net, 8)
    finally:
        torch.set_num_threads(1)
    assert counts == [8, 8]


def test_a_backward_graph_without_bare_kernels_runs_client_by_client(net, counts, monkeypatch):
    def build(request, build=backends.build):
        return backends.interpreter(request.graph) if request.is_backward else build(request)

    monkeypatch.setattr(backends, "build", build)
    for count in (3, 2):
        assert_meta_gradients(net, count)
    assert counts == [3, 2]


def test_clients_get_their_own_gradients_and_statistics(counts):
    net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()
    net[0].bias.requires_grad_(False)
    for count in (5, 2):
        data = batch(count)
        found = dp.client_grads(loss, net, data, compile=True)
        own = list(zip(*data, strict=True))
        assert_close((found.losses, found.grads), oracles.plain_client_grads(loss, net, own))
        last = oracles.plain_gradient(loss, net, own[-1])[2]
        assert_close(found.buffers["1.running_var"][-1], last[1].running_var)
    assert counts == [5, 2]
    assert (
        "any number of clients"
        in dp.explain(dp.client_grads, loss, net, data, compile=True).reasons[-1]
    )


def test_a_warm_call_still_refuses_unequal_axes_and_bad_labels(net):
    x, y = batch(4)
    dp.client_grads(loss, net, (x, y), compile=True)
    with pytest.raises(ValueError, match="3 clients"):
        dp.client_grads(loss, net, (x, y[:3]), compile=True)
    y[2, 1] = 5
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        dp.client_grads(loss, net, (x, y), compile=True)
    assert CPU_LOOP.failure is None


def test_a_wrong_native_loop_is_noticed(net, monkeypatch):
    def same_client(self, tensors, steps, count, run=kernels.Kernels.each):
        run(self, tensors, [0] * len(steps), count)

    monkeypatch.setattr(kernels.Kernels, "each", same_client)
    data = batch(3)
    with pytest.warns(UserWarning, match="cpu_loop failed"):
        found = dp.client_grads(loss, net, data, compile=True).grads
    assert_close(found, oracles.plain_client_grads(loss, net, list(zip(*data, strict=True)))[1])


def test_dropout_is_compiled_for_all_clients_together(net, counts):
    dropped, data = nn.Sequential(net, nn.Dropout()), [t.expand(6, *t.shape) for t in batch()]
    assert len(dp.client_grads(loss, dropped, data, compile=True).losses.unique()) > 1
    assert counts == []
