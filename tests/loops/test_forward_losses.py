"""`Forward` pushes tangents through each loss's backward pass, where the target has none."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp

LOSSES = {
    "mse": F.mse_loss,
    "mse, summed": nn.MSELoss(reduction="sum"),
    "mse, weighted": lambda out, y: F.mse_loss(out, y, weight=y.exp()),
    "huber": nn.HuberLoss(delta=0.5),
    "huber, weighted": lambda out, y: F.huber_loss(out, y, weight=y.exp()),
    "l1": F.l1_loss,
    "smooth l1": F.smooth_l1_loss,
    "cross-entropy": lambda out, y: F.cross_entropy(out, y.argmax(1)),
    "binary": lambda out, y: F.binary_cross_entropy(out.sigmoid(), y.sigmoid()),
    "binary with logits": lambda out, y: F.binary_cross_entropy_with_logits(out, y.sigmoid()),
    "kl": lambda out, y: F.kl_div(out.log_softmax(1), y.softmax(1), reduction="batchmean"),
    "poisson": lambda out, y: F.poisson_nll_loss(out, y.exp()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_forward_gives_the_hypergradient_of_a_plain_loop(name):
    net, (x, y) = nn.Linear(3, 3, bias=False).double(), torch.randn(2, 8, 3).double()
    lr, criterion = torch.tensor(0.05, dtype=torch.float64, requires_grad=True), LOSSES[name]
    weight = net.weight
    for _ in range(3):
        (grad,) = torch.autograd.grad(criterion(x @ weight.T, y), weight, create_graph=True)
        weight = weight - lr * grad

    def loss(net, x):
        return criterion(net(x), y)

    sgd, forward = dp.updaters.SGD(lr), dp.methods.Forward()
    found = dp.adapt(loss, dp.detach(net), sgd, x, steps=3, method=forward).model.params["weight"]
    assert_close(found, weight)
    assert_close(*(torch.autograd.grad(w.square().sum(), lr) for w in (found, weight)))


def test_no_grad_in_a_step_stops_the_tangents_as_it_stops_backpropagation():
    def step(y, _, rate):
        y = rate * y
        with torch.no_grad():
            size = y.abs().max()
        return y / size + y.sin(), None

    def slope(method):
        rate = torch.tensor(1.3, requires_grad=True)
        last, _ = dp.unroll(step, torch.tensor([1.0, 2.0]), args=(rate,), length=3, method=method)
        return torch.autograd.grad(last.sum(), rate)

    assert_close(slope(dp.methods.Forward()), slope(dp.methods.Reverse()))
