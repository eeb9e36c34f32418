"""Every method in `adapt` and `maml`, under every way of differentiating, against a plain loop."""

import pytest
import torch
from torch import nn
from torch.func import grad, vmap
from torch.testing import assert_close

import diffparams as dp
from diffparams.methods import Checkpoint, Forward, Implicit, Reverse, Truncate


def loss(net, x, target):
    return (net(x).tanh() - target).square().mean()


def plain(target, weight, x, steps, window):
    """The query loss after proximal SGD, whose carry is cut as `Truncate` would."""
    start = weight
    for time in range(steps):
        if not time or (steps - time) % window == 0:
            weight = weight.detach().requires_grad_()
        value = ((x @ weight.T).tanh() - target).square().mean() + (weight - start).square().sum()
        weight = weight - 0.3 * torch.autograd.grad(value, weight, create_graph=True)[0]
    return ((x.cos() @ weight.T).tanh() - target).square().mean()


# Under a transform nothing compiles.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "compile"),
    [("backward", False), ("backward", True), ("grad", False), ("vmap of grad", False)],
)
@pytest.mark.parametrize("verb", ["adapt", "maml"])
@pytest.mark.parametrize(
    "method", [Reverse(), Checkpoint(), Forward(), Truncate(2), Implicit()], ids=repr
)
def test_the_gradient_by_args_matches_a_plain_loop(method, verb, how, compile):
    steps = 14 if method == Implicit() else 5
    model = dp.detach(nn.Linear(3, 1, bias=False).double())
    x, sgd = 0.5 * torch.randn(2, 4, 3, dtype=torch.float64), dp.updaters.SGD(0.3)
    targets = torch.tensor([0.2, -0.4], dtype=torch.float64)

    def value(target):
        options = {"steps": steps, "proximal": 2.0, "method": method, "compile": compile}
        if verb == "maml":
            return dp.maml(loss, model, sgd, x, x.cos(), args=(target,), **options).losses[1]
        adapted = dp.adapt(loss, model, sgd, x[1], args=(target,), **options)
        return loss(adapted.model, x[1].cos(), target)

    def slope(function, target):
        return torch.autograd.grad(function(leaf := target.clone().requires_grad_()), leaf)[0]

    def reference(target):
        return plain(target, model.params["weight"], x[1], steps, getattr(method, "window", steps))

    if how == "vmap of grad":
        found = vmap(grad(value))(targets)[1]
    else:
        found = grad(value)(targets[1]) if how == "grad" else slope(value, targets[1])
    tolerance = 1e-4 if method == Implicit() else 1e-9
    assert_close(found, slope(reference, targets[1]), rtol=tolerance, atol=0)
