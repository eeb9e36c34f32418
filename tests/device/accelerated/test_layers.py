"""Layers that take other kernels and other Python paths on an accelerator, against the CPU."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._tools.check import precise
from tests import oracles

pytestmark = pytest.mark.filterwarnings("ignore:RNN module weights are not part of single")


@pytest.fixture(autouse=True)
def _cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    yield
    torch.backends.cudnn.allow_tf32 = before


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(8, 2)

    def forward(self, x):
        self.layer.flatten_parameters()
        return self.layer(x[0])[0]


class Attention(nn.Linear):
    def forward(self, x):
        x = super().forward(x)[None]
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


LAYERS = {
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru-eval": lambda: Recurrent(nn.GRU).eval(),
    "conv-norm": lambda: nn.Sequential(nn.Conv1d(2, 2, 3, bias=False), nn.BatchNorm1d(2)),
    "attention": lambda: Attention(8, 8),
}


def loss(net, x):
    return net(x).sin().mean()


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_and_meta_gradients_are_the_cpus(name, device):
    net, batches = LAYERS[name](), torch.randn(2, 3, 2, 8)
    moved, on_device = copy.deepcopy(net).to(device), batches.to(device)
    addresses = [param.data_ptr() for param in moved.parameters()]
    close = {"check_device": False, "rtol": 1e-3, "atol": 1e-4}

    _, expected = oracles.plain_client_grads(loss, net, list(batches))
    with torch.no_grad():
        first = dp.gradient(loss, moved, on_device[0]).grads
    assert_close(first, {name: grad[0] for name, grad in expected.items()}, **close)
    for compile in (False, True):
        assert_close(
            dp.client_grads(loss, moved, on_device, compile=compile).grads, expected, **close
        )

    def meta_gradient(net, x):
        tasks = dp.maml(loss, net, dp.updaters.SGD(0.5), x, -x)
        return torch.autograd.grad(tasks.losses.sum(), list(net.parameters()))

    assert_close(meta_gradient(moved, on_device), meta_gradient(net, batches), **close)
    assert addresses == [param.data_ptr() for param in moved.parameters()]


def test_dropout_between_recurrent_layers_draws_from_torchs_generator(device, monkeypatch):
    net, rates, dropout = nn.GRU(8, 2, 2, dropout=0.5).to(device), [], F.dropout
    monkeypatch.setattr(F, "dropout", lambda x, p, *rest: rates.append(p) or dropout(x, p, *rest))
    with torch.no_grad():
        dp.gradient(lambda net, x: net(x)[0].sum(), net, torch.randn(3, 2, 8, device=device))
    assert set(rates) == {0.5}


def test_forward_mode_goes_through_a_first_order_step_with_dropout(device):
    net = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1))
    x = torch.randn(5, 3)

    def trained(rate):
        torch.manual_seed(0)
        sgd = dp.updaters.SGD(rate)
        return dp.adapt(lambda net, x: net(x).sum(), net, sgd, x, first_order=True).model.flat()

    rate = torch.tensor(0.5)
    weights, tangent = torch.func.jvp(trained, (rate,), (torch.ones(()),))
    assert_close(rate * tangent, weights - oracles.flat(net.parameters()))


def test_members_with_dropout_take_the_forward_method(device):
    net = dp.detach(nn.Sequential(nn.Linear(3, 40), nn.Dropout(0.25)))
    rates = torch.tensor([0.5, 2.0], requires_grad=True)
    updaters = dp.stack([dp.updaters.SGD(rate) for rate in rates])
    x = torch.randn(2, 50, 3)
    options = {"method": dp.methods.Forward(), "vmap": True}
    trained = dp.adapt(lambda net, x: net(x).sum() / 50, net, updaters, x, **options).model
    changes = trained.params["0.bias"] - net.params["0.bias"]
    (grads,) = torch.autograd.grad(changes.sum(), rates)
    assert_close(rates * grads, changes.sum(1))
    assert_close(grads / 40, -torch.ones(2), rtol=0.1, atol=0)


def test_a_recurrent_layers_weights_are_not_moved(device, monkeypatch):
    net, asked = Recurrent(nn.LSTM).to(device), []
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda layer: asked.append(layer))
    dp.client_grads(loss, net, torch.randn(2, 3, 2, 8, device=device))
    assert not asked


def test_the_inner_backward_pass_runs_on_the_callers_thread(device):
    threads = []

    def watched(net, x):
        out = net(x)
        out.register_hook(lambda _: threads.append(threading.get_ident()))
        return out.sum()

    net, x = nn.Linear(2, 1).to(device), torch.ones(2, device=device)
    dp.gradient(watched, net, x)
    watched(net, x).backward()
    assert [thread == threading.get_ident() for thread in threads] == [True, False]


def test_a_tapped_tensor_that_the_loss_got_from_autograd_has_its_gradient(device):
    def penalty(net, x):
        x = x.requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)
        return dp.tap(slope, "slope").square().sum()

    net, x = nn.Linear(2, 1).to(device), torch.ones(2, device=device)
    (call,) = dp.gradient(penalty, net, x, taps=["slope"]).taps["slope"]
    assert_close(call.grad, 2 * call.value)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("compile", [False, True])
def test_autocast_gives_what_a_plain_loop_does(dtype, compile, device):
    net = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), Attention(8, 8)).to(device)
    batches = torch.randn(2, 3, 2, 8, device=device)

    def mixed(net, x):
        with torch.autocast("cuda", dtype):
            return loss(net, x).float()

    expected = oracles.flat(oracles.plain_client_grads(mixed, net, list(batches))[1])
    found = oracles.flat(dp.client_grads(mixed, net, batches, compile=compile).grads)
    assert (found - expected).norm() <= 0.1 * expected.norm()


@pytest.mark.cuda
@pytest.mark.inductor
def test_inductors_kernels_take_inputs_at_any_address(device):
    compiled, x = dp.compile(lambda x: x.sin() + 1), torch.randn(4100, device=device)
    for start in (0, 1, 2, 3):
        assert_close(compiled(x[start : start + 4096]), x[start : start + 4096].sin() + 1)


def test_batch_norm_of_a_channels_last_model_avoids_the_way_to_cudnn(device, monkeypatch):
    def checked(x, *rest, kernel=torch.batch_norm):
        assert x.is_cpu or x.is_contiguous()
        return kernel(x, *rest)

    net, x = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 2, 3)), torch.randn(2, 4, 5, 5, 3)
    x = x.permute(0, 1, 4, 2, 3)
    expected = oracles.plain_client_grads(loss, net, list(x))[1]
    net = net.to(device, memory_format=torch.channels_last)
    x = x.permute(0, 1, 3, 4, 2).to(device).permute(0, 1, 4, 2, 3)
    dp.client_grads(loss, net, x, vmap=True)
    monkeypatch.setattr(torch, "batch_norm", checked)
    found = dp.client_grads(loss, net, x, vmap=True).grads
    assert_close(found, expected, check_device=False, rtol=1e-3, atol=1e-4)


@pytest.mark.accelerator
def test_interleaved_clients_launch_no_more_products_than_sorted_ones(device, monkeypatch):
    net, launches = nn.Linear(80, 80), []
    batches = [torch.randn(2 + client % 2, 80) for client in range(20)]
    expected = oracles.plain_client_grads(loss, net, batches)[1]
    net, clients = net.to(device), dp.clients([x.to(device) for x in batches])
    # The first call also forms one client's gradient, to check it.
    dp.client_grads(loss, net, clients)
    for name in ("baddbmm_", "__matmul__"):
        op = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda *a, op=op, **k: launches.append(op) or op(*a, **k)
        )
    found = dp.client_grads(loss, net, clients)
    assert_close(found.grads, expected, check_device=False)
    assert len(launches) == 2


def test_a_compiled_call_saves_its_small_residuals_as_one_tensor(device):
    def chain(x):
        for _ in range(6):
            x = x.softmax(0)
        return x.sum()

    x = torch.randn(5, device=device, requires_grad=True)
    value = dp.compile(chain)(x)
    assert len(value.grad_fn.saved_tensors) == 1
    assert_close(torch.autograd.grad(value, x), torch.autograd.grad(chain(x), x))


def test_check_takes_its_differences_on_the_host_if_the_device_has_no_float64(device, monkeypatch):
    monkeypatch.setattr(precise, "WITHOUT_FLOAT64", {device.type})
    net, scale, seen = nn.Linear(3, 2).to(device), torch.full((2,), 2.0, device=device), set()

    def scaled(net, x):
        out = net(x) * scale + torch.ones(2, device=device)
        seen.add((out.device.type, out.dtype))
        return out.sin().sum()

    assert dp.check(scaled, net, torch.randn(4, 3, device=device)).ok
    assert seen == {(device.type, torch.float32), ("cpu", torch.float64)}
