"""A client verb keeps the gradient of every input but a module's own parameters."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp


def loss(net, x, scale=1.0):
    return (scale * net(x)).sin().mean()


def plain_norm(net, batches, *args):
    """Return the squared norm of all clients' weight gradients, with its graph."""
    grads = [
        torch.autograd.grad(loss(net, x, *args), net.weight, create_graph=True) for x in batches
    ]
    return sum(grad.square().sum() for (grad,) in grads)


@pytest.mark.parametrize("form", [torch.stack, dp.clients])
@pytest.mark.parametrize("options", [{}, {"vmap": False}, {"chunk_size": 2}, {"compile": True}])
def test_data_that_requires_grad_gets_its_gradient(form, options):
    net = nn.Linear(3, 2)
    batches = [torch.randn(4, 3, requires_grad=True) for _ in range(3)]
    grads = dp.client_grads(loss, net, form(batches), **options).grads["weight"]
    expected = torch.autograd.grad(plain_norm(net, batches), batches)
    assert_close(torch.autograd.grad(grads.square().sum(), batches), expected)


def test_an_argument_that_requires_grad_gets_its_gradient():
    net = nn.Linear(3, 2)
    batches = torch.randn(3, 4, 3)
    scale = nn.Parameter(torch.tensor(0.7))
    grads = dp.client_grads(loss, net, batches, args=(scale,)).grads["weight"]
    expected = torch.autograd.grad(plain_norm(net, batches, scale), scale)
    assert_close(torch.autograd.grad(grads.square().sum(), scale), expected)


def test_evaluate_keeps_the_graph_of_computed_weights():
    codes = torch.randn(3, 2, 3, requires_grad=True)
    batches = torch.randn(3, 4, 3)
    models = dp.functional(nn.Linear(3, 2, bias=False)).replace(params={"weight": codes.tanh()})
    total = dp.evaluate(loss, models, batches).sum()
    plain = (batches @ codes.tanh().mT).sin().mean((1, 2)).sum()
    assert_close(torch.autograd.grad(total, codes), torch.autograd.grad(plain, codes))


def test_a_modules_own_parameters_make_no_graph():
    nets = [nn.Linear(3, 2) for _ in range(3)]
    batches = torch.randn(3, 4, 3)
    for model in (nets[0], dp.stack(nets), dp.take(dp.stack(nets), [2, 0, 1])):
        assert not dp.client_grads(loss, model, batches).flat().requires_grad
        assert not dp.evaluate(loss, model, batches).requires_grad


@pytest.mark.parametrize("verb", [dp.client_grads, dp.evaluate])
def test_a_generator_whose_data_requires_grad_is_refused(verb):
    net = nn.Linear(3, 2)
    batches = [torch.randn(4, 3), torch.randn(4, 3, requires_grad=True)]
    with pytest.raises(RuntimeError, match=r"batches\[1\] requires grad"):
        verb(loss, net, dp.clients(iter(batches)))
    with torch.no_grad():
        verb(loss, net, dp.clients(iter(batches)))


def test_create_graph_must_be_a_bool():
    with pytest.raises(TypeError, match="create_graph must be True or False"):
        dp.client_grads(loss, nn.Linear(3, 2), torch.randn(3, 4, 3), create_graph="no")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.7))

    def forward(self, net, x):
        return loss(net, x, self.scale)


def closing_over_a_leaf():
    scale = nn.Parameter(torch.tensor(0.7))
    return scale, lambda net, x: loss(net, x, scale)


def closing_over_a_computed_value():
    scale = torch.tensor(0.7, requires_grad=True)
    settings = {"scale": 1 * scale}
    return scale, lambda net, x: loss(net, x, settings["scale"])


def being_a_module():
    criterion = Scaled()
    return criterion.scale, criterion


@pytest.mark.parametrize(
    "make", [closing_over_a_leaf, closing_over_a_computed_value, being_a_module]
)
def test_a_tensor_that_the_loss_holds_gets_its_gradient(make):
    net, batches = nn.Linear(3, 2, bias=False), torch.randn(3, 4, 3)
    scale, holding = make()
    (expected,) = torch.autograd.grad(plain_norm(net, batches, scale), scale)
    for norms in (
        dp.client_grads(holding, net, batches).norms(),
        dp.client_stats(holding, net, batches).norms,
    ):
        assert_close(
            torch.autograd.grad(norms.square().sum(), scale, retain_graph=True)[0], expected
        )
    assert dp.evaluate(holding, net, batches).requires_grad


def test_a_round_keeps_the_gradient_of_a_tensor_that_the_loss_closes_over():
    net, batches = nn.Linear(3, 2, bias=False), torch.randn(1, 4, 3)
    scale, holding = closing_over_a_leaf()
    (grad,) = torch.autograd.grad(holding(net, batches[0]), net.weight, create_graph=True)
    weights = dp.federated_round(holding, net, dp.updaters.SGD(0.1), batches).model.flat()
    assert_close(
        torch.autograd.grad(weights.sum(), scale), torch.autograd.grad(-0.1 * grad.sum(), scale)
    )


def test_the_parameters_of_modules_that_the_loss_closes_over_make_no_graph():
    net, teacher, batches = nn.Linear(3, 2), nn.Linear(3, 2), torch.randn(3, 4, 3)
    anchors = [param.clone() for param in net.parameters()]

    def distilling(net, x):
        distance = (net.weight - anchors[0]).square().sum()
        return (net(x) - teacher(x)).square().mean() + distance

    assert not dp.client_grads(distilling, net, batches).flat().requires_grad
