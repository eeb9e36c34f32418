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
