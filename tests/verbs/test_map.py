"""What the map over clients promises, whichever way the plan runs them."""

import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import diffparams as dp
from tests.oracles import plain_client_grads, plain_maml_losses

SGD = dp.updaters.SGD(0.1)


def squared(net, x):
    return net(x).square().mean()


def classify(net, batch):
    x, y = batch
    return F.cross_entropy(net(x), y)


def test_a_warm_call_has_at_most_nine_of_our_frames_above_the_loss():
    package = Path(dp.__file__).parent
    frames = []

    def loss(net, x):
        files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None)]
        frames[:] = [file.name for file in files if package in file.parents]
        return squared(net, x)

    net = nn.Linear(3, 2)
    for _ in ("cold", "warm"):
        dp.client_grads(loss, net, torch.randn(25, 4, 3))
    assert 0 < len(frames) <= 9, frames


def test_a_separable_client_with_an_ignored_target_is_refused_wherever_it_stands():
    batches = [(torch.randn(size, 3), torch.randint(2, (size,))) for size in (2, 3, 4, 5, 6)]
    batches[0][1][0] = -100
    clients = dp.clients(batches, separable=True)
    if dp.explain(dp.client_grads, classify, nn.Linear(3, 2), clients).factored:
        with pytest.raises(ValueError, match="does not hold for client 0"):
            dp.client_grads(classify, nn.Linear(3, 2), clients)


def test_noise_that_hides_a_broken_promise_keeps_the_clients_whole():
    def summed(net, x):
        return net(F.dropout(x, 0.5)).square().sum()

    net = nn.Linear(3, 2)
    nn.init.constant_(net.bias, 20)
    batches = [torch.randn(size, 3) for size in (6, 7, 8)]
    losses = dp.client_grads(summed, net, dp.clients(batches, separable=True)).losses
    assert_close(losses, plain_client_grads(summed, net, batches)[0], rtol=0.2, atol=0)


def test_the_buffers_of_separable_clients_do_not_follow_the_module():
    net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval()
    clients = dp.clients([torch.randn(2, 3), torch.randn(2, 3)], separable=True)
    means = dp.client_grads(squared, net, clients).buffers["1.running_mean"]
    net[1].running_mean += 1
    assert not means.any()


def test_listed_batches_keep_their_tensor_class():
    class Doubled(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    def loss(net, x):
        return squared(net, 2 * x if isinstance(x, Doubled) else x)

    net = nn.Linear(3, 2)
    batches = [torch.randn(4, 3).as_subclass(Doubled) for _ in range(3)]
    grads = dp.client_grads(loss, net, dp.clients(batches)).grads
    assert_close(grads, plain_client_grads(loss, net, batches)[1])


def test_explain_vectorises_a_branch_on_a_shared_tensor():
    def loss(net, x):
        return squared(net, x if net.is_on else -x)

    net = nn.Linear(3, 2)
    net.register_buffer("is_on", torch.tensor(True))
    assert dp.explain(dp.client_grads, loss, net, torch.randn(4, 5, 3)).vectorised


def test_an_accelerator_loops_if_only_one_client_fits_a_chunk():
    net = nn.Linear(1024, 1024, device="meta")
    batches = torch.empty(3, 2**21, 1024, device="meta")
    assert not dp.explain(dp.client_grads, squared, net, batches).vectorised


@pytest.mark.parametrize("vmap", [True, False])
def test_a_query_loss_may_take_a_gradient_under_no_grad(vmap):
    def slope(net, x):
        x = x.detach().requires_grad_()
        (grad,) = torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)
        return grad.square().mean()

    net = nn.Linear(2, 2)
    x = torch.randn(3, 4, 2)
    expected = plain_maml_losses(slope, net, lambda p: torch.optim.SGD(p, 0.1), x, x, 1)
    with torch.no_grad():
        losses = dp.maml(slope, net, SGD, x, x, vmap=vmap).losses
    assert not losses.requires_grad
    assert_close(losses, expected.detach())


class _CountNumbers(TorchDispatchMode):
    """Adds up the sizes of all tensors that ops make, other than views."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.total += result.numel()
        return result


@pytest.mark.parametrize("backward", [True, False])
def test_the_chunks_of_a_stack_cost_linear_work(backward):
    def work(count):
        weights = torch.randn(count, 16, 16, requires_grad=True)
        models = dp.functional(nn.Linear(16, 16, bias=False)).replace(params={"weight": weights})
        x = torch.randn(count, 1, 16)
        with _CountNumbers() as counter:
            losses = dp.maml(squared, models, SGD, x, x, chunk_size=2, backward=backward).losses
            if not backward:
                losses.mean().backward()
        assert weights.grad.flatten(1).any(1).all()
        return counter.total

    work(2)
    assert work(40) < 11 * work(4)


def test_threads_in_a_chunked_backward_all_add_to_the_gradient():
    net = nn.Linear(3, 2)
    scale = torch.tensor(0.5, requires_grad=True)
    x = torch.randn(4, 5, 3)

    def loss(net, x):
        return scale * squared(net, x)

    def add_gradient():
        for _ in range(3):
            dp.maml(loss, net, SGD, x, x, chunk_size=1, backward=True)

    mean = dp.maml(loss, net, SGD, x, x).losses.mean()
    expected = torch.autograd.grad(12 * mean, [net.weight, scale])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        threads = [threading.Thread(target=add_gradient) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert_close((net.weight.grad, scale.grad), expected)
