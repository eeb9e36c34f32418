"""Hooks on a module's parameters act on the verbs' gradients as they do in `backward()`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests import oracles
from tests.closed.verbs import LR, assert_right, data, fallbacks, fresh, mlp, ours, plain, squares

FIRST_ORDER = ("grads", "stats", "round")


def masked():
    net = mlp(3, 4, 2)
    mask = torch.eye(4, 3)
    net[0].weight.register_hook(lambda grad: grad * mask)
    return net


def twice_hooked():
    net = mlp(3, 4, 2)
    net[2].weight.register_hook(lambda grad: grad + 1)
    net[2].weight.register_hook(lambda grad: grad.clamp(-0.5, 0.9))
    return net


def decayed():
    net = mlp(3, 4, 2)
    weight = net[0].weight
    weight.register_hook(lambda grad: grad + 0.5 * weight)
    return net


def tied():
    net = mlp(3, 3, 3)
    net[2].weight = net[0].weight
    net[0].weight.register_hook(lambda grad: 3 * grad)
    return net


def clamp_grad(param):
    param.grad.clamp_(-0.01, 0.01)


def clamped_afterwards():
    net = mlp(3, 4, 2)
    net[0].weight.register_post_accumulate_grad_hook(clamp_grad)
    return net


@pytest.mark.parametrize("make", [masked, twice_hooked, decayed, tied, clamped_afterwards])
@pytest.mark.parametrize("options", [{}, {"vmap": False}], ids=["vmap", "loop"])
def test_each_gradient_passes_through_the_hooks(make, options):
    assert_right(squares, make, verbs=FIRST_ORDER, **options)


def test_compiled_code_follows_the_hooks_and_what_they_read():
    net, batches, scale = fresh(lambda: mlp(3, 4, 2)), data(), [2.0]
    unhooked = dp.client_grads(squares, net, dp.stack(batches), compile=True).grads["0.weight"]
    handle = net[0].weight.register_hook(lambda grad: scale[0] * grad)
    for scale[0] in (2.0, 5.0):
        grads = dp.client_grads(squares, net, dp.stack(batches), compile=True).grads
        assert_close(grads["0.weight"], scale[0] * unhooked)
    handle.remove()
    grads = dp.client_grads(squares, net, dp.stack(batches), compile=True).grads
    assert_close(grads["0.weight"], unhooked)


def wide():
    net = mlp(64, 64, 64)
    net[0].weight.register_hook(torch.tril)
    return net


def test_a_weight_that_would_stay_factored_is_hooked_too():
    assert_right(squares, wide, data(1, 64), verbs=FIRST_ORDER)


@pytest.mark.parametrize("options", [{}, {"vmap": False}], ids=["vmap", "loop"])
def test_maml_hooks_each_inner_gradient_and_the_meta_gradient_once(options):
    net, batches = fresh(lambda: nn.Linear(3, 2, bias=False)), data()
    expected = 0
    for x in batches:
        weight = net.weight
        for _ in range(2):
            (grad,) = torch.autograd.grad(
                squares(lambda x, w=weight: x @ w.T, x), weight, create_graph=True
            )
            weight = weight - LR * 3 * grad
        (meta_grad,) = torch.autograd.grad(squares(lambda x, w=weight: x @ w.T, x), net.weight)
        expected = expected + 3 * meta_grad
    net.weight.register_hook(lambda grad: 3 * grad)
    assert_close(ours("maml", squares, net, batches, **options), expected.flatten())


def test_a_hook_that_only_looks_at_grad_leaves_maml_exact():
    def make():
        net = mlp(3, 4, 2)
        net[0].weight.register_post_accumulate_grad_hook(lambda param: (param.grad.norm(), None)[1])
        return net

    assert_right(squares, make)


def test_a_second_derivative_through_a_changed_grad_is_refused():
    with fallbacks(), pytest.raises(RuntimeError, match="register_post_accumulate_grad_hook"):
        ours("maml", squares, fresh(clamped_afterwards), data())


def test_an_optimiser_that_steps_in_a_hook_is_refused_and_changes_nothing():
    net = fresh(lambda: mlp(3, 4, 2))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    before = oracles.flat(net.parameters()).clone()
    with fallbacks(), pytest.raises(RuntimeError, match="uses .grad of your own module"):
        ours("grads", squares, net, data())
    assert oracles.flat(net.parameters()).equal(before)


def adversarial(clear):
    def loss(net, x):
        nudge = torch.zeros_like(x, requires_grad=True)
        squares(net, x + nudge).backward()
        clear(net)
        return squares(net, x + 0.1 * nudge.grad.sign())

    return loss


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("verb", FIRST_ORDER)
def test_the_users_optimiser_clears_what_a_backward_in_the_loss_has_left(verb, set_to_none):
    def make():
        return mlp(3, 4, 2)

    net, batches = fresh(make), data()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net[0].weight.grad = torch.ones_like(net[0].weight)
    with fallbacks():
        found = ours(verb, adversarial(lambda _: optimizer.zero_grad(set_to_none)), net, batches)
    assert_close(found, plain(verb, adversarial(nn.Module.zero_grad), make, batches))
    assert net[0].weight.grad.eq(1).all()


def test_a_step_of_the_users_optimiser_after_a_backward_in_the_loss_is_refused():
    net = fresh(lambda: mlp(3, 4, 2))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with fallbacks(), pytest.raises(RuntimeError, match="uses .grad of your own module"):
        ours("grads", adversarial(lambda _: optimizer.step()), net, data())


def test_a_loss_may_build_an_optimiser_over_weights_that_steps_have_made():
    def loss(net, x):
        (group,) = torch.optim.SGD(net.parameters(), 0.1).param_groups
        return squares(net, x) + sum(param.square().sum() for param in group["params"])

    assert_right(loss, lambda: mlp(3, 4, 2))
